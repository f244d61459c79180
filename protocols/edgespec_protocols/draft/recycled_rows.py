"""What the target expected after the tokens that it has seen, kept from one request to the next."""

from array import array
from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.draft.tuning import RecyclingTuning as Tuning
from edgespec_protocols.sampling.scores import Logits, Tokens

Gram = tuple[int, ...]
"""The last few tokens before a row."""
Row = bytes
"""The best tokens of one row of logits, with their probabilities. Packed, as there are many."""


def pack_row(chances: Chances) -> Row:
    tokens = sorted(chances, key=chances.__getitem__, reverse=True)[: Tuning.ROW_LENGTH]
    return array("I", tokens).tobytes() + array("f", map(chances.__getitem__, tokens)).tobytes()


def pack_rows(tokens: Tokens, logits: Logits) -> list[Row]:
    """Take `[rows, count]` of each, best first."""
    weights = np.exp((logits - logits[:, :1]) / Tuning.SPREAD)
    probabilities = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    words = np.hstack((tokens.astype(np.uint32), probabilities.view(np.uint32)))
    return [row.tobytes() for row in words]


def unpack_row(row: Row) -> Iterator[tuple[int, float]]:
    view, half = memoryview(row), len(row) // 2
    return zip(view[:half].cast("I"), view[half:].cast("f"), strict=True)


class RecycledRows:
    """The latest row after each gram. All owners share the room, and none sees another's rows."""

    def __init__(self) -> None:
        self._rows = OrderedDict[tuple[object, ...], Row]()

    def __len__(self) -> int:
        return len(self._rows)

    def find(self, owner: object, gram: Gram) -> Row | None:
        return self._rows.get((owner, *gram))

    def add(self, owner: object, gram: Gram, row: Row) -> None:
        """If there is no room, the gram that was written longest ago gives way."""
        self._rows[key := (owner, *gram)] = row
        self._rows.move_to_end(key)
        if len(self._rows) > Tuning.MAX_GRAMS:
            self._rows.popitem(last=False)
