"""DSpark and DFlash beside a target. One run at the root guesses a block of tokens.

After that, a guess below any node within the block takes just a row of the Markov head.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edgespec_engines.heads.arrays import Array, NumpyArrays
from edgespec_engines.heads.head import Head, HeadInput, Host
from edgespec_engines.heads.networks.attention import Context
from edgespec_engines.heads.networks.dspark import DSpark
from edgespec_engines.heads.networks.layers import sigmoid
from edgespec_engines.kv.layout import Layout
from edgespec_protocols.draft.tree import Node


class _Block(NamedTuple):
    """What a run at the root gives, by depth, before the Markov head."""

    hidden: Array
    logits: Array


class BlockHead(Head):
    """It can guess below any node that is less deep than its block."""

    def __init__(self, network: DSpark, host: Host) -> None:
        self.network, config = network, network.config
        given = config.confidence_temperatures
        self._temperatures = np.array([*given, *[1.0] * config.depth])
        super().__init__(
            network, host, config.vocab_size, depth=config.depth, rows_per_root=config.block_size
        )

    def read(self, layout: Layout, features: Array) -> None:
        self._store_keys_values(layout, self.network.keys_values(features, layout.positions))

    def _run(self, inputs: Sequence[HeadInput]) -> tuple[Array, Sequence[float | None]]:
        if fresh := [one for one in inputs if not one.states]:
            self._run_blocks(fresh)
        rows = [(one.states[_root_of(node)], node) for one in inputs for node in one.nodes]
        depths, stack = [len(node.path()) for _, node in rows], self.arrays.xp.stack
        places = [(block, depth) for (block, _), depth in zip(rows, depths, strict=True)]
        logits, confidence_logits = self.network.refine(
            stack([block.logits[depth] for block, depth in places]),
            stack([block.hidden[depth] for block, depth in places]),
            [node.token for _, node in rows],
        )
        if confidence_logits is None:
            return logits, [None] * len(rows)
        scaled = self.arrays.fetch(confidence_logits) / self._temperatures[depths]
        return logits, sigmoid(NumpyArrays(), scaled).tolist()

    def _run_blocks(self, inputs: Sequence[HeadInput]) -> None:
        """A block sees the trunk, and itself in both directions."""
        roots = [_root_of(one.nodes[0]) for one in inputs]
        trunks = [self._trunk_keys_values(one.sequence) for one in inputs]
        hidden = self.network.run(
            self._embed(self.network.block_tokens([root.token for root in roots])),
            [one.sequence.trunk_length for one in inputs],
            [Context(self.rows_per_root, [trunk]) for trunk in trunks],
        )
        logits = self._unembed(hidden.reshape(-1, hidden.shape[2])).reshape(*hidden.shape[:2], -1)
        for index, (one, root) in enumerate(zip(inputs, roots, strict=True)):
            one.states[root] = _Block(hidden[index], logits[index])


def _root_of(node: Node) -> Node:
    while node.parent:
        node = node.parent
    return node
