"""A device and its link, played from recordings."""

from collections import deque
from collections.abc import Callable, Iterable

from edgespec_lab.bench.load.records import Recording
from edgespec_protocols.draft.tree import DraftTree
from edgespec_protocols.wire.block import Block, BlockNode
from edgespec_protocols.wire.messages import Commit
from edgespec_server.request.request import Request

Drafts = Callable[[Recording, int], Iterable[tuple[float, Block]]]
"""What a device sends once it knows so many tokens, and how long each block takes it."""

_LIE_LENGTH = 32


def honest(recording: Recording, position: int) -> Iterable[tuple[float, Block]]:
    return ((seconds, Block.unpack(data)) for seconds, data in recording.drafts[position])


def silent(_recording: Recording, _position: int) -> Iterable[tuple[float, Block]]:
    return ()


def lying(recording: Recording, position: int) -> Iterable[tuple[float, Block]]:
    """Claim certainty for a long chain that is wrong from its first token."""
    wrong = recording.token_ids[position] ^ 1
    return [(0, Block(position, tuple(BlockNode(i, wrong, 1) for i in range(_LIE_LENGTH))))]


class ReplayDevice:
    """One reply's drafts. Times are the verifier's, so the whole RTT counts on the way down."""

    def __init__(
        self, request: Request, recording: Recording, drafts: Drafts, rtt_s: float, now: float
    ) -> None:
        self._request = request
        self._recording = recording
        self._drafts = drafts
        self._rtt_s = rtt_s
        self._tree = DraftTree()
        self._clock = now + rtt_s
        self._news: deque[tuple[float, Commit]] = deque()
        self._work = deque(drafts(recording, 0))
        self._block: Block | None = None
        """The one in the making, which is done at `_clock`."""

    def hear(self, commit: Commit, now: float) -> None:
        self._news.append((now + self._rtt_s, commit))

    def advance(self, now: float) -> None:
        """Hand the request all blocks that have arrived by `now`."""
        while self._clock <= now:
            if self._block:
                self._request.receive(self._block)
                self._block = None
            elif self._news and self._news[0][0] <= (self._clock if self._work else now):
                self._learn(*self._news.popleft())
            elif self._work:
                self._draft(*self._work.popleft())
            else:
                return

    def _learn(self, arrival: float, commit: Commit) -> None:
        self._clock = max(self._clock, arrival)
        for token in commit.tokens:
            self._tree.commit(token)
            if (position := len(self._tree.committed)) < len(self._recording.token_ids):
                self._work += self._drafts(self._recording, position)

    def _draft(self, seconds: float, block: Block) -> None:
        """A block for a branch that is known to be dead would never have been drafted."""
        num_nodes = self._tree.num_nodes
        self._tree.merge(block)
        if self._tree.num_nodes > num_nodes:
            self._clock += seconds
            self._block = block
