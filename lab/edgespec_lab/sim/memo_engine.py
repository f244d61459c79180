"""An engine that gives a real model's logits, from its memo, in the time that a table says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from edgespec_engines.interface import Capacity, HostRows, Output, SequenceInput, unshared_footprint
from edgespec_lab.sim.memo import NUM_KEPT, ROW, Branch, Memo, Row, key_after
from edgespec_lab.sim.overheads import Overheads
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import Node
from edgespec_protocols.sampling.scores import Logits, Tokens
from edgespec_protocols.wire.messages import Placement


@dataclass(slots=True)
class _Trunk:
    """Its tokens, and the memo's key at each length."""

    ids: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=lambda: [0])

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self.ids.append(token)
            self.keys.append(key_after(self.keys[-1], [token]))

    def cut(self, length: int) -> "_Trunk":
        return _Trunk(self.ids[:length], self.keys[: length + 1])


class MemoEngine:
    """An `Engine` that stands in for the target or for a draft model, on any hardware."""

    head_source = None
    footprint = staticmethod(unshared_footprint)
    backend = "simulated"
    placement = Placement("simulated", "no device", "no precision")

    def __init__(
        self, memo: Memo, capacity: Capacity, cost: PassCost, spend: Callable[[float], None]
    ) -> None:
        self.name, self.tokenizer, self.capacity = memo.engine.name, memo.engine.tokenizer, capacity
        self._memo, self._cost, self._spend = memo, cost, spend
        self._trunks: dict[int, _Trunk] = {}

    def forward(self, inputs: Sequence[SequenceInput]) -> list[Output]:
        self._spend(self._cost.seconds(sum(seq_input.size for seq_input in inputs)))
        outputs: list[Output] = []
        for seq_input in inputs:
            trunk = self._trunks.setdefault(seq_input.sequence, _Trunk())
            trunk.extend(seq_input.tokens)
            outputs.append(_MemoOutput(self._memo, trunk, seq_input, self._spend))
        return outputs

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        self._trunks[sequence].extend([node.token for node in path])

    def rewind(self, sequence: int, length: int) -> int:
        return self.fork(sequence, sequence, length)

    def fork(self, source: int, target: int, length: int) -> int:
        self._trunks[target] = self._trunks.get(source, _Trunk()).cut(length)
        return length

    def close(self) -> None:
        pass


class _MemoOutput(HostRows):
    """An `Output` whose rows are computed only if they are read. Without recycling, few are."""

    def __init__(
        self, memo: Memo, trunk: _Trunk, seq_input: SequenceInput, spend: Callable[[float], None]
    ) -> None:
        self._memo, self.seq_input, self._spend = memo, seq_input, spend
        self._trunk_ids = list(trunk.ids)
        branches: list[Branch] = [()] * (seq_input.num_outputs - len(seq_input.nodes))
        branches += [tuple(above.token for above in node.path()) for node in seq_input.nodes]
        self._branches = {key_after(trunk.keys[-1], one): one for one in branches}
        self._keys = [key_after(trunk.keys[-1], one) for one in branches]

    @cached_property
    def logits(self) -> Logits:
        return self._spread(self._rows(self._keys))

    def row_at(self, row: int) -> Logits:
        return np.asarray(self._spread(self._rows([self._keys[row]]))[0])

    def best(self, count: int) -> tuple[Tokens, Logits]:
        assert count <= NUM_KEPT
        rows = self._rows(self._keys)
        self._spend(Overheads.RECYCLED_ROW_S * len(rows))
        return rows["tokens"][:, :count].astype(np.intp), rows["logits"][:, :count]

    def _rows(self, keys: Sequence[int]) -> Row:
        if any(key not in self._memo.rows for key in keys):
            self._memo.compute(self._trunk_ids, self._branches)
        return np.array([self._memo.rows[key] for key in keys], ROW)

    def _spread(self, rows: Row) -> Logits:
        logits = np.full((len(rows), len(self._memo.engine.tokenizer.pieces)), -np.inf, np.float32)
        np.put_along_axis(logits, rows["tokens"], rows["logits"], axis=1)
        return logits
