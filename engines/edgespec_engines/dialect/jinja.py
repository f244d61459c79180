"""A chat template's Jinja, run as transformers runs it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgespec_protocols.errors import ModelError, RequestError

Json = dict[str, Any]


class Jinja:
    """One template, with the spellings of its model's first and last token."""

    def __init__(self, source: str, bos_token: str = "", eos_token: str = "") -> None:
        """Raises `ModelError`."""
        self.source = source
        # A template is code that came with a download, so it runs in a sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        # transformers lacks it, but DeepSeek's and others' templates name it.
        environment.filters["from_json"] = json.loads
        names = {
            "bos_token": bos_token,
            "eos_token": eos_token,
            "documents": None,
            "add_generation_prompt": True,
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        try:
            self._template = environment.from_string(source, globals=names)
        except jinja2.TemplateError as error:
            raise ModelError(f"The chat template is not valid Jinja: {error}") from None

    def render(
        self, turns: Sequence[Json], tools: Sequence[Json], variables: Mapping[str, Any]
    ) -> str:
        """`tools` are functions, without OpenAI's wrapping. Raises `RequestError`."""
        listed = [{"type": "function", "function": one} for one in tools]
        try:
            return self._template.render({**variables, "messages": turns, "tools": listed or None})
        except Exception as error:  # a template can raise anything
            raise RequestError(f"The model's chat template refuses this chat: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape HTML characters."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
