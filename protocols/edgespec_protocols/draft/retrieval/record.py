"""How often each kind of guess has been right."""

from collections.abc import Hashable

from edgespec_protocols.draft.tuning import RetrievalTuning as Tuning


class Record:
    """Recent hits and tries, by kind."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def count(self, kind: Hashable, *, is_hit: bool) -> None:
        hits, tries = self._counts.get(kind, (0, 0))
        self._counts[kind] = Tuning.MEMORY * hits + is_hit, Tuning.MEMORY * tries + 1

    def chance(self, kind: Hashable, prior: float) -> float:
        hits, tries = self._counts.get(kind, (0, 0))
        return (hits + Tuning.PRIOR_WEIGHT * prior) / (tries + Tuning.PRIOR_WEIGHT)
