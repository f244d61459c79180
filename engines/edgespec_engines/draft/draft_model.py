"""A small language model that drafts, with what all the replies that it serves have in common."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, Self

from edgespec_engines.draft.chance_estimator import ChanceEstimator
from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.draft.vocab_bridge import VocabBridge, make_bridge
from edgespec_engines.interface import Capacity, Engine
from edgespec_engines.loading import load
from edgespec_engines.models.files import Model
from edgespec_engines.prefix_cache import PrefixCache, Trunk
from edgespec_engines.profiling import profile
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import DraftContext

_CONTEXT_LENGTH = 2048  # more would slow every pass, and retrieval sees all of it anyway
DEVICE_CAPACITY = Capacity(_CONTEXT_LENGTH, 0, max_sequences=8, max_nodes=96, max_batch=32)
# On a card, the cache of each sequence is set aside at load, and is lost to the target.
VERIFIER_CAPACITY = Capacity(_CONTEXT_LENGTH, 0, max_sequences=16, max_nodes=512, max_batch=128)
# llama.cpp sets all its memory aside at load, and has 256 ids for the leaves of all trees.
_LLAMA_SEQUENCES, _LLAMA_NODES = 4, 96
_PROFILE_BUDGET_S = 0.3


class Holder(Protocol):
    """One reply, as far as the model must know it."""

    has_ended: bool

    @property
    def num_cached_nodes(self) -> int: ...


class DraftModel:
    """Holds the engine, and lends each reply a trunk of its cache. `ModelSource` runs it."""

    def __init__(
        self, engine: Engine, cost: PassCost, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.engine, self.cost, self.clock = engine, cost, clock
        self.least_pass_s = cost.seconds(1)
        """The profile's figure, since no pass would correct a later one once the model rests."""
        self.estimator = ChanceEstimator()
        self.cache = PrefixCache(engine)
        self.trunks: dict[Holder, Trunk] = {}
        self.has_just_read = False
        """Whether its last pass went on prompts."""
        self._bridge: tuple[object, VocabBridge] | None = None
        length = engine.capacity.context_length
        self.window = length - min(engine.capacity.max_nodes, Tuning.MAX_NODES, length // 4)
        """The longest trunk. The rest of the context is for nodes."""

    @classmethod
    def load(cls, model: Model, threads: int, capacity: Capacity = DEVICE_CAPACITY) -> Self:
        """Load a prepared model and profile it, or raise `ModelError`."""
        if model.engine == "llama":
            capacity = replace(capacity, max_sequences=_LLAMA_SEQUENCES, max_nodes=_LLAMA_NODES)
        cache_tokens = capacity.max_sequences * capacity.context_length
        engine = load(model, replace(capacity, cache_tokens=cache_tokens), threads)
        seconds = profile(
            engine, model, threads, max_size=Tuning.PROFILED_SIZE, budget_s=_PROFILE_BUDGET_S
        )
        return cls(engine, PassCost(seconds, capacity.max_batch))

    def bridge_to(self, context: DraftContext) -> VocabBridge:
        vocabulary = context.vocab_size, context.pieces
        if self._bridge is None or self._bridge[0] != vocabulary:
            self._bridge = vocabulary, make_bridge(self.engine.tokenizer, context)
        return self._bridge[1]

    def lend(self, holder: Holder, ids: Sequence[int], owner: object) -> Trunk | None:
        """Return a trunk with as many of `ids` as are cached, unless all are taken."""
        if self.cache.has_idle_trunk:
            self.trunks[holder] = self.cache.acquire(ids, owner)
            self.cache.shrink_idle(Tuning.IDLE_CONTEXTS * self.window)
        return self.trunks.get(holder)

    def take_back(self, holder: Holder) -> None:
        """Its tokens stay cached, for the next turn of the chat."""
        if trunk := self.trunks.pop(holder, None):
            self.cache.cut(trunk, len(trunk.ids))
            self.cache.release(trunk)

    def take_back_ended(self) -> None:
        for holder in [one for one in self.trunks if one.has_ended]:
            self.take_back(holder)

    def node_room(self, holder: Holder) -> int:
        """Return how many more nodes a reply may cache. Each has a like share."""
        limit = self.engine.capacity.max_nodes
        share = min(limit // max(len(self.trunks), 1), Tuning.MAX_NODES)
        free = limit - sum(one.num_cached_nodes for one in self.trunks)
        return min(share - holder.num_cached_nodes, free)

    def forget(self) -> None:
        """Drop all cached tokens, so that each reply is read from its start."""
        for holder, trunk in list(self.trunks.items()):
            self.cache.cut(trunk, 0)
            self.take_back(holder)
        self.cache.shrink_idle(0)
