"""The time that the verifier's own Python takes for drafts. On a fast verifier it is not small."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from edgespec_protocols.draft.source import Source
from edgespec_protocols.draft.tree import Node
from edgespec_server.request.request import Request
from edgespec_server.verify.scheduler import Admitted
from edgespec_server.verify.verifier import Verifier


class Overheads:
    """In seconds, measured on one core of a Zen 3 EPYC."""

    WALKED_NODE_S = 10e-6
    """A free source comes to a node of the tree."""
    GUESSED_NODE_S = 6e-6
    """It adds one."""
    RECYCLED_ROW_S = 10e-6
    SCORED_NODE_S = 15e-6
    """The scheduler calibrates and admits a node, and the pass's outcome is learnt."""


class ChargedVerifier(Verifier):
    """The real verifier, which spends those times on the virtual clock."""

    spend: Callable[[float], None]

    def make_request(self, *args: Any, **kwargs: Any) -> Request:
        request = super().make_request(*args, **kwargs)
        for source in request.sources:
            self._charge_for_walks(source)
        return request

    def choose(self, decoding: Sequence[Request], num_tokens: int) -> list[Admitted]:
        admitted = super().choose(decoding, num_tokens)
        self.spend(Overheads.SCORED_NODE_S * sum(map(len, admitted)))
        return admitted

    def _charge_for_walks(self, source: Source) -> None:
        walk = source.likely_nodes

        def charged(min_survival: float, max_depth: int) -> Iterator[tuple[float, Node]]:
            for step in walk(min_survival, max_depth):
                before = source.tree.num_nodes
                yield step
                num_added = source.tree.num_nodes - before
                self.spend(Overheads.WALKED_NODE_S + Overheads.GUESSED_NODE_S * num_added)

        vars(source)["likely_nodes"] = charged
