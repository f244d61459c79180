"""MTP and EAGLE-3 beside a target. They guess one level of the tree in each pass.

A row of theirs joins a token to the hidden state before it. We cache it in the slot of the token,
where the papers count it as the one before. So no slot depends on a later token, and the first of a
sequence holds no row. A trunk may resume from anywhere, so every slot keeps its hidden state too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.heads.arrays import Array
from edgespec_engines.heads.head import Head, HeadInput, Host
from edgespec_engines.heads.networks.attention import Context
from edgespec_engines.heads.networks.base import StepwiseNetwork
from edgespec_engines.heads.tuning import HeadTuning as Tuning
from edgespec_engines.kv.layout import Layout


class _NodeState(NamedTuple):
    """What the head has made of a node that the target has not run."""

    hidden: Array
    keys_values: Array


class StepwiseHead(Head):
    """It can guess below the root, and below a node whose parent it has guessed below."""

    def __init__(self, network: StepwiseNetwork, host: Host, vocab_size: int) -> None:
        self.network = network
        super().__init__(network, host, vocab_size, depth=Tuning.MAX_STEPS, caches_hidden=True)

    def read(self, layout: Layout, features: Array) -> None:
        hidden = self.network.read_target(features)
        self._hidden.write(layout, hidden)
        before = [
            self._hidden.read(sequence, sequence.parent_slots(len(rows)))
            for sequence, rows, _ in layout.segments
        ]
        keys_values = self.network.keys_values(
            self.arrays.cast(self.arrays.xp.concatenate(before), hidden),
            self._embed(layout.tokens),
            np.array(layout.positions) - 1,
        )
        self._store_keys_values(layout, keys_values)

    def _run(self, inputs: Sequence[HeadInput]) -> tuple[Array, Sequence[None]]:
        rows = [(one, node) for one in inputs for node in one.nodes]
        embedded = self._embed([node.token for _, node in rows])
        before = [
            one.states[node.parent].hidden
            if node.parent
            else self._hidden.read(one.sequence, [one.sequence.trunk_length - 1])[0]
            for one, node in rows
        ]
        step = self.network.step(
            self.arrays.cast(self.arrays.xp.stack(before), embedded),
            embedded,
            [one.sequence.trunk_length - 1 + len(node.path()) for one, node in rows],
            [self._context(one) for one in inputs],
        )
        for row, (one, node) in enumerate(rows):
            one.states[node] = _NodeState(step.hidden[row], step.keys_values[:, :, :, row])
        return self._unembed(step.normed), [None] * len(rows)

    def _context(self, head_input: HeadInput) -> Context:
        """A row sees the trunk, the root, the nodes above it, and itself."""
        sequence, nodes, states, _ = head_input
        earlier = [self._trunk_keys_values(sequence)[:, :, :, 1:]]
        if states:
            earlier.append(self.arrays.xp.stack([one.keys_values for one in states.values()], 3))
        slots, lines = [*states, *nodes], [set(node.path()) for node in nodes]
        sees = [[slot.parent is None or slot in line for slot in slots] for line in lines]
        return Context(len(nodes), earlier, np.array(sees))
