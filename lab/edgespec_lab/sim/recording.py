"""Recording traces from a real verifier and a real draft model."""

import asyncio
from collections.abc import Sequence

from edgespec._network.request import Request
from edgespec._network.session import Session
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.models.files import Progress
from edgespec_lab.prompts import Prompt
from edgespec_lab.sim.traces import FORMAT_VERSION, Trace, Traces, trace
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage, Welcome

_BATCH_SIZE = 12


async def fetch_replies(
    session: Session,
    prompts: Sequence[Prompt],
    temperature: float,
    max_tokens: int,
    progress: Progress,
) -> list[Request]:
    """Ask for many at once, since a verifier gives a batch far sooner than its replies in turn."""
    requests: list[Request] = []
    while batch := prompts[len(requests) : len(requests) + _BATCH_SIZE]:
        progress("Recording the target's replies", len(requests), len(prompts))
        requests += await asyncio.gather(
            *(
                session.chat(
                    [ChatMessage("user", prompt.text)],
                    Options(seed=seed, temperature=temperature, max_tokens=max_tokens),
                )
                for seed, prompt in enumerate(batch, len(requests))
            )
        )
    return requests


def to_traces(
    target: Welcome,
    model: DraftModel,
    requests: Sequence[Request],
    progress: Progress,
) -> Traces:
    replies = []
    for number, request in enumerate(requests):
        progress("Tracing the draft model", number, len(requests))
        positions = trace(model, request.to_context(target), request.reply.token_ids)
        if len(positions) > 1:  # a reply of one token has no speed
            replies.append(Trace(positions))
    if not replies:
        raise RequestError("No reply was longer than one token. Use other prompts or models.")
    options = requests[0].options
    assert options.max_tokens is not None
    return Traces(
        FORMAT_VERSION,
        target=target.model,
        draft=model.engine.name,
        temperature=options.temperature,
        max_tokens=options.max_tokens,
        verify_seconds=tuple(round(seconds, 6) for seconds in target.pass_seconds),
        draft_seconds=tuple(round(s, 6) for s in model.cost.table(model.cost.max_size)),
        replies=tuple(replies),
    )
