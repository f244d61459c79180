"""The drafter that never waits: it grows one tree below the last token known to be committed."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from edgespec._confidence import Candidates, Confidence
from edgespec._pace import Outlook
from edgespec._policy import Policy, TreePolicy
from edgespec_engines.cost import StepCost
from edgespec_engines.files import Model
from edgespec_engines.interface import Capacity, Engine, Feed, reusable_length
from edgespec_engines.loading import load
from edgespec_engines.profiling import profile
from edgespec_protocols.block import Block
from edgespec_protocols.errors import ModelError
from edgespec_protocols.options import Options
from edgespec_protocols.sampling import Logits, Sampler
from edgespec_protocols.tree import DraftTree, Node

_SEQUENCE = 0
CAPACITY = Capacity(
    context_length=4096, cache_tokens=0, max_sequences=1, max_nodes=96, max_batch=64
)
_MAX_WIDTH = 8
_PROFILE_BUDGET_S = 0.3
_MIN_CONFIDENCE = 0.02


@dataclass(frozen=True, slots=True)
class Task:
    """What the drafter knows of the reply that it drafts for."""

    prompt_ids: Sequence[int]
    options: Options
    vocab_size: int
    """The target's. Output layers are padded differently, so it may not be the draft model's."""
    end_tokens: Collection[int]


class Drafter:
    """Call `begin`, then `step` for as long as it has work, and `commit` whenever news arrives."""

    def __init__(
        self, engine: Engine, cost: StepCost, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._clock = clock
        self.engine = engine
        self.cost = cost
        self.policy: Policy = TreePolicy(cost)
        self.confidence = Confidence()
        self._cached_ids: list[int] = []
        """The engine's trunk. It outlives its reply, for the next turn of the chat to reuse."""

    @classmethod
    def load(cls, model: Model, threads: int) -> Self:
        """Load a prepared model and profile it, or raise `ModelError`."""
        engine = load(model, CAPACITY, threads)
        seconds = profile(engine, model, threads, max_size=_MAX_WIDTH, budget_s=_PROFILE_BUDGET_S)
        return cls(engine, StepCost(seconds))

    @property
    def num_committed(self) -> int:
        return len(self._tree.committed)

    @property
    def is_caught_up(self) -> bool:
        return not self._pending_ids

    def begin(self, task: Task, reply: Sequence[int] = ()) -> None:
        self._task = task
        self._sampler = Sampler(task.options, task.prompt_ids)
        self._tree = DraftTree()
        self._tree.committed += reply
        self._expanded: dict[Node, Candidates] = {}
        """The root and the nodes that have been run. The engine caches just those nodes."""
        token_ids = [*task.prompt_ids, *reply]
        num_cached = self.engine.rewind(_SEQUENCE, reusable_length(self._cached_ids, token_ids))
        del self._cached_ids[num_cached:]
        self._pending_ids = token_ids[num_cached:]
        """Committed tokens that the engine has yet to see."""
        self.policy.begin(self._tree, self._can_expand)

    def commit(self, tokens: Sequence[int]) -> None:
        """Re-root the tree, keeping the subtree that survives and its cache."""
        tree = self._tree
        path = [node for node in tree.root.follow(tokens) if node in self._expanded]
        for token in tokens:
            if tree.root in self._expanded:
                self.confidence.observe(self._expanded[tree.root], token)
            tree.commit(token)
        self.engine.keep(_SEQUENCE, path)
        self._cached_ids += tokens[: len(path)]
        self._pending_ids += tokens[len(path) :]
        if self._pending_ids:
            self.engine.rewind(_SEQUENCE, len(self._cached_ids))
        alive = (tree.root, *tree.root.descendants())
        self._expanded = {node: self._expanded[node] for node in alive if node in self._expanded}

    def step(self, outlook: Outlook) -> Block | None:
        """Run at most one pass, and return what to send, if anything. None means no work for now.

        Raises `ModelError` if the draft model cannot go on with this reply.
        """
        if len(self._cached_ids) + len(self._pending_ids) > self.engine.capacity.context_length:
            raise ModelError(
                f"The chat has outgrown the draft model's {self.engine.capacity.context_length} "
                "tokens of context. Start a new chat to draft again."
            )
        started = self._clock()
        try:
            has_run = self._catch_up() or self._grow(outlook)
        except ModelError:
            self.forget()
            raise
        nodes = self.policy.to_send(replace(outlook, now=outlook.now + self._clock() - started))
        return self._tree.to_block(nodes) if has_run or nodes else None

    def main_line(self) -> list[int]:
        """Return the tokens down the likeliest branches."""
        node, line = self._tree.root, []
        while node.children:
            node = max(node.children.values(), key=lambda child: child.confidence)
            line.append(node.token)
        return line

    def forget(self) -> None:
        """Drop the cached tokens, so that the next prompt is computed from its start."""
        self.engine.rewind(_SEQUENCE, 0)
        self._cached_ids = []

    def _catch_up(self) -> bool:
        if self.is_caught_up:
            return False
        size = self.engine.capacity.max_batch
        chunk, self._pending_ids = self._pending_ids[:size], self._pending_ids[size:]
        # Any stand-in will do for an id that only the target has: drafts are just guesses.
        vocab_size = len(self.engine.tokenizer.pieces)
        tokens = [token if token < vocab_size else 0 for token in chunk]
        (output,) = self.engine.forward(
            [Feed(_SEQUENCE, tokens, needs_logits=not self._pending_ids)]
        )
        self._cached_ids += chunk
        if self.is_caught_up:
            self._expand(self._tree.root, output.logits[0])
        return True

    def _grow(self, outlook: Outlook) -> bool:
        room = self.engine.capacity.max_nodes - (len(self._expanded) - 1)
        if not (leaves := self.policy.to_expand(outlook)[:room]):
            return False
        started = self._clock()
        (output,) = self.engine.forward([Feed(_SEQUENCE, nodes=leaves)])
        for leaf, row in zip(leaves, output.logits, strict=True):
            self._expand(leaf, row)
        self.cost.observe(len(leaves), self._clock() - started)
        return True

    def _can_expand(self, node: Node) -> bool:
        if node in self._expanded or node.token in self._task.end_tokens:
            return False
        length = len(self._tree.committed) + len(node.path())
        # The verifier has no use for a draft of the reply's last token.
        is_wanted = (
            self._task.options.max_tokens is None or length + 1 < self._task.options.max_tokens
        )
        return (
            is_wanted and len(self._task.prompt_ids) + length < self.engine.capacity.context_length
        )

    def _expand(self, node: Node, logits: Logits) -> None:
        """Hang the likely continuations below a node that has been run, likeliest first."""
        reply = self._tree.committed + [above.token for above in node.path()]
        perturbed = self._sampler.perturb(logits[: self._task.vocab_size], reply)
        candidates = self._expanded[node] = Candidates.best_of(perturbed)
        chances = self.confidence.estimate(candidates)
        for rank, (token, chance) in enumerate(zip(candidates.tokens, chances, strict=True)):
            if rank == 0 or chance >= _MIN_CONFIDENCE:
                self._tree.add(node, token, float(chance))
