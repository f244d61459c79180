"""The draft model as a source of drafts."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from edgespec_engines.draft.chance_estimator import Candidates, ChanceEstimator
from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.draft.vocab_bridge import VocabBridge, make_bridge
from edgespec_engines.grammar.constraint import mask
from edgespec_engines.interface import Capacity, Engine, SequenceInput, reusable_length
from edgespec_engines.loading import load
from edgespec_engines.models.files import Model
from edgespec_engines.profiling import profile
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import Demand, DraftContext, Source
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.sampler import Logits, Sampler

# More context would slow every pass, and retrieval sees all of it anyway.
CAPACITY = Capacity(
    context_length=2048, cache_tokens=0, max_sequences=1, max_nodes=96, max_batch=32
)
_SEQUENCE = 0
_PROFILE_BUDGET_S = 0.3


class _Expansion(NamedTuple):
    """A node of the tree that has been run."""

    scores: Logits | None
    """Of all the target's tokens after it. They are large, and kept only if they may change."""
    candidates: Candidates
    end: Node
    """The engine has nodes of its own, in its own tokens. This is the last that spells it."""


class DraftModel(Source):
    """A small language model that expands leaves. It raises `ModelError` if a pass fails."""

    trust = 1.0
    is_free = False

    def __init__(
        self, engine: Engine, cost: PassCost, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.engine = engine
        self.cost = cost
        # The profile's figure, since no pass would correct a later one once the model rests.
        self.cost_s = cost.seconds(1)
        self.estimator = ChanceEstimator()
        self._clock = clock
        self._cached_ids: list[int] = []
        """The engine's trunk. It outlives its reply, for the next turn of the chat to reuse."""
        self._pending_ids: list[int] = []
        """Committed tokens that the engine has yet to see."""
        self._expanded: dict[Node, _Expansion] = {}
        """The root and the nodes that have been run. The engine caches just those."""
        self._bridge: tuple[object, VocabBridge] | None = None
        length = engine.capacity.context_length
        self._window = length - min(engine.capacity.max_nodes, length // 4)

    @classmethod
    def load(cls, model: Model, threads: int) -> Self:
        """Load a prepared model and profile it, or raise `ModelError`."""
        engine = load(model, CAPACITY, threads)
        seconds = profile(
            engine, model, threads, max_size=Tuning.MAX_WIDTH, budget_s=_PROFILE_BUDGET_S
        )
        return cls(engine, PassCost(seconds))

    @property
    def lag(self) -> int:
        return len(self._pending_ids)

    def bridge_to(self, context: DraftContext) -> VocabBridge:
        vocabulary = context.vocab_size, context.pieces
        if self._bridge is None or self._bridge[0] != vocabulary:
            self._bridge = vocabulary, make_bridge(self.engine.tokenizer, context)
        return self._bridge[1]

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self.bridge = self.bridge_to(context)
        self._sampler = Sampler(context.options, context.prompt_ids)
        self._start_from([*self.bridge.start, *self._spell([*context.prompt_ids, *tree.committed])])

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        """Keep the cache of the subtree that survives."""
        expanded = self._expanded
        path = [node for node in old_root.follow(tokens) if node in expanded]
        for node, token in old_root.verdicts(tokens):
            if node in expanded:
                self.estimator.observe(expanded[node].candidates, token)
        if path:
            end = expanded[path[-1]].end
            own_path = end.path()
            self.engine.keep(_SEQUENCE, own_path)
            self._cached_ids += [node.token for node in own_path]
            end.parent = None
        self._pending_ids += self._spell(tokens[len(path) :])
        if self._pending_ids:
            self.engine.rewind(_SEQUENCE, len(self._cached_ids))
        alive = [] if self._pending_ids else [path[-1], *path[-1].descendants()]
        self._expanded = {node: expanded[node] for node in alive if node in expanded}

    def propose(self, demand: Demand) -> bool:
        """Run at most one pass."""
        if len(self._cached_ids) + len(self._pending_ids) > self._window:
            self._start_from(self._cached_ids + self._pending_ids)
        return self._catch_up() or self._run(demand.choose_leaves(self.can_expand, self.cost))

    def can_expand(self, node: Node) -> bool:
        if node in self._expanded or node.parent not in self._expanded:
            return False
        parent_depth = len(self._expanded[node.parent].end.path())
        if not self.engine.capacity.has_branches and parent_depth < self._num_own_nodes():
            return False
        own_depth = parent_depth + len(self.bridge.spell(node.token))
        fits = len(self._cached_ids) + own_depth <= self.engine.capacity.context_length
        length = len(self.tree.committed) + len(node.path())
        return fits and self.context.wants_guess_after(node.token, length)

    def forget(self) -> None:
        """Drop the cached tokens, so that the next prompt is computed from its start."""
        self.engine.rewind(_SEQUENCE, 0)
        self._cached_ids = []

    def _num_own_nodes(self) -> int:
        nodes = (node for node in self._expanded if node is not self.tree.root)
        return sum(len(self.bridge.spell(node.token)) for node in nodes)

    def _spell(self, tokens: Sequence[int]) -> list[int]:
        return [own for token in tokens for own in self.bridge.spell(token)]

    def _start_from(self, ids: list[int]) -> None:
        """Cut what exceeds the window, by halves of it: refills are rare, and turns cut alike."""
        start, stride = int(self._window * Tuning.START_SHARE), self._window // 2
        num_strides = max(-((self._window - len(ids)) // stride), 0)
        del ids[start : start + num_strides * stride]
        num_cached = self.engine.rewind(_SEQUENCE, reusable_length(self._cached_ids, ids))
        self._cached_ids, self._pending_ids = ids[:num_cached], ids[num_cached:]
        self._expanded = {}

    def _catch_up(self) -> bool:
        if not self.lag:
            return False
        chunk = self._pending_ids[: self.engine.capacity.max_batch]
        del self._pending_ids[: len(chunk)]
        (output,) = self.engine.forward(
            [SequenceInput(_SEQUENCE, chunk, needs_logits=not self.lag)]
        )
        self._cached_ids += chunk
        if not self.lag:
            self._expand(self.tree.root, output.logits[0], Node(chunk[-1]))
        return True

    def _run(self, leaves: Sequence[Node]) -> bool:
        capacity = self.engine.capacity
        room = min(capacity.max_nodes - self._num_own_nodes(), capacity.max_batch)
        nodes: list[Node] = []
        rows: dict[Node, int] = {}
        for leaf in leaves if capacity.has_branches else leaves[:1]:
            assert leaf.parent is not None
            spelling, parent = self.bridge.spell(leaf.token), self._expanded[leaf.parent].end
            if len(nodes) + len(spelling) <= room:
                for token in spelling:
                    nodes.append(parent := Node(token, parent=parent))
                rows[leaf] = len(nodes) - 1
        if not nodes:
            return False
        started = self._clock()
        (output,) = self.engine.forward([SequenceInput(_SEQUENCE, nodes=nodes)])
        for leaf, row in rows.items():
            self._expand(leaf, output.logits[row], nodes[row])
        if len(nodes) <= self.cost.max_size:
            self.cost.observe(len(nodes), self._clock() - started)
        return True

    def _expand(self, node: Node, logits: Logits, end: Node) -> None:
        """Take in the logits after a node that has been run."""
        if node.token >= 0:  # as the root of an empty reply is not
            longer, logits = self.bridge.lengthen(node.token, logits)
            if longer and node.parent is not None:
                self._share_out(node.parent, node.token, longer)
        self._guess_below(node, self.bridge.project(logits), end)

    def _share_out(self, parent: Node, token: int, longer: dict[int, float]) -> None:
        """Move a guess's probability to the longer tokens that it has turned out to begin."""
        scores, _, end = self._expanded[parent]
        assert scores is not None
        for other, chance in longer.items():
            scores[other] = np.logaddexp(scores[other], scores[token] + _log(chance))
        scores[token] += _log(1 - sum(longer.values()))
        self._guess_below(parent, scores, end)

    def _guess_below(self, node: Node, scores: Logits, end: Node) -> None:
        """Hang the likely continuations below a node, likeliest first."""
        reply = self.tree.committed + [above.token for above in node.path()]
        legal = mask(scores, self.tree.allowed(node)) if self.tree.allowed else scores
        candidates = Candidates.best_of(legal, self._sampler, reply)
        self._expanded[node] = _Expansion(
            scores if self.bridge.lengthens else None, candidates, end
        )
        self.tree.propose(self, node, self.estimator.estimate(candidates))


def _log(chance: float) -> float:
    return math.log(chance) if chance > 0 else -math.inf
