"""Traces: what a draft model made of each token of some real replies. They hold no text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from edgespec_engines.draft.chance_estimator import NUM_CANDIDATES, ranking_for
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_lab.bench.draft_alone import logits_after
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.sampler import Sampler

BUILT_IN = Path(__file__).with_name("traces.json")
FORMAT_VERSION = 1
MISS = NUM_CANDIDATES
"""The rank of a token that was not among the draft model's candidates."""

Seconds = Annotated[float, Meta(ge=1e-6, le=3600)]
Table = Annotated[tuple[Seconds, ...], Meta(min_length=1, max_length=64)]
"""The seconds of a pass of one token, two tokens, and so on."""
Gaps = Annotated[tuple[Annotated[float, Meta(ge=0, le=1e6)], ...], Meta(max_length=MISS - 1)]


class Position(msgspec.Struct, frozen=True, array_like=True):
    """How the draft model did at one token of a reply."""

    rank: Annotated[int, Meta(ge=0, le=MISS)]
    """Where the target's token stood among the draft model's candidates."""
    gaps: Gaps
    """How far the score of each further candidate lay below the best one's."""


class Trace(msgspec.Struct, frozen=True):
    """How it did over one reply."""

    positions: Annotated[tuple[Position, ...], Meta(min_length=2)]


class _Versioned(msgspec.Struct, frozen=True):
    """Enough of a file to read its version before the rest."""

    format_version: int


class Traces(_Versioned, frozen=True):
    """A file of traces, with the pair of models that made them and their costs."""

    target: str
    draft: str
    temperature: float
    max_tokens: Annotated[int, Meta(ge=2, le=2**24)]
    verify_seconds: Annotated[tuple[Seconds, ...], Meta(min_length=2, max_length=256)]
    draft_seconds: Table
    replies: Annotated[tuple[Trace, ...], Meta(min_length=1)]


def trace(model: DraftModel, context: DraftContext, reply: Sequence[int]) -> tuple[Position, ...]:
    """Run the draft model along a reply, as far as its context goes."""
    engine, bridge, positions = model.engine, model.bridge_to(context), []
    sampler, room = Sampler(context.options, context.prompt_ids), engine.capacity.context_length
    pending = [*bridge.start, *(own for token in context.prompt_ids for own in bridge.spell(token))]
    model.forget()
    try:
        for count, token in enumerate(reply):
            if (room := room - len(pending)) <= 0:
                break
            logits = bridge.project(logits_after(engine, pending))
            tokens, scores = sampler.rank(logits, reply[:count], *ranking_for(sampler))
            gaps = tuple(round(float(scores[0] - score), 2) for score in scores[1:])
            positions.append(Position(tokens.index(token) if token in tokens else MISS, gaps))
            pending = list(bridge.spell(token))
    finally:
        model.forget()
    return tuple(positions)


def read_traces(path: Path) -> Traces:
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        if msgspec.json.decode(data, type=_Versioned).format_version > FORMAT_VERSION:
            raise RequestError(f"{path} is from a later release of edgespec. Upgrade to read it.")
        return msgspec.json.decode(data, type=Traces)
    except OSError as error:
        raise RequestError(f"Cannot read the traces in {path}: {error.strerror}.") from None
    except ValueError as error:
        raise RequestError(
            f"{path} does not hold traces: {error}. Make some with `edgespec simulate --record`."
        ) from None
