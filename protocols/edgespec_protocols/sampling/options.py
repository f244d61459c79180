"""The settings of one reply, checked in the same way on the device and on the verifier."""

import difflib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

import msgspec

from edgespec_protocols.errors import RequestError
from edgespec_protocols.thinking import THINK_LEVELS
from edgespec_protocols.tools import TOOL_CHOICES, ToolSpec, parse_tools

MAX_CONSTRAINT_CHARS = 2**17
MAX_TOOLS = 1024
MAX_TOOL_CHARS = 2**20
MAX_BIASES = 1024
MAX_BIAS = 100
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 256
MAX_STOP_CHARS = 256
MAX_VARIABLES_CHARS = 2**17


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """How a reply is sampled and when it ends. docs/sampling.md describes each field."""

    seed: int
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    json_schema: str | None = None
    regex: str | None = None
    grammar: str | None = None
    tools: tuple[str, ...] = ()
    """Each is a `ToolSpec` in JSON."""
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    think: str | None = None
    max_thinking_tokens: int | None = None
    chat_template_kwargs: str | None = None
    """A JSON object."""
    continue_final_message: bool = False
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool = False
    repeat_last_n: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:  # NaN fails too
                raise RequestError(f"{name} is {value}, but must be between {low} and {high}.")
        if len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError(
                f"stop has {len(self.stop)} strings; use at most {MAX_STOP_STRINGS}."
            )
        if not all(1 <= len(text) <= MAX_STOP_CHARS for text in self.stop):
            raise RequestError(f"Each stop string must have 1 to {MAX_STOP_CHARS} characters.")
        self._check_bias()
        self._check_constraints()
        self._check_template_options()

    @property
    def template_variables(self) -> dict[str, Any]:
        return msgspec.json.decode(self.chat_template_kwargs or "{}", type=dict[str, Any])

    @property
    def offered_tools(self) -> list[ToolSpec]:
        return [] if self.tool_choice == "none" else parse_tools(self.tools)

    @property
    def is_constrained(self) -> bool:
        return bool(self.constraints or self.tools)

    @property
    def constraints(self) -> list[str]:
        return [one for one in (self.json_schema, self.regex, self.grammar) if one is not None]

    def just_constraints(self) -> Self:
        """Return options that are equal for all replies with the same grammar."""
        return type(self)(seed=0, **{name: getattr(self, name) for name in _CONSTRAINT_FIELDS})

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Build options from untrusted values, or raise a `RequestError` that names the bad one."""
        names = cls.__struct_fields__
        for name in values:
            if name not in names:
                close = difflib.get_close_matches(name[:64], names, n=1, cutoff=0.75)
                hint = f"Did you mean {close[0]}?" if close else f"Use {', '.join(names)}."
                raise RequestError(f"The option {name[:64]!r} is not supported. {hint}")
        try:
            return msgspec.convert(values, cls)
        except msgspec.ValidationError as error:
            raise RequestError(f"Bad option: {str(error).replace('$.', '')}.") from None

    def _check_bias(self) -> None:
        biases = self.logit_bias or {}
        if len(biases) > MAX_BIASES:
            raise RequestError(f"logit_bias has {len(biases)} tokens; use at most {MAX_BIASES}.")
        for token, bias in biases.items():
            if not (0 <= token < 2**32 and -MAX_BIAS <= bias <= MAX_BIAS):
                raise RequestError(
                    f"logit_bias has {bias} for {token}. Give it token ids, each with a number "
                    f"between -{MAX_BIAS} and {MAX_BIAS}."
                )

    def _check_template_options(self) -> None:
        if self.think not in (None, *THINK_LEVELS):
            raise RequestError(
                f"think is {self.think!r:.64}, but must be one of {', '.join(THINK_LEVELS)}."
            )
        if (size := len(self.chat_template_kwargs or "")) > MAX_VARIABLES_CHARS:
            raise RequestError(
                f"chat_template_kwargs has {size} characters. Cut it to {MAX_VARIABLES_CHARS}."
            )
        try:
            variables = self.template_variables
        except (ValueError, RecursionError) as error:
            raise RequestError(f"chat_template_kwargs must be a JSON object: {error}.") from None
        if taken := sorted(variables.keys() & {"messages", "tools"}):
            raise RequestError(f"chat_template_kwargs cannot set {taken[0]}. Send that by itself.")

    def _check_constraints(self) -> None:
        if len(self.constraints) > 1:
            raise RequestError("Give only one of json_schema, regex and grammar.")
        if self.ignore_eos and self.is_constrained:
            raise RequestError(
                "ignore_eos cannot go with a schema, pattern, grammar or tools, since those allow "
                "nothing after the end token. Leave one of the two out."
            )
        for what, texts, limit in (
            ("The schema, pattern or grammar has", self.constraints, MAX_CONSTRAINT_CHARS),
            ("The tools have", self.tools, MAX_TOOL_CHARS),
        ):
            if (size := sum(map(len, texts))) > limit:
                raise RequestError(f"{what} {size} characters. Cut that to {limit}.")
        if len(self.tools) > MAX_TOOLS:
            raise RequestError(f"tools has {len(self.tools)} entries; use at most {MAX_TOOLS}.")
        names = [tool.name for tool in parse_tools(self.tools)]
        if self.tool_choice not in ((*TOOL_CHOICES, *names) if names else ("auto", "none")):
            raise RequestError(
                f"tool_choice is {self.tool_choice[:200]!r}, but there is no such tool. "
                "Add it to tools, or use auto."
            )


def usable_defaults(values: Mapping[str, Any]) -> dict[str, float]:
    """Return those of a model's recommended settings that are sampling options, and in range."""
    usable = {}
    for name in (name for name in _DEFAULTABLE if name in values):
        with suppress(RequestError):  # such as a top_k of -1 or null, for none
            usable[name] = getattr(Options.parse({"seed": 0, name: values[name]}), name)
    return usable


_DEFAULTABLE = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_CONSTRAINT_FIELDS = (
    "json_schema",
    "regex",
    "grammar",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
)
_RANGES = {
    "seed": (0, 2**64 - 1),
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repeat_last_n": (0, 2**31 - 1),
    "max_tokens": (1, 2**31 - 1),
    "max_thinking_tokens": (0, 2**31 - 1),
    "logprobs": (0, MAX_LOGPROBS),
}
