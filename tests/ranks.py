"""A workload on which several ranks must give the tokens of one."""

from typing import NamedTuple

from edgespec_protocols.wire.messages import ChatMessage
from tests.harness import at_random, make_verifier, submit

PROMPTS = ("Why is the sky blue?", "Why is the sea salty?", "Name three rivers.")


class Outcome(NamedTuple):
    replies: list[list[int]]
    num_accepted: int
    num_rejected: int
    num_preemptions: int
    largest_batch: int


def serve_several(engine, max_tokens, truths=None):
    """Answer the prompts together, one greedily. Given the replies, draft trees around them.

    One is preempted in the middle, whether or not the cache is full.
    """
    verifier = make_verifier(engine, sources=())
    started = [
        submit(
            verifier, [ChatMessage("user", text)], seed=n, temperature=n / 2, max_tokens=max_tokens
        )
        for n, text in enumerate(PROMPTS)
    ]
    drafters = [at_random(truth) for truth in truths or ()]
    batch, largest_batch = verifier.batch, 0
    while verifier.step():
        largest_batch = max(largest_batch, len(batch.running))
        for (request, transcript), drafter in zip(started, drafters, strict=False):
            if request.finish_reason:
                continue
            drafter.begin(None)
            drafter.update(transcript.tokens)
            request.receive(drafter.propose(None))
            is_halfway = len(transcript.tokens) >= max_tokens // 2
            if is_halfway and request in batch.running and not batch.num_preemptions:
                batch.preempt(request)
                batch.cache.shrink_idle(0)  # so that it must compute its reply so far again
    verifier.forget()
    transcripts = [transcript for _, transcript in started]
    num_accepted = sum(one.num_accepted for one in transcripts)
    num_rejected = sum(one.num_drafted for one in transcripts) - num_accepted
    replies = [one.tokens for one in transcripts]
    return Outcome(replies, num_accepted, num_rejected, batch.num_preemptions, largest_batch)
