"""The order of a benchmark's trials."""

from collections.abc import Collection, Sequence

from edgespec_lab.bench.modes import DRAFTING_MODES, LOCAL_MODES, Mode
from edgespec_lab.bench.records import BenchSettings, Trial
from edgespec_lab.link.shape import parse_shape


def plan(
    settings: BenchSettings, modes: Collection[Mode], peers: Sequence[str] = ()
) -> list[Trial]:
    """Run all modes on one prompt before the next, so that a machine's drift hits them alike.

    A further link runs at the first temperature, and the other way round. Modes without drafts
    run once per temperature, since most links cannot change how fast they decode. Other systems run
    at the first link and temperature.
    """
    link, temperature = settings.links[0], settings.temperatures[0]
    trials = []
    for prompt in range(len(settings.prompts)):
        rivals: list[Mode] = ["ar", "device-only", *LOCAL_MODES, "model-only", "retrieval-only"]
        others = [Trial(prompt, "peer", link, temperature, name) for name in peers]
        others.append(Trial(prompt, "transformers", link, temperature))
        for value in settings.temperatures:
            group = [Trial(prompt, mode, link, value) for mode in rivals]
            trials += (group + others * (value == temperature))[:: -1 if prompt % 2 else 1]
            # Stop-and-wait comes after AR, whose tokens tell it its best length.
            trials += [
                Trial(prompt, "stop-and-wait", link, value),
                Trial(prompt, "draft-alone", link, value),
            ]
            for further in settings.links[1:] if value == temperature else ():
                group = [Trial(prompt, mode, further, temperature) for mode in DRAFTING_MODES]
                trials += [baseline_of(group[0], settings), *group]
    return [trial for trial in dict.fromkeys(trials) if trial.mode in ("ar", "peer", *modes)]


def baseline_of(trial: Trial, settings: BenchSettings) -> Trial:
    has_own = any(parse_shape(link).slows_streaming for link in (trial.link, settings.links[0]))
    return Trial(
        trial.prompt, "ar", trial.link if has_own else settings.links[0], trial.temperature
    )


def is_cold(trial: Trial, settings: BenchSettings) -> bool:
    """Whether the trial starts with empty caches, and so measures the time to the first token.

    The other trials reuse the prompt, since on a CPU its prefill takes longer than the reply.
    """
    is_first = (trial.link, trial.temperature) == (settings.links[0], settings.temperatures[0])
    return is_first and trial.mode != "stop-and-wait"
