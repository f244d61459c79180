"""A head beside a running target."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from edgespec_engines.draft.chance_estimator import ChanceEstimator
from edgespec_engines.heads.arrays import Array, Arrays, Linear
from edgespec_engines.heads.cache import HeadCache
from edgespec_engines.heads.networks.base import HeadNetwork
from edgespec_engines.heads.networks.parameters import Embedding
from edgespec_engines.heads.tuning import HeadTuning as Tuning
from edgespec_engines.interface import Capacity, SequenceInput
from edgespec_engines.kv.cache import KVCache
from edgespec_engines.kv.groups import Groups
from edgespec_engines.kv.layout import Layout
from edgespec_engines.kv.sequence import KVSequence
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.tree import Node
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.sampler import Logits


class Host(NamedTuple):
    """What an engine lends to the head beside it."""

    arrays: Arrays
    embed: Embedding
    unembed: Linear
    """The target's output layer."""
    max_sequences: int


class HeadInput(NamedTuple):
    """One reply's share of a head's pass."""

    sequence: KVSequence
    """The target's. Its trunk ends just before the root's token."""
    nodes: Sequence[Node]
    """To guess below: the root, or nodes that the head can reach from what it has run."""
    states: dict[Node, Any]
    """Where the head keeps what it has run, for as long as the root stays."""
    masks: Sequence[TokenMask] = ()
    """Under a grammar, one for each node. It may forbid all the best tokens."""


class Guess(NamedTuple):
    """What a head expects after one node."""

    logits: Logits
    """By the target's ids. Those of unlikely tokens may be -inf."""
    confidence: float | None
    """The chance that the best token is right, if the head has a way to rate that."""


class Head(ABC):
    """Reads along with each of the target's passes, and guesses on for many replies at once."""

    def __init__(
        self,
        network: HeadNetwork,
        host: Host,
        vocab_size: int,
        *,
        depth: int,
        rows_per_root: int = 1,
        caches_hidden: bool = False,
    ) -> None:
        self.layer_ids, self.depth, self.rows_per_root = network.layer_ids, depth, rows_per_root
        self.arrays, self._vocab_size = host.arrays, vocab_size
        self._embed = network.embed_tokens or host.embed
        self._unembed = network.lm_head or host.unembed
        self._draft_tokens, shape = network.draft_tokens, network.shape
        sizes = network.num_layers, 2, shape.num_kv_heads, shape.head_size
        self._keys_values = HeadCache(self.arrays, -1, sizes)
        self._hidden = HeadCache(self.arrays, -2, (shape.width,))
        self.stages = [*([self._hidden.stage] if caches_hidden else []), self._keys_values.stage]
        """To follow the target's own."""
        self.estimators = [ChanceEstimator() for _ in range(depth)]
        """By depth, since deeper guesses are worse. All replies share them."""
        self.cost = self._time_passes(max(host.max_sequences * rows_per_root, Tuning.MIN_ROWS))

    @abstractmethod
    def read(self, layout: Layout, features: Array) -> None:
        """Take in the pass that the target has just run. `features` has a row for each of its."""

    @abstractmethod
    def _run(self, inputs: Sequence[HeadInput]) -> tuple[Array, Sequence[float | None]]:
        """Return `[nodes, outputs]` of logits, and each node's confidence."""

    def guess(self, inputs: Sequence[HeadInput]) -> list[Guess]:
        """Run one pass, and return a guess for each node of each input in turn."""
        logits, confidences = self._run(inputs)
        masks = [
            self._own_mask(one.masks[index]) if one.masks else None
            for one in inputs
            for index in range(len(one.nodes))
        ]
        fetched = self.arrays.fetch_best(logits, Tuning.NUM_FETCHED, masks)
        if self._draft_tokens is not None:
            fetched, known = np.full((len(fetched), self._vocab_size), -np.inf, np.float32), fetched
            fetched[:, self._draft_tokens] = known
        return list(map(Guess, fetched, confidences))

    def _own_mask(self, allowed: TokenMask) -> TokenMask:
        """A head may guess in only some of the target's tokens."""
        if self._draft_tokens is None:
            return allowed
        return TokenMask.pack(allowed.unpack(self._vocab_size)[self._draft_tokens])

    def _store_keys_values(self, layout: Layout, keys_values: Array) -> None:
        """Take `[layers, 2, kv_heads, rows, head_size]`."""
        self._keys_values.write(layout, self.arrays.xp.moveaxis(keys_values, 3, 0))

    def _trunk_keys_values(self, sequence: KVSequence) -> Array:
        """Return them as they are stored, with a row for each token."""
        return self.arrays.xp.moveaxis(self._keys_values.read_trunk(sequence), 0, 3)

    def _time_passes(self, max_rows: int) -> PassCost:
        cache, seconds = KVCache(Groups(self.stages), Capacity(2, 2, 1, 0, 2)), {}
        cache.extend([SequenceInput(0, [0, 0])])
        for array in cache.storage.arrays.values():
            array[:] = 0
        blank = cache.sequences[0]
        for count in (1, *Tuning.TIMED_REQUESTS):  # the first pass also pages the weights in
            started = time.perf_counter()
            self.guess([HeadInput(blank, [Node(0)], {}) for _ in range(count)])
            seconds[count * self.rows_per_root] = time.perf_counter() - started
        # Noise only adds time, and a size that looks too slow would never run to be corrected.
        least = {size: min(seconds[one] for one in seconds if one >= size) for size in seconds}
        return PassCost(least, max_rows)
