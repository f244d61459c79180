"""Switching a model's thinking on and off, and sizing it, by whatever its template reads."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from edgespec_engines.dialect.jinja import Jinja
from edgespec_protocols.errors import RequestError

# Each is a variable, and its values for on and off.
_SWITCHES: tuple[tuple[str, object, object], ...] = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
    ("reasoning_effort", "medium", "none"),
)
_EFFORTS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_LEVELS = ("low", "medium", "high")
# Judged: room for a plan, and for a derivation of some pages.
_LEVEL_TOKENS = {"low": 1024, "medium": 4096}


class ThinkingControls:
    """Finds out which of the usual variables change a template's prompt."""

    def __init__(self, jinja: Jinja) -> None:
        self._jinja = jinja
        on, off = dict[str, object](), dict[str, object]()
        for name, on_value, off_value in _SWITCHES:
            # Some templates would pass any word on to the model.
            quoted = (f"'{off_value}'", f'"{off_value}"')
            is_known = not isinstance(off_value, str) or any(one in jinja.source for one in quoted)
            if is_known and self._differ({name: on_value}, {name: off_value}):
                on[name], off[name] = on_value, off_value
        efforts = [one for one in _EFFORTS if self._differ(on | {one: "low"}, on | {one: "high"})]
        self.has_switch, self._has_efforts = bool(off), bool(efforts)
        self._variables = {"on": on}
        for level in _LEVELS:
            sized = on | dict.fromkeys(efforts, level)
            self._variables[level] = on if self._prompt(sized) is None else sized
        self._variables["off"] = off or self._variables["low"]

    def variables(self, think: str | None) -> Mapping[str, Any]:
        return self._variables[think] if think else {}

    def max_tokens(self, think: str | None) -> int | None:
        """A model that was taught no levels gets a cap in their place."""
        return None if self._has_efforts else _LEVEL_TOKENS.get(think or "")

    def _differ(self, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        first, second = self._prompt(one), self._prompt(other)
        return first != second and None not in (first, second)

    def _prompt(self, variables: Mapping[str, Any]) -> str | None:
        with suppress(RequestError):
            return self._jinja.render([{"role": "user", "content": "Go."}], (), variables)
        return None
