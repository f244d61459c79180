"""The draft model as a source of drafts for one reply."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from edgespec_engines.draft.chance_estimator import Candidates
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.grammar.constraint import mask
from edgespec_engines.interface import Output, SequenceInput
from edgespec_protocols.draft.batched import BatchedSource
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.sampler import Logits, Sampler


class _Expansion(NamedTuple):
    """A node of the tree that has been run."""

    scores: Logits | None
    """Of all the target's tokens after it. They are large, and kept only if they may change."""
    candidates: Candidates
    end: Node
    """The engine has nodes of its own, in its own tokens. This is the last that spells it."""


class _Share(NamedTuple):
    """One reply's part of a pass."""

    seq_input: SequenceInput
    ends: dict[Node, tuple[int, Node]]
    """For each node that it expands: the row of the output, and the engine's node for that row."""


class ModelSource(BatchedSource):
    """Guesses all likely children of a node. A pass may raise `ModelError`."""

    trust = 1.0

    def __init__(self, model: DraftModel) -> None:
        self.model, self.cost, self.cost_s = model, model.cost, model.least_pass_s
        self.has_ended = False
        self._ids: list[int] = []
        """The committed text, in the model's own tokens. Its trunk is a prefix of that."""
        self._expanded: dict[Node, _Expansion] = {}
        """The root and the nodes that have been run. The engine caches just those."""
        self._room = 0

    @property
    def lag(self) -> int:
        trunk = self.model.trunks.get(self)
        return len(self._ids) - (len(trunk.ids) if trunk else 0)

    @property
    def num_cached_nodes(self) -> int:
        return sum(self.num_rows(node) for node in self._expanded if node is not self.tree.root)

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self.model.take_back(self)
        self.bridge = self.model.bridge_to(context)
        self._sampler = Sampler(context.options, context.prompt_ids)
        self._ids = list(self.bridge.start)
        for tokens in (context.prompt_ids, tree.committed):
            self._ids += self.bridge.spell_all(tokens)
        self._expanded = {}

    def end(self) -> None:
        self.has_ended = True  # only the model's own thread may touch its cache

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        """Keep the cache of the subtree that survives."""
        expanded, self._expanded = self._expanded, {}
        self._ids += self.bridge.spell_all(tokens)
        for node, token in old_root.verdicts(tokens):
            if node in expanded:
                self.model.estimator.observe(expanded[node].candidates, token)
        if (trunk := self.model.trunks.get(self)) is None:
            return
        if path := [node for node in old_root.follow(tokens) if node in expanded]:
            end = expanded[path[-1]].end
            own_path = end.path()
            self.model.engine.keep(trunk.sequence, own_path)
            trunk.ids += [node.token for node in own_path]
            end.parent = None
        if self.lag:
            self.model.cache.cut(trunk, len(trunk.ids))
        else:
            alive = [path[-1], *path[-1].descendants()]
            self._expanded = {node: expanded[node] for node in alive if node in expanded}

    @classmethod
    def propose_together(cls, demands: Mapping[Self, Demand]) -> bool:
        """Run at most one pass. Prompts and leaves take turns, so that neither starves."""
        model = next(iter(demands)).model
        model.take_back_ended()
        ready = {source: one for source, one in demands.items() if source._make_ready()}
        reading = [
            source
            for source in ready
            if source.lag > min(model.cost.max_size, Tuning.MAX_ROOT_ROWS)
        ]
        drafting = {source: one for source, one in ready.items() if source not in reading}
        is_their_turn = model.has_just_read or not reading
        if drafting and is_their_turn and super().propose_together(drafting):
            model.has_just_read = False
            return True
        if reading:
            model.has_just_read = True
            cls._read(reading)
        return bool(reading)

    def can_expand(self, node: Node) -> bool:
        if node in self._expanded or node is self.tree.root:
            return node not in self._expanded
        path, capacity = node.path(), self.model.engine.capacity
        num_new = sum(self.num_rows(one) for one in path if one not in self._expanded)
        own_depth = sum(map(self.num_rows, path))
        is_on_chain = capacity.has_branches or own_depth - num_new == self.num_cached_nodes
        return (
            is_on_chain
            and num_new <= self._room
            and len(self._ids) + own_depth <= capacity.context_length
            and self.context.wants_guess_after(node.token, len(self.tree.committed) + len(path))
        )

    def num_rows(self, node: Node) -> int:
        return self.lag if node is self.tree.root else len(self.bridge.spell(node.token))

    @classmethod
    def expand(cls, nodes: Mapping[Self, Sequence[Node]]) -> None:
        model, shares = next(iter(nodes)).model, dict[Self, _Share]()
        room = model.engine.capacity.max_nodes - sum(one.num_cached_nodes for one in model.trunks)
        for source, own in nodes.items():
            if (share := source._share_for(own, min(room, source._room))).ends:
                shares[source] = share
                room -= len(share.seq_input.nodes)
        started = model.clock()
        cls._run(shares)
        size = sum(share.seq_input.size for share in shares.values())
        model.cost.observe(size, model.clock() - started)

    @classmethod
    def _read(cls, sources: Sequence[Self]) -> None:
        """Fill a pass with their prompts, the oldest first."""
        room, shares = sources[0].model.engine.capacity.max_batch, dict[Self, _Share]()
        for source in sources:
            if room:
                shares[source] = source._share_of_prompt(room)
                room -= shares[source].seq_input.size
        cls._run(shares)

    @classmethod
    def _run(cls, shares: Mapping[Self, _Share]) -> None:
        model = next(iter(shares)).model
        try:
            outputs = model.engine.forward([share.seq_input for share in shares.values()])
        except Exception:
            model.forget()
            raise
        for (source, share), output in zip(shares.items(), outputs, strict=True):
            model.trunks[source].ids += share.seq_input.tokens
            source._take_in(share, output)

    def _make_ready(self) -> bool:
        """Get a trunk, if the model has one to lend."""
        model, window = self.model, self.model.window
        # What exceeds the window is cut by halves of it: refills are rare, and turns cut alike.
        if (excess := len(self._ids) - window) > 0:
            start, stride = int(window * Tuning.START_SHARE), window // 2
            del self._ids[start : start + math.ceil(excess / stride) * stride]
            model.take_back(self)
        if self not in model.trunks and not self.has_ended:
            self._expanded = {}
            model.lend(self, self._ids, self.context.owner)
        self._room = model.node_room(self)
        return self in model.trunks

    def _share_of_prompt(self, size: int) -> _Share:
        trunk = self.model.trunks[self]
        if self.lag <= size:
            return self._share_for([self.tree.root], room=0)
        chunk = self._ids[len(trunk.ids) :][:size]
        return _Share(SequenceInput(trunk.sequence, chunk, needs_logits=False), {})

    def _share_for(self, nodes: Sequence[Node], room: int) -> _Share:
        """Take those of the nodes that the engine has room and a shape for."""
        trunk, has_branches = self.model.trunks[self], self.model.engine.capacity.has_branches
        tokens, own_nodes = self._ids[len(trunk.ids) :], list[Node]()
        ends = {self.tree.root: (0, Node(tokens[-1]))} if tokens else {}
        for node in nodes:
            if (parent := node.parent) is None or len(own_nodes) + self.num_rows(node) > room:
                continue
            if parent in ends or parent in self._expanded:
                end = ends[parent][1] if parent in ends else self._expanded[parent].end
                if has_branches or not own_nodes or end is own_nodes[-1]:
                    for token in self.bridge.spell(node.token):
                        own_nodes.append(end := Node(token, parent=end))
                    ends[node] = bool(tokens) + len(own_nodes) - 1, end
        return _Share(SequenceInput(trunk.sequence, tokens, own_nodes), ends)

    def _take_in(self, share: _Share, output: Output) -> None:
        for node, (row, end) in share.ends.items():
            logits = output.logits[row]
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
        self.tree.propose(self, node, self.model.estimator.estimate(candidates))


def _log(chance: float) -> float:
    return math.log(chance) if chance > 0 else -math.inf
