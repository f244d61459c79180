"""Reading a request's body. A parameter is honoured, ignored as harmless, or refused by name."""

import difflib
import logging
import re
from functools import lru_cache
from typing import ClassVar, Literal, Self

import msgspec
from msgspec import Struct

from edgespec._gateway.errors import CodedError
from edgespec._gateway.parameters.decoding import convert
from edgespec._gateway.parameters.names import ALIASES, IGNORED, NESTING, OFF
from edgespec._gateway.parameters.thinking_fields import ThinkingFields
from edgespec._gateway.request import Json
from edgespec_protocols.errors import RequestError
from edgespec_protocols.reply.schemas import close_objects
from edgespec_protocols.sampling.options import MAX_BIAS

logger = logging.getLogger("edgespec")

_SAME_NAME = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "ignore_eos"
_SAMPLERS_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}
_MAX_PARAMETERS = 256
_SPECIAL = re.compile(r"[\\.+*?()|\[\]{}^$]")  # `re.escape` writes more than llguidance reads


class _Schema(Struct):
    """The `json_schema` of a `response_format`."""

    schema: Json | None = None


class _ResponseFormat(Struct):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None
    schema: Json | None = None
    """Where llama.cpp takes it, which allows no keys but those that it names."""

    def to_schema(self) -> Json | None:
        if self.schema is not None and self.type != "text" and self.json_schema is None:
            return close_objects(self.schema)
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.schema is None:
            raise RequestError("response_format needs json_schema.schema. Add the schema there.")
        return self.json_schema.schema


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's `structured_outputs`."""

    json: Json | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class _Prediction(Struct):
    """OpenAI's `prediction`."""

    content: str | list[Json] = ""


class Body(ThinkingFields, kw_only=True):
    """The fields that every API takes, and their translation into our options."""

    ignores_unknown: ClassVar[bool] = False
    """For an API whose clients gain fields with each release, which must not shut them out."""

    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_last_n: int = -1
    samplers: list[str] | None = None
    """llama.cpp's. Those that it leaves out are off, and their order is ours."""
    logit_bias: dict[int, float | bool] | list[tuple[int, float | bool]] = []
    ignore_eos: bool | None = None
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    response_format: _ResponseFormat = msgspec.field(default_factory=_ResponseFormat)
    json_schema: Json | str | None = None
    regex: str | None = None
    grammar: str | None = None
    guided_choice: list[str] | None = None
    structured_outputs: _StructuredOutputs = msgspec.field(default_factory=_StructuredOutputs)
    chat_template_kwargs: Json | None = None
    prediction: _Prediction | str = ""

    @classmethod
    def parse(cls, fields: Json) -> Self:
        """Raises `RequestError`."""
        nested = (convert(fields.get(name) or {}, Json) for name in NESTING)
        given = {
            name: value
            for layer in (fields, *nested)
            for name, value in layer.items()
            if value is not None and name not in NESTING
        }
        if len(given) > _MAX_PARAMETERS:
            raise RequestError(f"The request has over {_MAX_PARAMETERS} parameters. Send fewer.")
        given |= {ours: given.pop(name) for name, ours in ALIASES.items() if name in given}
        for name in sorted(given.keys() - IGNORED - set(cls.__struct_fields__)):
            cls._check_unread(name, given[name])
        return convert(given, cls)

    def options(self) -> Json:
        """Return those that the request sets. None sets one back to having no default."""
        values = {name: getattr(self, name) for name in _SAME_NAME}
        values |= self.thinking_options() | self._constraints() | self._translated()
        options = {name: value for name, value in values.items() if value is not None}
        if self.max_tokens is not None:
            options["max_tokens"] = self.max_tokens if self.max_tokens >= 0 else None
        if self.seed is not None:  # OpenAI's is signed
            options["seed"] = None if self.seed == -1 else self.seed % 2**64
        if self.samplers is not None:
            options |= {k: off for k, off in _SAMPLERS_OFF.items() if k not in self.samplers}
        return options

    def _translated(self) -> Json:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        biases = dict(self.logit_bias).items()  # llama.cpp takes any number, and false for a ban
        prediction = (
            self.prediction if isinstance(self.prediction, str) else self.prediction.content
        )
        return {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "repetition_penalty": 1 if self.repetition_penalty == 0 else self.repetition_penalty,
            "repeat_last_n": self.repeat_last_n if self.repeat_last_n >= 0 else None,
            "stop": [stop for stop in stops if stop] or None,
            "logit_bias": {
                token: -MAX_BIAS if bias is False else max(-MAX_BIAS, min(float(bias), MAX_BIAS))
                for token, bias in biases
            },
            "chat_template_kwargs": self.chat_template_kwargs or None,
            "prediction": prediction,
        }

    def _constraints(self) -> Json:
        outputs = self.structured_outputs
        any_object = {"type": "object"} if outputs.json_object else None
        schemas = self.response_format.to_schema(), self.json_schema, outputs.json, any_object
        words = [
            _SPECIAL.sub(r"\\\g<0>", one) for one in self.guided_choice or outputs.choice or ()
        ]
        return {
            "json_schema": next((schema for schema in schemas if schema is not None), None),
            "regex": self.regex or outputs.regex or (f"({'|'.join(words)})" if words else None),
            "grammar": self.grammar or outputs.grammar or None,
        }

    @classmethod
    def _check_unread(cls, name: str, value: object) -> None:
        if value in OFF.get(name, ([], {})):
            return
        if name in OFF:
            raise _unsupported(name, "Leave it out.")
        if close := difflib.get_close_matches(name[:64], cls.__struct_fields__, 1, cutoff=0.85):
            raise _unsupported(name, f"Did you mean {close[0]}?")
        if not cls.ignores_unknown:
            raise _unsupported(name, "Leave it out.")
        warn_once(f"The parameter {name[:64]!r} is unknown, and is ignored.")


@lru_cache(256)
def warn_once(message: str) -> None:
    logger.warning("%s", message)


def _unsupported(name: str, remedy: str) -> RequestError:
    message = f"The parameter {name[:64]!r} is not supported. {remedy}"
    return CodedError(message, "unsupported_parameter", name[:64])
