"""What runs off the event loop: one round of work for all open replies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from edgespec._draft.draft_request import DraftRequest, Guess
from edgespec._draft.drafter import Drafter
from edgespec._draft.verifier_timing import DraftTiming
from edgespec._tuning import DeviceRestTuning as Tuning
from edgespec_protocols.draft.source import Source
from edgespec_protocols.wire.block import Block

Outcome = Block | Exception | None
"""For one reply: what to send, why its drafting has failed, or that there is no work for now."""


class Turn(NamedTuple):
    """One reply, as it stood when the round began."""

    drafter: Drafter
    num_tokens: int
    """The request's tokens only grow, so that many are safe to read from another thread."""
    timing: DraftTiming


class DraftThread:
    """Tells each drafter what has been committed, and lets them propose together."""

    def __init__(self, kinds: Iterable[type[Source]]) -> None:
        self.hit_rates = dict.fromkeys(kinds, 0.5)
        """How often the best guess of each of these has been right lately."""

    def run_round(
        self, turns: Mapping[DraftRequest, Turn], resting: Collection[type[Source]]
    ) -> dict[DraftRequest, Outcome]:
        """A fault in following one reply is that reply's alone. One in a pass is everyone's."""
        outcomes: dict[DraftRequest, Outcome] = {}
        for request, turn in turns.items():
            try:
                self._catch_up(request, turn)
            except Exception as error:
                outcomes[request] = error
        if ready := {request: turn for request, turn in turns.items() if request not in outcomes}:
            try:
                timings = {turn.drafter: turn.timing for turn in ready.values()}
                outcomes |= zip(ready, Drafter.propose_together(timings, resting), strict=True)
                for request, turn in ready.items():
                    _publish_main_line(request, turn)
            except Exception as error:
                outcomes |= dict.fromkeys(ready, error)
        return outcomes

    def _catch_up(self, request: DraftRequest, turn: Turn) -> None:
        drafter, num_tokens, _ = turn
        drafter.follows_main_line = request.follows_main_line
        if not drafter.has_begun:
            drafter.begin(request.context, request.token_ids[:num_tokens])
        elif news := request.token_ids[len(drafter.tree.committed) : num_tokens]:
            self._count_hits(drafter, news)
            drafter.update(news)

    def _count_hits(self, drafter: Drafter, tokens: Sequence[int]) -> None:
        for node, token in drafter.tree.root.verdicts(tokens):
            for source in drafter.sources:
                if (kind := type(source)) in self.hit_rates and (said := node.guesses.get(source)):
                    is_hit = token == max(said, key=said.__getitem__)
                    self.hit_rates[kind] += (1 - Tuning.HIT_MEMORY) * (
                        is_hit - self.hit_rates[kind]
                    )


def _publish_main_line(request: DraftRequest, turn: Turn) -> None:
    if model := turn.drafter.model:
        text_of, line = model.bridge_to(request.context).text_of, turn.drafter.main_line()
        guesses = [Guess(node.token, text_of(node.token), node.chance) for node in line]
        request.guessed = turn.num_tokens, guesses
