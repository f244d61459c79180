"""How many of its own tokens each running request has in a pass, before any draft nodes."""

from collections.abc import Sequence

from edgespec_server.request.request import Request
from edgespec_server.verify.batching.batch import Batch
from edgespec_server.verify.batching.prefill import share_prefill
from edgespec_server.verify.scheduler import Scheduler


class Portions:
    """Serves the highest priority that any request has, and a lower one from what is spare."""

    def __init__(self, batch: Batch, scheduler: Scheduler) -> None:
        self._batch, self._scheduler = batch, scheduler
        self._num_turns = 0

    def decoding(self, requests: Sequence[Request]) -> list[Request]:
        """Return those that may have drafts. A first token goes without, as they would delay it."""
        trunks = self._batch.running
        return [
            one
            for one in _foremost(requests)
            if one.tree.committed and one.length == len(trunks[one].ids) + 1
        ]

    def foremost(
        self, requests: Sequence[Request], decoding: Sequence[Request]
    ) -> dict[Request, int]:
        """Return the portions of the highest priority: a token for each reply, and then prefill."""
        self._num_turns += 1
        foremost, portions = _foremost(requests), dict.fromkeys(decoding, 1)
        size = self._scheduler.prefill_size(len(decoding), is_background=foremost[0].is_background)
        return portions | self._share([one for one in foremost if one not in portions], size)

    def spare(self, requests: Sequence[Request], pass_size: int) -> dict[Request, int]:
        """Return the portions of those that only fill up a pass of others."""
        return self._share(requests, self._scheduler.spare_size(pass_size)) if requests else {}

    def _share(self, requests: Sequence[Request], size: int) -> dict[Request, int]:
        if not requests:
            return {}
        owners = [one.owner for one in requests]
        pending = [self._batch.num_pending(one) for one in requests]
        sizes = range(self._scheduler.short_prefill_size(), size + 1)
        shares = share_prefill(owners, pending, sizes, self._num_turns)
        return dict(zip(requests, shares, strict=True))


def _foremost(requests: Sequence[Request]) -> Sequence[Request]:
    return [one for one in requests if not one.is_background] or requests
