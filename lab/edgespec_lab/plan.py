"""The order of a benchmark's trials."""

from collections.abc import Collection

from edgespec_lab.records import Mode, Settings, Trial

DRAFTING_MODES: tuple[Mode, ...] = ("edgespec", "stop-and-wait")


def plan(settings: Settings, modes: Collection[Mode]) -> list[Trial]:
    """Run all modes on one prompt before the next, so that a machine's drift hits them alike.

    A further RTT runs at the first temperature, and the other way round. Modes without drafts run
    once per temperature, since a constant delay cannot change how fast they decode.
    """
    rtt_ms, temperature = settings.rtts_ms[0], settings.temperatures[0]
    trials = []
    for prompt in range(len(settings.prompts)):
        pair: list[Mode] = ["edgespec", "ar"] if prompt % 2 else ["ar", "edgespec"]
        # Stop-and-wait comes after AR, whose tokens tell it its best length.
        order: list[Mode] = [*pair, "stop-and-wait", "draft-alone", "llama-cpp-python"]
        for value in settings.temperatures:
            trials += [Trial(prompt, mode, rtt_ms, value) for mode in order]
            if value == temperature:
                trials += [
                    Trial(prompt, mode, further_ms, temperature)
                    for further_ms in settings.rtts_ms[1:]
                    for mode in DRAFTING_MODES
                ]
    return [trial for trial in trials if trial.mode == "ar" or trial.mode in modes]


def baseline_of(trial: Trial, settings: Settings) -> Trial:
    return Trial(trial.prompt, "ar", settings.rtts_ms[0], trial.temperature)


def is_cold(trial: Trial, settings: Settings) -> bool:
    """Whether the trial starts with empty caches, and so measures the time to the first token.

    The other trials reuse the prompt, since on a CPU its prefill takes longer than the reply.
    """
    is_first = (trial.rtt_ms, trial.temperature) == (settings.rtts_ms[0], settings.temperatures[0])
    return is_first and trial.mode != "stop-and-wait"
