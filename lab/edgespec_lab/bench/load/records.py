"""What the benchmark under load runs and records."""

from collections.abc import Collection
from typing import Literal

import msgspec

from edgespec_lab.bench.records import Record

Mode = Literal["ar", "fixed-length", "edgespec", "liar", "no-liar"]
"""The last two are "edgespec" with a first client that lies, or that drafts nothing."""

_FIXED_LENGTHS = (1, 2, 3, 5, 8)


class Recording(msgspec.Struct, frozen=True):
    """One reply with all that the drafter sent for it, for many clients to replay."""

    prompt: int
    temperature: float
    token_ids: list[int]
    drafts: list[list[tuple[float, bytes]]]
    """By the number of tokens that the drafter knew: its blocks, and the seconds each took."""


class Trial(msgspec.Struct, frozen=True):
    """What to run: so many clients, in one mode."""

    round: int
    num_clients: int
    mode: Mode
    length: int = 0
    """The draft nodes of each request in a fixed-length pass."""

    @property
    def label(self) -> str:
        return f"fixed-{self.length}" if self.length else self.mode


class Run(msgspec.Struct, frozen=True):
    """What came of a trial."""

    trial: Trial
    seconds: float
    tokens_by_client: list[int]
    token_latencies_s: list[float]
    num_scored: int
    """Tokens and nodes that went through the model."""


class Results(Record, tag="load"):
    """The file of a benchmark under load."""

    recordings: list[Recording] = msgspec.field(default_factory=list)
    runs: list[Run] = msgspec.field(default_factory=list)


def plan(
    client_counts: Collection[int], num_rounds: int, modes: Collection[str], max_nodes: int
) -> list[Trial]:
    """Run all modes at one load before the next, in an order that turns around with each round."""
    trials = []
    for round_ in range(num_rounds):
        for count in client_counts:
            group = [Trial(round_, count, "ar")]
            if "edgespec" in modes:
                group.append(Trial(round_, count, "edgespec"))
            if "fixed-length" in modes:
                lengths = (length for length in _FIXED_LENGTHS if length * count <= max_nodes)
                group += [Trial(round_, count, "fixed-length", length) for length in lengths]
            if "liar" in modes and count > 1:
                group += [Trial(round_, count, "liar"), Trial(round_, count, "no-liar")]
            trials += group[::-1] if round_ % 2 else group
    return trials
