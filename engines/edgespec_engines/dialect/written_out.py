"""What models write that their templates cannot be made to show."""

from collections.abc import Collection

from msgspec.structs import replace

from edgespec_protocols.reply.format import (
    JSON_HEAD,
    JSON_TYPES,
    NAMED_FORMATS,
    CallFormat,
    ReplyFormat,
    Span,
    json_calls,
)

OWN_CALLS = NAMED_FORMATS["smollm2"]
"""What our own tool prompt teaches a model that knows no tools."""

# For templates that offer tools but show no call, by the words with which they offer them.
_OFFERED_CALLS = {
    '<tool_call>\n{"name"': NAMED_FORMATS["hermes"],  # SmolLM3
    "<|tool_call|>": json_calls(
        f"<|tool_call|>[{JSON_HEAD}", f", {JSON_HEAD}", "}", "]"
    ),  # Granite
    "List of tools: ": CallFormat(  # LFM2
        heads=("<|tool_call_start|>[$name(",),
        next_head=", $name(",
        next_key=", ",
        assignments=("=",) * len(JSON_TYPES),
        closing=")",
        empty=")",
        ending="]<|tool_call_end|>",
        is_json=False,
    ),
}
# gpt-oss names a call's recipient after its channel, where its template does so before.
_HARMONY_HEADS = (
    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>{",
    "<|channel|>commentary to=functions.$name json<|message|>{",
    "<|channel|>commentary to=functions.$name<|message|>{",
    "<|channel|>analysis to=functions.$name <|constrain|>json<|message|>{",
    " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>{",
)
_HARMONY_PREAMBLE = Span("<|channel|>commentary<|message|>", "<|end|><|start|>assistant")
_LLAMA_CALL_TOKEN = "<|python_tag|>"
_GRANITE_ANSWER = Span("<response>", "</response>")


def offered_calls(prompt: str) -> CallFormat | None:
    return next((calls for words, calls in _OFFERED_CALLS.items() if words in prompt), None)


def complete(derived: ReplyFormat, source: str, special: Collection[str]) -> ReplyFormat:
    calls = derived.calls
    if calls and "to=functions.$name<|channel|>" in calls.heads[0]:
        calls = replace(calls, heads=(*calls.heads, *_HARMONY_HEADS))
        return replace(derived, calls=calls, preamble=_HARMONY_PREAMBLE)
    if calls and not calls.trigger and _LLAMA_CALL_TOKEN in special:
        calls = replace(calls, heads=(*calls.heads, _LLAMA_CALL_TOKEN + calls.heads[0]))
    if _GRANITE_ANSWER.opening + _GRANITE_ANSWER.closing in source:
        return replace(derived, calls=calls, text=_GRANITE_ANSWER)
    return replace(derived, calls=calls)
