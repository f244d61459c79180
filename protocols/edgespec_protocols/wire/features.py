"""How the protocol grows: a verifier lists what it understands, and a client sends only that.

A feature is a field that a client may send, such as `options.min_p` or `messages.tool_calls`.
A new field's default must mean what verifiers did before it, so that it can be left out for them.
"""

import functools
from collections.abc import Collection, Iterator

import msgspec

from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage, Generate, Welcome

_PARTS: dict[str, type[msgspec.Struct]] = {
    "generate": Generate,
    "messages": ChatMessage,
    "options": Options,
}
FEATURES = tuple(
    f"{part}.{name}" for part, kind in _PARTS.items() for name in kind.__struct_fields__
)
"""Those of this release."""

_FIRST_FIELDS = {
    "generate": "request_id messages options prompt_ids reply_ids text",
    "messages": "role content tool_calls tool_call_id",
    "options": (
        "seed temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty "
        "max_tokens stop logprobs json_schema regex grammar tools tool_choice parallel_tool_calls"
    ),
}
FIRST_FEATURES = tuple(
    f"{part}.{name}" for part, names in _FIRST_FIELDS.items() for name in names.split()
)
"""Those of release 0.1, whose verifiers list none. This never changes."""
_OPTIONAL_KEYS = ("reasoning", "name")  # which many templates leave out too


def features_of(verifier: Welcome) -> set[str]:
    return set(FIRST_FEATURES if verifier.features is None else verifier.features)


def fit_to(verifier: Welcome, request: Generate, options: Options) -> Generate:
    """Return the request with the options that the verifier knows.

    Raises `RequestError` if it uses anything else, which would be refused or silently ignored.
    """
    listed = features_of(verifier)
    if dropped := {name: "" for name in _OPTIONAL_KEYS if f"messages.{name}" not in listed}:
        turns = tuple(msgspec.structs.replace(turn, **dropped) for turn in request.messages)
        request = msgspec.structs.replace(request, messages=turns)
    if "generate.prediction" not in listed:  # which changes no token
        request = msgspec.structs.replace(request, prediction="")
    used = {*_used("generate", [request]), *_used("messages", request.messages)}
    used.update(_used("options", [options]))
    if missing := sorted(used - listed):
        names = ", ".join(feature.partition(".")[2] for feature in missing)
        raise RequestError(
            f"The verifier is too old for {names}. Upgrade edgespec there, or do without."
        )
    # The defaults of sampling are spelled out, since the drafter must use the target's values.
    sent = used.union(listed.intersection(FIRST_FEATURES))
    values = msgspec.structs.asdict(options)
    known = {name: value for name, value in values.items() if f"options.{name}" in sent}
    return msgspec.structs.replace(request, options=known)


def _used(part: str, structs: Collection[msgspec.Struct]) -> Iterator[str]:
    for name, default in _defaults(_PARTS[part]).items():
        if any(getattr(one, name) != default for one in structs):
            yield f"{part}.{name}"


@functools.cache
def _defaults(kind: type[msgspec.Struct]) -> dict[str, object]:
    return {field.name: field.default for field in msgspec.structs.fields(kind)}
