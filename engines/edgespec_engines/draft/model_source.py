"""The draft model as a source of drafts for one reply."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from edgespec_engines.draft.chance_estimator import ranking_for
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.draft.tuning import ModelTuning as Tuning
from edgespec_engines.draft.wanted_tokens import WantedTokens
from edgespec_engines.interface import Output, Ranking, SequenceInput
from edgespec_protocols.draft.batched import BatchedSource
from edgespec_protocols.draft.source import Demand, DraftContext
from edgespec_protocols.draft.tree import DraftTree, Node
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.sampling.scores import Candidates, Logits

# Another tokenizer's guesses take the reply's noise only once they are the target's tokens.
_BY_LOGIT = Sampler(Options(seed=0, temperature=0), ())
_TO_TRANSLATE = Ranking(Tuning.NUM_TRANSLATED_GUESSES, math.inf)


class _Expansion(NamedTuple):
    """A node of the tree that has been run."""

    scores: Logits | None
    """With another tokenizer: of all the target's tokens after it, since they may change."""
    candidates: Candidates
    end: Node
    """The engine has nodes of its own, in its own tokens. This is the last that spells it."""


class _Depth(NamedTuple):
    """How far a node lies below the root."""

    num_nodes: int
    num_rows: int
    """The same, in the model's own tokens."""


