"""A choice as the Responses API's output items, and as its events."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from edgespec._gateway.apis.responses.store import item_id_of
from edgespec._gateway.apis.responses.tools import CUSTOM_KEY, Functions
from edgespec._gateway.errors import Failure
from edgespec._gateway.events import Choice, Event, Part, Usage
from edgespec._gateway.request import Json
from edgespec._gateway.writer import Writer, describe_logprobs, named_frame

# For each type of item: its id's prefix, the name in its events, and the key of its whole text.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponseWriter(Writer):
    """Each part of the choice is an item of the output."""

    def __init__(self, settings: Json, functions: Functions, keep: Callable[[Json], None]) -> None:
        """A response repeats `settings`. `keep` gets it once it is whole, ahead of its reader."""
        self._functions, self._keep = functions, keep
        self._numbers = itertools.count()
        self._id = f"resp_{secrets.token_hex(12)}"
        self._head = {
            **settings,
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(["completed_at", "error", "incomplete_details", "usage"]),
        }

    def whole(self, choices: Sequence[Choice]) -> Json:
        (choice,) = choices
        is_cut = choice.finish_reason == "length"
        response = self._head | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "completed_at": None if is_cut else int(time.time()),
            "output": [*map(self._describe, choice.parts)],
            "usage": _usage(Usage.of(choice)),
        }
        self._keep(response)
        return response

    def open(self, choices: Sequence[Choice]) -> Iterable[Json]:
        return [_event(kind, response=self._head) for kind in ("created", "in_progress")]

    def write(self, choice: Choice, event: Event) -> Iterator[Json]:
        part, kind = event.part, self._type_of(event.part)
        prefix, name, key = _ITEMS[kind]
        place: Json = {
            "item_id": item_id_of(self._id, prefix, part.index),
            "output_index": part.index,
        }
        if has_content := part.kind != "call":
            place["content_index"] = 0
        if event.kind == "begun":
            item = self._describe(part) | {"status": "in_progress"}
            empty = item | {"content": []} if has_content else item
            yield _event("output_item.added", output_index=part.index, item=empty)
            if has_content:
                yield _event("content_part.added", **place, part=item["content"][0])
        elif event.kind == "grown" and kind != "custom_tool_call":  # whose text is still in JSON
            logprobs = {"logprobs": describe_logprobs(event.logprobs)} if kind == "message" else {}
            yield _event(f"{name}.delta", **place, delta=event.text, **logprobs)
        elif event.kind == "ended":
            item = self._describe(part)
            holder = item["content"][0] if has_content else item
            if kind == "custom_tool_call":
                yield _event(f"{name}.delta", **place, delta=holder[key])
            whole = {one: holder[one] for one in (key, "name", "logprobs") if one in holder}
            yield _event(f"{name}.done", **place, **whole)
            if has_content:
                yield _event("content_part.done", **place, part=holder)
            yield _event("output_item.done", output_index=part.index, item=item)

    def finish(self, choice: Choice) -> Iterable[Json]:
        response = self.whole([choice])
        return [_event(response["status"], response=response)]

    def fail(self, failure: Failure) -> Iterable[Json]:
        """Agents act on the first event. OpenAI's SDK raises only on one with an `error`."""
        error = failure.for_openai()["error"]
        facts = {"code": error["code"] or "server_error", "message": error["message"]}
        yield _event("failed", response=self._head | {"status": "failed", "error": facts})
        yield {"type": "error", **facts, "param": error["param"], "error": error}

    def heartbeat(self) -> bytes:
        """Codex waits for an event, and takes no comment for one."""
        return self.frame(_event("in_progress", response=self._head))

    def frame(self, data: Json) -> bytes:
        return named_frame(data | {"sequence_number": next(self._numbers)})

    def _type_of(self, part: Part) -> str:
        if part.kind != "call":
            return "message" if part.kind == "text" else "reasoning"
        is_custom = self._functions.origin_of(part.name).is_custom
        return "custom_tool_call" if is_custom else "function_call"

    def _describe(self, part: Part) -> Json:
        kind = self._type_of(part)
        item = {
            "type": kind,
            "id": item_id_of(self._id, _ITEMS[kind][0], part.index),
            "status": "incomplete" if part.is_cut else "completed",
        }
        if kind == "reasoning":
            return item | {
                "summary": [],
                "content": [{"type": "reasoning_text", "text": part.text}],
            }
        if kind == "message":
            text = {"type": "output_text", "text": part.text, "annotations": []}
            content = [text | {"logprobs": describe_logprobs(part.logprobs)}]
            return item | {"role": "assistant", "content": content}
        name, namespace, is_custom = self._functions.origin_of(part.name)
        call = item | {"call_id": part.call_id, "name": name}
        call |= {"namespace": namespace} if namespace else {}
        if is_custom:
            return call | {"input": (part.arguments or {}).get(CUSTOM_KEY, "")}
        return call | {"arguments": part.text}


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.reply,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.reply,
    }
