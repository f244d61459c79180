"""OpenAI's Completions API: raw text or token ids, and fill-in-the-middle."""

import codecs
from collections.abc import Iterable, Sequence

from starlette.requests import Request
from starlette.routing import Route

from edgespec._gateway.answer import Answer
from edgespec._gateway.apis.openai_shared import CompletionBody, CompletionWriter
from edgespec._gateway.backend import Backend
from edgespec._gateway.events import Choice, Event
from edgespec._gateway.parameters import read_json
from edgespec._gateway.request import GatewayRequest, Json, RawPrompts, to_raw_prompts
from edgespec._gateway.writer import spell
from edgespec_protocols.wire.messages import Infill, Logprobs

_DEFAULT_TOKENS = 16  # OpenAI's; raw text seldom comes to an end by itself


def make_routes(backend: Backend) -> list[Route]:
    async def create(request: Request) -> Answer:
        body = _TextBody.parse(await read_json(request))
        infill = Infill(body.suffix) if body.suffix else None
        asked = GatewayRequest(
            prompts=to_raw_prompts(body.prompt, infill, adds_start=body.add_special_tokens),
            options={"max_tokens": _DEFAULT_TOKENS, **backend.defaults, **body.options()},
            num_replies=body.n,
            is_streamed=body.stream,
        )
        has_logprobs = "logprobs" in asked.options
        writer = _TextWriter(await backend.connect(), body, has_logprobs=has_logprobs)
        return Answer(backend, asked, writer)

    return [Route("/completions", create, methods=["POST"])]


class _TextBody(CompletionBody, kw_only=True):
    """The body of a request to /v1/completions."""

    prompt: RawPrompts
    suffix: str = ""
    logprobs: int | bool = False
    add_special_tokens: bool = True

    def _translated(self) -> Json:
        num_rivals = None if self.logprobs is False else int(self.logprobs)
        return super()._translated() | {"logprobs": num_rivals}


class _TextWriter(CompletionWriter):
    """Writes the response of /v1/completions."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def describe(self, choice: Choice) -> Json:
        return self._content(choice.text_of("text"), choice.logprobs, offset=0)

    def write(self, choice: Choice, event: Event) -> Iterable[Json]:
        offset = len(event.part.text) - len(event.text)
        content = self._content(event.text, event.logprobs, offset)
        return self.chunk(choice, content) if event.text else ()

    def finish(self, choice: Choice) -> Iterable[Json]:
        return self.chunk(choice, {"text": ""}, is_last=True)

    def _content(self, text: str, logprobs: Sequence[Logprobs], offset: int) -> Json:
        """Tokens that share a character have the same offset."""
        decode, offsets = codecs.getincrementaldecoder("utf-8")(errors="replace").decode, []
        for one in logprobs:
            offsets.append(offset)
            offset += len(decode(one.piece))
        described = {
            "tokens": [*map(spell, logprobs)],
            "token_logprobs": [one.logprob for one in logprobs],
            "top_logprobs": [{spell(top): top.logprob for top in one.top} for one in logprobs],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": described if self._has_logprobs else None}
