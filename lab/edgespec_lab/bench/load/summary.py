"""From runs under load to figures. docs/performance.md defines them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgespec_lab.bench.load.records import Results, Run

Rounds = dict[int, Run]


@dataclass(frozen=True, slots=True)
class Row:
    """The figures of one mode, at one number of clients."""

    num_clients: int
    mode: str
    tokens_per_s: float
    ratio: float
    mean_user_tokens_per_s: float
    slowest_user_tokens_per_s: float
    token_latency_ms: dict[str, float]
    wasted_share: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """A ratio of two modes over the rounds that both have run."""

    num_clients: int
    mode: str
    baseline: str
    ratio: float
    ratio_range: tuple[float, float]
    """The lowest and the highest of single rounds."""


def summarize(results: Results) -> tuple[list[Row], list[Comparison]]:
    loads: defaultdict[int, defaultdict[str, Rounds]] = defaultdict(lambda: defaultdict(dict))
    for run in results.runs:
        loads[run.trial.num_clients][run.trial.label][run.trial.round] = run
    rows, comparisons = [], []
    for _, modes in sorted(loads.items()):
        ar = modes["ar"]
        rows += [_row(rounds, ar) for label, rounds in modes.items() if "liar" not in label]
        if scheduled := modes.get("edgespec"):
            fixed = [rounds for label, rounds in modes.items() if label.startswith("fixed")]
            rivals = [_compare(scheduled, rounds, _throughput) for rounds in fixed]
            comparisons.append(_compare(scheduled, ar, _throughput))
            comparisons += sorted(rivals, key=lambda one: one.ratio)[:1]
        if "liar" in modes:
            comparisons.append(_compare(modes["liar"], modes["no-liar"], _others_throughput))
    return rows, comparisons


def _row(rounds: Rounds, ar: Rounds) -> Row:
    runs = list(rounds.values())
    trial, throughput = runs[0].trial, _throughput(runs)
    latencies_ms = 1000 * np.concatenate([run.token_latencies_s for run in runs])
    return Row(
        num_clients=trial.num_clients,
        mode=trial.label,
        tokens_per_s=throughput,
        ratio=_compare(rounds, ar, _throughput).ratio,
        mean_user_tokens_per_s=throughput / trial.num_clients,
        slowest_user_tokens_per_s=sum(min(run.tokens_by_client) for run in runs) / _seconds(runs),
        token_latency_ms={f"p{p}": float(np.percentile(latencies_ms, p)) for p in (50, 95, 99)},
        wasted_share=1 - len(latencies_ms) / sum(run.num_scored for run in runs),
    )


def _compare(
    rounds: Rounds, baseline: Rounds, speed: Callable[[Sequence[Run]], float]
) -> Comparison:
    def ratio(numbers: Sequence[int]) -> float:
        return speed([rounds[n] for n in numbers]) / speed([baseline[n] for n in numbers])

    shared = sorted(rounds.keys() & baseline.keys())
    trial, other = rounds[shared[0]].trial, baseline[shared[0]].trial
    singles = [ratio([number]) for number in shared]
    return Comparison(
        trial.num_clients, trial.label, other.label, ratio(shared), (min(singles), max(singles))
    )


def _throughput(runs: Sequence[Run]) -> float:
    return sum(sum(run.tokens_by_client) for run in runs) / _seconds(runs)


def _others_throughput(runs: Sequence[Run]) -> float:
    return sum(sum(run.tokens_by_client[1:]) for run in runs) / _seconds(runs)


def _seconds(runs: Sequence[Run]) -> float:
    return sum(run.seconds for run in runs)