class _Share(NamedTuple):
    """One reply's part of a pass."""

    seq_input: SequenceInput
    ends: dict[Node, tuple[int, Node]]
    """For each node that it expands: the row of the output, and the engine's node for that row."""
    masks: dict[int, TokenMask | None]
    """For each of those rows, in the model's own tokens."""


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
        self._depths: dict[Node, _Depth] = {}
        """Of the nodes that have been considered since the root last moved."""
        self.num_cached_nodes = self._room = 0

    @property
    def lag(self) -> int:
        trunk = self.model.trunks.get(self)
        return len(self._ids) - (len(trunk.ids) if trunk else 0)

    def begin(self, context: DraftContext, tree: DraftTree) -> None:
        super().begin(context, tree)
        self.model.take_back(self)
        self.bridge = self.model.bridge_to(context)
        self._sampler = Sampler(context.options, context.prompt_ids)
        self._ids = list(self.bridge.start)
        for tokens in (context.prompt_ids, tree.committed):
            self._ids += self.bridge.spell_all(tokens)
        self._wanted = WantedTokens(self.model.engine.tokenizer, self._ids)
        self._keep_expanded({})

    def end(self) -> None:
        self.has_ended = True  # only the model's own thread may touch its cache

    def update(self, old_root: Node, tokens: Sequence[int]) -> None:
        """Keep the cache of the subtree that survives."""
        expanded = self._expanded
        self._keep_expanded({})
        self._ids += (own_tokens := self.bridge.spell_all(tokens))
        self._wanted.observe(own_tokens)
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
            self._keep_expanded({node: expanded[node] for node in alive if node in expanded})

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

    @classmethod
    def read_ahead(cls, model: DraftModel, context: DraftContext) -> bool:
        """Cache one more pass of a prompt that has no reply yet. Returns whether that was all."""
        source = cls(model)
        source.begin(context, DraftTree(context.vocab_size))
        model.take_back_ended()
        try:
            if not source._make_ready():
                return True
            cls._read([source])
            return not source.lag
        finally:
            model.take_back(source)

    def can_expand(self, node: Node) -> bool:
        if node in self._expanded or node is self.tree.root:
            return node not in self._expanded
        above = node
        while above not in self._expanded and above.parent:
            above = above.parent
        (depth, num_rows), capacity = self._depth_of(node), self.model.engine.capacity
        num_cached = self._depth_of(above).num_rows
        return (
            (capacity.has_branches or num_cached == self.num_cached_nodes)
            and num_rows - num_cached <= self._room
            and len(self._ids) + num_rows <= capacity.context_length
            and self.context.wants_guess_after(node.token, len(self.tree.committed) + depth)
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

    def _keep_expanded(self, expanded: dict[Node, _Expansion]) -> None:
        root = self.tree.root
        self._expanded, self._depths = expanded, {root: _Depth(0, 0)}
        self.num_cached_nodes = sum(self.num_rows(node) for node in expanded if node is not root)

    def _depth_of(self, node: Node) -> _Depth:
        if node not in self._depths:
            for one in [node] if node.parent in self._depths else node.path():
                num_nodes, num_rows = self._depths[one.parent or self.tree.root]
                self._depths[one] = _Depth(num_nodes + 1, num_rows + self.num_rows(one))
        return self._depths[node]

    def _make_ready(self) -> bool:
        """Get a trunk, if the model has one to lend."""
        model, window = self.model, self.model.window
        # What exceeds the window is cut by halves of it: refills are rare, and turns cut alike.
        if (excess := len(self._ids) - window) > 0:
            start, stride = int(window * Tuning.START_SHARE), window // 2
            del self._ids[start : start + math.ceil(excess / stride) * stride]
            model.take_back(self)
        if self not in model.trunks and not self.has_ended:
            self._keep_expanded({})
            model.lend(self, self._ids, self.context.owner)
        self._room = model.node_room(self)
        return self in model.trunks

    def _share_of_prompt(self, size: int) -> _Share:
        trunk = self.model.trunks[self]
        if self.lag <= size:
            return self._share_for([self.tree.root], room=0)
        chunk = self._ids[len(trunk.ids) :][:size]
        return _Share(SequenceInput(trunk.sequence, chunk, needs_logits=False), {}, {})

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
        masks = {row: self.bridge.own_mask(self._allowed(one)) for one, (row, _) in ends.items()}
        is_direct = self.bridge.shares_ids
        seq_input = SequenceInput(
            trunk.sequence,
            tokens,
            own_nodes,
            sampler=self._sampler if is_direct else _BY_LOGIT,
            reply=self.tree.committed,
            ranking=ranking_for(self._sampler) if is_direct else _TO_TRANSLATE,
            allowed_at=masks.get,
            # A grammar may allow rare tokens alone.
            wanted_tokens=None if self.tree.allowed else self._wanted.mask,
        )
        return _Share(seq_input, ends, masks)

    def _allowed(self, node: Node) -> TokenMask | None:
        return self.tree.allowed(node) if self.tree.allowed else None

    def _take_in(self, share: _Share, output: Output) -> None:
        self.num_cached_nodes += len(share.seq_input.nodes)
        for node, (row, end) in share.ends.items():
            candidates = output.candidates(row, share.masks[row])
            if self.bridge.shares_ids:
                self._guess_below(node, _Expansion(None, candidates, end))
            else:
                self._translate(node, candidates, end)

    def _translate(self, node: Node, guesses: Candidates, end: Node) -> None:
        """Guess below a node, from the best of the model's own tokens after it."""
        logits = np.full(len(self.model.engine.tokenizer.pieces), -np.inf, np.float32)
        logits[guesses.tokens] = guesses.scores
        if node.token >= 0:  # as the root of an empty reply is not
            longer, logits = self.bridge.lengthen(node.token, logits)
            if longer and node.parent is not None:
                self._share_out(node.parent, node.token, longer)
        self._rank_below(node, self.bridge.project(logits), end)

    def _share_out(self, parent: Node, token: int, longer: dict[int, float]) -> None:
        """Move a guess's probability to the longer tokens that it has turned out to begin."""
        scores, _, end = self._expanded[parent]
        assert scores is not None
        for other, chance in longer.items():
            scores[other] = np.logaddexp(scores[other], scores[token] + _log(chance))
        scores[token] += _log(1 - sum(longer.values()))
        self._rank_below(parent, scores, end)

    def _rank_below(self, node: Node, scores: Logits, end: Node) -> None:
        reply = self.tree.committed + [above.token for above in node.path()]
        ranking = ranking_for(self._sampler)
        candidates = self._sampler.rank(scores, reply, *ranking, self._allowed(node))
        self._guess_below(node, _Expansion(scores, candidates, end))

    def _guess_below(self, node: Node, expansion: _Expansion) -> None:
        """Hang the likely continuations below a node, likeliest first."""
        self._expanded[node] = expansion
        self.tree.propose(self, node, self.model.estimator.estimate(expansion.candidates))


def _log(chance: float) -> float:
    return math.log(chance) if chance > 0 else -math.inf
