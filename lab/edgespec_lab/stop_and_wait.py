"""The textbook baseline: draft a chain, send it, and wait for the verdict before drafting again."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise

from edgespec._drafter import Drafter, Task
from edgespec_engines.cost import StepCost
from edgespec_protocols.tree import DraftTree, Node
from edgespec_server.request import Request
from edgespec_server.verifier import Verifier

_MAX_LENGTH = 24
_PATIENCE_S = 60  # only a drafter that has failed takes this long


class ChainPolicy:
    """Follows the best token down to `length`, and sends nothing until the chain is whole."""

    def __init__(self, length: int) -> None:
        self._length = length

    def begin(self, tree: DraftTree, can_expand: Callable[[Node], bool]) -> None:
        self._tree, self._can_expand = tree, can_expand
        self._tip: list[Node] = []

    def to_expand(self) -> list[Node]:
        return self._tip

    def to_send(self, children: list[Node]) -> list[Node]:
        if not children or not self._tree.committed:  # the first token goes without drafts
            return []
        best = children[0]
        is_whole = len(best.path()) == self._length or not self._can_expand(best)
        self._tip = [] if is_whole else [best]
        return [best] if is_whole else []


class SwitchableVerifier(Verifier):
    """The real verifier, which can be told to wait for each chain and to score all of it."""

    waits = False

    def choose(self, decoding: Sequence[Request], num_tokens: int) -> list[list[Node]]:
        if not self.waits:
            return super().choose(decoding, num_tokens)
        return [self._await_chain(one) if one.max_draft_depth else [] for one in decoding]

    def _await_chain(self, request: Request) -> list[Node]:
        deadline = time.monotonic() + _PATIENCE_S
        while not request.tree.num_nodes and not request.finish_reason:
            if time.monotonic() > deadline:
                raise TimeoutError("no chain arrived")
            time.sleep(0.0005)
            request.merge_drafts()
        return request.tree.root.descendants()[: request.max_draft_depth]


def agreement(drafter: Drafter, task: Task, reply: Sequence[int]) -> list[bool]:
    """Return whether the draft model would have guessed each token of `reply` after the first."""
    drafter.policy = ChainPolicy(1)
    drafter.begin(task)
    hits = []
    for token, following in pairwise(reply):
        drafter.commit([token])
        guesses = [node.token for block in iter(drafter.step, None) for node in block.nodes]
        hits.append(guesses == [following])
    return hits


def best_length(hits: Sequence[bool], verify: StepCost, draft_s: float, rtt_s: float) -> int:
    """Return, with hindsight, the chain length that would finish this very reply soonest."""

    def seconds(length: int) -> float:
        done = rounds = 0
        while done < len(hits):
            done += [*hits[done : done + length], False].index(False) + 1
            rounds += 1
        return rounds * (length * draft_s + rtt_s + verify.seconds(length + 1))

    return min(range(1, min(verify.max_size, _MAX_LENGTH + 1)), key=seconds)
