"""Replies in OpenAI's shapes, whole and as a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from edgespec._api.reply import Chunk, Reply, to_openai
from edgespec_protocols.wire.messages import Candidate, Logprobs, ToolCall

Json = dict[str, Any]


class Writer(ABC):
    """Writes one response."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, reply: Reply) -> Json:
        logprobs, calls = tuple(reply.logprobs), tuple(reply.tool_calls)
        everything = Chunk(reply.text, reply.reasoning, logprobs=logprobs, tool_calls=calls)
        choice = self._choice(everything, reply.finish_reason, is_whole=True)
        return self._head | {"object": self.whole_object, "choices": [choice], **_usage(reply)}

    def delta(self, chunk: Chunk, finish_reason: str | None = None) -> Json:
        choice = self._choice(chunk, finish_reason, is_whole=False)
        return self._head | {"object": self.chunk_object, "choices": [choice]}

    def usage(self, reply: Reply) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], **_usage(reply)}

    def _choice(self, chunk: Chunk, finish_reason: str | None, *, is_whole: bool) -> Json:
        return {
            "index": 0,
            **self._content(chunk, is_whole=is_whole),
            "logprobs": self._logprobs(chunk.logprobs) if chunk.logprobs else None,
            "finish_reason": finish_reason,
        }

    @abstractmethod
    def _content(self, chunk: Chunk, *, is_whole: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: Sequence[Logprobs]) -> Json: ...


class ChatWriter(Writer):
    """Writes the response of /v1/chat/completions."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _has_begun = False
    _index, _call_id = -1, ""

    def _content(self, chunk: Chunk, *, is_whole: bool) -> Json:
        # Clients concatenate whatever a stream repeats, so the role goes once.
        message: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        if chunk.text:
            message["content"] = chunk.text
        if chunk.reasoning:  # tools disagree on its name
            message |= {"reasoning": chunk.reasoning, "reasoning_content": chunk.reasoning}
        if chunk.tool_calls and is_whole:
            calls = [*map(to_openai, chunk.tool_calls)]
            message |= {"content": chunk.text or None, "tool_calls": calls}
        elif chunk.tool_calls:
            message["tool_calls"] = [*map(self._call_delta, chunk.tool_calls)]
        return {"message" if is_whole else "delta": message}

    def _call_delta(self, part: ToolCall) -> Json:
        if part.id == self._call_id:
            return {"index": self._index, "function": {"arguments": part.arguments}}
        self._index, self._call_id = self._index + 1, part.id
        return {"index": self._index, **to_openai(part)}

    def _logprobs(self, logprobs: Sequence[Logprobs]) -> Json:
        def entry(one: Candidate) -> Json:
            return {"token": _spell(one), "logprob": one.logprob, "bytes": list(one.piece)}

        return {
            "content": [entry(one) | {"top_logprobs": [*map(entry, one.top)]} for one in logprobs]
        }


class TextWriter(Writer):
    """Writes the response of /v1/completions."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def _content(self, chunk: Chunk, *, is_whole: bool) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, logprobs: Sequence[Logprobs]) -> Json:
        offsets = []
        for one in logprobs:
            offsets.append(self._offset)
            self._offset += len(_spell(one))
        return {
            "tokens": [*map(_spell, logprobs)],
            "token_logprobs": [one.logprob for one in logprobs],
            "top_logprobs": [{_spell(top): top.logprob for top in one.top} for one in logprobs],
            "text_offset": offsets,
        }


def _usage(reply: Reply) -> Json:
    details = {"prompt_tokens_details": {"cached_tokens": reply.stats.cached_tokens}}
    return {"usage": asdict(reply.usage) | details}


def _spell(candidate: Candidate) -> str:
    return candidate.piece.decode(errors="replace")
