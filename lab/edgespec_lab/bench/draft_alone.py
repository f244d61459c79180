"""Running the draft model by itself, with no verifier and no link."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from edgespec import Reply
from edgespec._api.stats import count_commit
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.interface import Engine, SequenceInput
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Logits, Sampler
from edgespec_protocols.wire.messages import ChatMessage, Commit


def logits_after(engine: Engine, tokens: Sequence[int]) -> Logits:
    """Extend sequence 0, in as many passes as that takes."""
    size = engine.capacity.max_batch
    for start in range(0, len(tokens), size):
        (output,) = engine.forward([SequenceInput(0, tokens[start : start + size])])
    logits: Logits = output.logits[0]
    return logits


def draft_alone(model: DraftModel, chat: list[ChatMessage], options: Options) -> Reply:
    """The draft model's own reply: the speed of doing without the target, and its quality too."""
    engine = model.engine
    prompt_ids = engine.tokenizer.encode_chat(chat)

    def decode() -> Iterator[int]:
        sampler, reply, pending = Sampler(options, prompt_ids), list[int](), prompt_ids
        while len(prompt_ids) + len(reply) < engine.capacity.context_length:
            reply.append(sampler.pick(logits_after(engine, pending), reply))
            pending = reply[-1:]
            yield reply[-1]

    model.forget()
    try:
        return _time(decode(), engine.tokenizer.end_tokens, options)
    finally:
        model.forget()


def _time(tokens: Iterator[int], end_tokens: frozenset[int], options: Options) -> Reply:
    reply, started = Reply(options.seed), time.perf_counter()
    for token in islice(tokens, options.max_tokens):
        commit = Commit(0, (token,), "", num_accepted=0, num_drafted=0, draft_depth=0)
        count_commit(reply.stats, commit, time.perf_counter() - started)
        reply.token_ids.append(token)
        if token in end_tokens:
            break
    return reply
