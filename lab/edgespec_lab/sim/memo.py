"""A real model's logits after any text, computed when first asked for and kept by that text.

A simulation asks for far more rows than a CPU could compute in its time, but the next simulation
asks for much the same ones. A row depends on its text alone, so the memo tells no source anything.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.interface import Capacity, Engine, SequenceInput, reusable_length
from edgespec_protocols.draft.tree import Node

NUM_KEPT = 40
"""Of each row's logits. So a sampled reply is one with that `top_k`."""
MAX_PROMPTS = 64
CAPACITY = Capacity(2048, MAX_PROMPTS * 2048, MAX_PROMPTS, max_nodes=1024, max_batch=1024)

Row = NDArray[np.void]
ROW = np.dtype([("tokens", np.int32, NUM_KEPT), ("logits", np.float32, NUM_KEPT)])
Branch = tuple[int, ...]
"""Tokens that follow a trunk."""

_PREFILL_SIZE = 128


def key_after(key: int, tokens: Sequence[int]) -> int:
    """Return the key of a text that goes on with `tokens`. That of no text is 0."""
    return reduce(lambda before, token: hash((before, token)), tokens, key)


@dataclass(slots=True)
class _Cached:
    """What one of the real engine's sequences holds."""

    ids: list[int] = field(default_factory=list)
    root: Node = field(default_factory=lambda: Node(-1))


class Memo:
    """Runs an engine for the rows that it lacks, with a sequence for each prompt."""

    def __init__(self, engine: Engine, prompts: Sequence[Sequence[int]]) -> None:
        self.engine = engine
        self.rows: dict[int, Row] = {}
        self._prompts = prompts
        self._cached = [_Cached() for _ in prompts]

    def load(self, path: Path) -> None:
        with np.load(path) as stored:
            self.rows |= zip(stored["keys"].tolist(), stored["rows"], strict=True)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            rows = np.array(list(self.rows.values()), ROW)
            np.savez(file, keys=np.array(list(self.rows), np.int64), rows=rows)

    def compute(self, trunk: Sequence[int], branches: Mapping[int, Branch]) -> None:
        """Add the rows after a trunk and each of its branches, which are given by their keys."""
        if not (missing := [one for key, one in branches.items() if key not in self.rows]):
            return
        shared = [reusable_length(ids, [*trunk, -1]) for ids in self._prompts]
        sequence = shared.index(max(shared))
        cached = self._move_to(sequence, trunk)
        tokens, nodes = trunk[len(cached.ids) :], list[Node]()
        for branch in missing:
            node = cached.root
            for token in branch:
                if token not in node.children:
                    nodes.append(node.children.setdefault(token, Node(token, parent=node)))
                node = node.children[token]
        (output,) = self.engine.forward([SequenceInput(sequence, tokens, nodes)])
        cached.ids += tokens
        root_key = key_after(0, trunk)
        scored = [*([cached.root] if tokens else []), *nodes]
        for node, *row in zip(scored, *output.best(NUM_KEPT), strict=True):
            key = key_after(root_key, [one.token for one in node.path()])
            self.rows[key] = np.array(tuple(row), ROW)

    def _move_to(self, sequence: int, trunk: Sequence[int]) -> _Cached:
        """Bring a sequence to within one pass of `trunk`, keeping the nodes that hang below it."""
        engine, cached = self.engine, self._cached[sequence]
        if trunk[: len(cached.ids)] == cached.ids and (
            path := cached.root.follow(trunk[len(cached.ids) :])
        ):
            engine.keep(sequence, path)
            cached.ids += [node.token for node in path]
            cached.root, path[-1].parent = path[-1], None
        is_crowded = len(cached.root.descendants()) > CAPACITY.max_nodes // 4
        if cached.ids != trunk or is_crowded:
            del cached.ids[engine.rewind(sequence, reusable_length(cached.ids, trunk)) :]
            cached.root = Node(-1)
        while len(rest := trunk[len(cached.ids) :]) > _PREFILL_SIZE:
            engine.forward([SequenceInput(sequence, rest[:_PREFILL_SIZE], needs_logits=False)])
            cached.ids += rest[:_PREFILL_SIZE]
        return cached
