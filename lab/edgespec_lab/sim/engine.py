"""An engine that replays a trace.

A token's id is its rank among the draft model's candidates, so the draft model's tokens look the
same on the true path and off it. Off it, their scores come from other positions of the same trace.
The drafter thus sees nothing that would tell it, as no real model would, where the reply will go.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.interface import (
    Capacity,
    Output,
    SequenceInput,
    Tokenizer,
    split_logits,
    unshared_footprint,
)
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_lab.sim.traces import MISS, Trace
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import Node, below
from edgespec_protocols.sampling.sampler import Logits
from edgespec_protocols.vocabulary import vocabulary_digest
from edgespec_protocols.wire.messages import Placement

_END = MISS + 1
_VOCAB_SIZE = _END + 1
_DIGITS = 8
_PROMPT_LENGTH = 8


class TraceTokenizer(Tokenizer):
    """A chat is the number of a trace."""

    # The likeliest pieces are halves of one character, so that some text is always held back.
    pieces: Sequence[bytes] = [b"\xc3", b"\xa9", *(bytes([97 + i]) for i in range(_VOCAB_SIZE - 2))]
    digest = vocabulary_digest(pieces)
    end_tokens = frozenset([_END])
    template = ChatTemplate("{{ messages[0].content }}")
    adds_space = False
    sampling: Mapping[str, float] = {}

    def encode(self, text: str, *, with_start: bool = False) -> list[int]:
        return [int(text) // _DIGITS**place % _DIGITS for place in range(_PROMPT_LENGTH)]

    def reply_bytes(self, token: int) -> bytes:
        return self.pieces[token]


class _Place(NamedTuple):
    """Where some tokens lead."""

    number: int = 0
    """That of the trace."""
    position: int = -_PROMPT_LENGTH
    detour: int | None = None
    """Off the true path, a hash of the way taken."""


class TraceEngine:
    """An `Engine` that stands in for the target or for the draft model."""

    name = "trace"
    head_source = None
    footprint = staticmethod(unshared_footprint)
    backend = "simulated"
    placement = Placement("simulated", "no device", "no precision")

    def __init__(
        self,
        replies: Sequence[Trace],
        capacity: Capacity,
        cost: PassCost,
        spend: Callable[[float], None],
        *,
        is_draft: bool,
    ) -> None:
        self.tokenizer: Tokenizer = TraceTokenizer()
        self.capacity = capacity
        self.trunks: dict[int, list[_Place]] = {}
        self.nodes: dict[int, dict[Node, _Place]] = {}
        self._replies = replies
        self._cost = cost
        self._spend = spend
        self._row = self._draft_row if is_draft else self._target_row

    def forward(self, inputs: Sequence[SequenceInput]) -> list[Output]:
        self._spend(self._cost.seconds(sum(seq_input.size for seq_input in inputs)))
        places = []
        for seq_input in inputs:
            trunk = self.trunks.setdefault(seq_input.sequence, [_Place()])
            nodes = self.nodes.setdefault(seq_input.sequence, {})
            assert not (seq_input.tokens and nodes)
            for token in seq_input.tokens:
                trunk.append(self._follow(trunk[-1], token))
            if seq_input.tokens and seq_input.needs_logits:
                places.append(trunk[-1])
            for node in seq_input.nodes:
                assert node.parent is not None
                above = trunk[-1] if node.parent.parent is None else nodes[node.parent]
                nodes[node] = self._follow(above, node.token)
                places.append(nodes[node])
        return split_logits(inputs, np.array([self._row(place) for place in places]))

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        if path:
            nodes = self.nodes[sequence]
            self.trunks[sequence] += [nodes[node] for node in path]
            self.nodes[sequence] = below(path[-1], nodes)

    def rewind(self, sequence: int, length: int) -> int:
        self.nodes.pop(sequence, None)
        trunk = self.trunks.pop(sequence, [])
        if length:
            self.trunks[sequence] = trunk[: length + 1]
        return length

    def fork(self, source: int, target: int, length: int) -> int:
        if length:
            self.trunks[target] = self.trunks[source][: length + 1]
        return length

    def close(self) -> None:
        pass

    def _follow(self, place: _Place, token: int) -> _Place:
        number, position, detour = place
        if position < 0:
            return _Place(number + token * _DIGITS ** (position + _PROMPT_LENGTH), position + 1)
        if detour is None and token == self._pick(place) != _END:
            return _Place(number, position + 1)
        return _Place(number, position + 1, hash((detour or 0, position, token)))

    def _pick(self, place: _Place) -> int:
        if place.detour is not None:
            return place.detour % _END
        positions = self._replies[place.number].positions
        # The drafter is not told how long the reply will be, so it has to end by itself.
        return _END if place.position == len(positions) - 1 else positions[place.position].rank

    def _target_row(self, place: _Place) -> Logits:
        row = np.zeros(_VOCAB_SIZE, np.float32)
        row[self._pick(place)] = 1
        return row

    def _draft_row(self, place: _Place) -> Logits:
        positions = self._replies[place.number].positions
        index = place.position if place.detour is None else place.detour % len(positions)
        gaps = (0, *positions[index].gaps)
        row = np.full(_VOCAB_SIZE, -np.inf, np.float32)
        row[: len(gaps)] = np.negative(gaps)
        return row
