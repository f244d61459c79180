"""The time that the verifier's own Python takes. Beside a fast pass it is not small."""

from collections.abc import Callable, Iterator, Sequence

from edgespec_protocols.draft.pooling import Chances
from edgespec_protocols.draft.recycling import Recycling
from edgespec_protocols.draft.source import Source
from edgespec_protocols.draft.tree import Node
from edgespec_protocols.wire.block import Block
from edgespec_protocols.wire.messages import Generate, ReplyMessage
from edgespec_server.request.request import Request
from edgespec_server.verify.calibration import Calibration
from edgespec_server.verify.scheduler import Admitted
from edgespec_server.verify.verifier import Verifier


class Overheads:
    """In seconds. They add up to the thread time of each stage of a step, on a Zen 3 EPYC."""

    REQUEST_S = 150e-6
    """For each request in a pass but the first, which a cost table covers."""
    MERGED_NODE_S = 1.2e-6
    """Of a device's block. The socket is read on another thread, while the GPU works."""
    OVERHEARD_NODE_S = 3e-6
    WALKED_NODE_S = 12e-6
    """A free source comes to a node of the tree."""
    GUESSED_NODE_S = 14e-6
    """It adds one."""
    EXPANDED_NODE_S = 180e-6
    """A draft model's row is chosen, and its logits become children."""
    SCORED_NODE_S = 15e-6
    """The scheduler calibrates and admits a node, and its outcome is learnt."""
    RECYCLED_ROW_S = 14e-6


class ChargedVerifier(Verifier):
    """The real verifier, which spends those times on the virtual clock."""

    spend: Callable[[float], None]

    def make_request(
        self,
        message: Generate,
        calibration: Calibration,
        send: Callable[[ReplyMessage], None],
        owner: object = None,
    ) -> Request:
        request = super().make_request(message, calibration, send, owner)
        merge, propose = request.merge_drafts, request.tree.propose

        def charged_merge() -> list[Block]:
            blocks = merge()
            self.spend(Overheads.MERGED_NODE_S * sum(len(block.nodes) for block in blocks))
            return blocks

        def charged_propose(source: Source, parent: Node, chances: Chances) -> bool:
            free_s = Overheads.GUESSED_NODE_S * len(chances.keys() - parent.children)
            self.spend(free_s if source.is_free else Overheads.EXPANDED_NODE_S)
            return propose(source, parent, chances)

        vars(request)["merge_drafts"], vars(request.tree)["propose"] = (
            charged_merge,
            charged_propose,
        )
        for source in request.sources:
            self._charge_for_work(source)
        return request

    def choose(self, decoding: Sequence[Request], num_tokens: int) -> list[Admitted]:
        admitted = super().choose(decoding, num_tokens)
        self.spend(Overheads.REQUEST_S * len(decoding[1:]))
        self.spend(Overheads.SCORED_NODE_S * sum(map(len, admitted)))
        return admitted

    def _charge_for_work(self, source: Source) -> None:
        walk, overhear = source.likely_nodes, source.overhear

        def charged_walk(min_survival: float, max_depth: int) -> Iterator[tuple[float, Node]]:
            for step in walk(min_survival, max_depth):
                self.spend(Overheads.WALKED_NODE_S)
                yield step

        def charged_overhear(block: Block) -> None:
            self.spend(
                Overheads.OVERHEARD_NODE_S * len(block.nodes) * isinstance(source, Recycling)
            )
            overhear(block)

        vars(source).update(likely_nodes=charged_walk, overhear=charged_overhear)
