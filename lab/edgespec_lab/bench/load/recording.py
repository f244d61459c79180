"""Recording the target's replies, and what the real drafter sends as it hears each token."""

import time
from collections.abc import Iterator, Sequence

from edgespec._draft.drafter import Drafter
from edgespec._draft.verifier_timing import DraftTiming
from edgespec_lab.bench.load.records import Recording
from edgespec_lab.bench.load.replay_verifier import ReplayVerifier
from edgespec_protocols.draft.source import DraftContext
from edgespec_server.verify.calibration import Calibration

_PROPOSALS_PER_TOKEN = 8  # a device that lacks the time for them falls behind in the replay
_BATCH_SIZE = 12


def record(
    target: ReplayVerifier, drafter: Drafter, wanted: Sequence[tuple[int, float]]
) -> Iterator[Recording]:
    """Yield a recording for each prompt and temperature."""
    target.configure()
    tokenizer = target.verifier.engine.tokenizer
    vocabulary = len(tokenizer.pieces), tokenizer.end_tokens, tokenizer.pieces
    for start in range(0, len(wanted), _BATCH_SIZE):
        batch = wanted[start : start + _BATCH_SIZE]
        requests = [
            target.submit(prompt, temperature, Calibration()) for prompt, temperature in batch
        ]
        target.drain()
        for (prompt, temperature), request in zip(batch, requests, strict=True):
            drafter.begin(DraftContext(request.prompt_ids, request.sampler.options, *vocabulary))
            drafts = []
            for token in request.tree.committed:
                drafts.append(list(_draft(drafter)))
                drafter.update([token])
            yield Recording(prompt, temperature, request.tree.committed, drafts)


def _draft(drafter: Drafter) -> Iterator[tuple[float, bytes]]:
    started = time.perf_counter()
    for _ in range(_PROPOSALS_PER_TOKEN):
        if (block := drafter.propose(DraftTiming())) is None:
            return
        if block.nodes:
            yield round(time.perf_counter() - started, 4), block.pack()
            started = time.perf_counter()
