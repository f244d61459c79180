"""From runs to figures. Speeds are total tokens over total decoding time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from edgespec_lab.bench.plan import baseline_of, is_cold
from edgespec_lab.bench.records import BenchSettings, Results, Run

_NUM_RESAMPLES = 2000

Sample = TypeVar("Sample")
Pair = tuple[Run, Run]
"""A run, and AR's or a rival's on the same prompt."""


@dataclass(frozen=True, slots=True)
class Row:
    """One mode under one condition. docs/performance.md defines the figures."""

    mode: str
    """Or a peer's name."""
    link: str
    temperature: float
    num_prompts: int
    num_equal_to_ar: int
    tokens_per_s: float
    ratio: float
    ratio_interval: tuple[float, float]
    ratio_by_group: dict[str, float]
    ratio_to_rivals: dict[str, tuple[float, float, float]]
    """To each other system that ran under the same condition, with its interval."""
    ttft_s: float | None
    ttft_ratio: float | None
    tokens_per_pass: float
    acceptance_by_depth: list[float]
    bytes_up_per_pass: float
    bytes_down_per_pass: float
    reconnects: int
    rest_reasons: dict[str, int]
    """In how many replies the drafter was resting or probing at the end, by the reason."""
    rest_cpu_share: float | None


def summarize(results: Results) -> list[Row]:
    """Return a row per mode and condition. A one-token reply has no speed, and is left out."""
    settings = results.settings
    by_trial = {run.trial: run for run in results.runs if run.stats.decode_s > 0}
    pairs = defaultdict(list)
    for trial, run in by_trial.items():
        if baseline := by_trial.get(baseline_of(trial, settings)):
            pairs[trial.name, trial.link, trial.temperature].append((run, baseline))
    others = [run for run in by_trial.values() if run.trial.mode in ("peer", "transformers")]
    return [_row(group, others, settings) for group in pairs.values()]


def _row(pairs: list[Pair], others: list[Run], settings: BenchSettings) -> Row:
    trial = pairs[0][0].trial
    stats = [run.stats for run, _ in pairs]
    num_tokens = sum(one.reply_tokens - 1 for one in stats)
    num_passes = sum(max(one.verify_passes - 1, 0) for one in stats)  # a peer does not tell
    groups = defaultdict(list)
    for pair in pairs:
        groups[settings.prompts[pair[0].trial.prompt].group].append(pair)
    has_ttft = is_cold(trial, settings)
    ttft_s = sum(one.ttft_s for one in stats)
    offered = map(sum, zip_longest(*(one.offered_by_depth for one in stats), fillvalue=0))
    accepted = map(sum, zip_longest(*(one.accepted_by_depth for one in stats), fillvalue=0))
    rest_s = sum(run.rest_s for run, _ in pairs)
    return Row(
        mode=trial.name,
        link=trial.link,
        temperature=trial.temperature,
        num_prompts=len(pairs),
        num_equal_to_ar=sum(_is_equal(*pair) for pair in pairs),
        tokens_per_s=_speed([run for run, _ in pairs]),
        ratio=_ratio(pairs),
        ratio_interval=interval(pairs, _ratio),
        ratio_by_group={name: _ratio(group) for name, group in groups.items()},
        ratio_to_rivals=_ratios_to(others, [run for run, _ in pairs]),
        ttft_s=ttft_s / len(pairs) if has_ttft else None,
        ttft_ratio=ttft_s / sum(ar.stats.ttft_s for _, ar in pairs) if has_ttft else None,
        tokens_per_pass=num_tokens / num_passes if num_passes else 0,
        acceptance_by_depth=[hits / tries for hits, tries in zip(accepted, offered, strict=True)],
        bytes_up_per_pass=sum(one.bytes_up for one in stats) / (num_passes + len(stats)),
        bytes_down_per_pass=sum(one.bytes_down for one in stats) / (num_passes + len(stats)),
        reconnects=sum(one.reconnects for one in stats),
        rest_reasons=dict(
            Counter(one.reason for one in stats if one.reason and trial.mode == "edgespec")
        ),
        rest_cpu_share=sum(run.rest_cpu_s for run, _ in pairs) / rest_s if rest_s else None,
    )


def _is_equal(run: Run, baseline: Run) -> bool:
    is_peer = run.trial.mode == "peer"
    return run.text == baseline.text if is_peer else run.token_ids == baseline.token_ids


def _ratios_to(others: list[Run], runs: list[Run]) -> dict[str, tuple[float, float, float]]:
    ours = {(run.trial.prompt, run.trial.link, run.trial.temperature): run for run in runs}
    pairs = defaultdict(list)
    for other in others:
        run = ours.get((other.trial.prompt, other.trial.link, other.trial.temperature))
        if run and run is not other:
            pairs[other.trial.name].append((run, other))
    return {name: (_ratio(group), *interval(group, _ratio)) for name, group in pairs.items()}


def _speed(runs: Sequence[Run]) -> float:
    return sum(run.stats.reply_tokens - 1 for run in runs) / sum(run.stats.decode_s for run in runs)


def _ratio(pairs: Sequence[Pair]) -> float:
    runs, baselines = zip(*pairs, strict=True)
    return _speed(runs) / _speed(baselines)


def interval(
    samples: Sequence[Sample], figure: Callable[[list[Sample]], float]
) -> tuple[float, float]:
    """Return the 95% interval of a figure, by resampling."""
    draws = np.random.default_rng(0).integers(len(samples), size=(_NUM_RESAMPLES, len(samples)))
    low, high = np.quantile([figure([samples[i] for i in draw]) for draw in draws], [0.025, 0.975])
    return float(low), float(high)
