"""The ways in which clients of other servers switch thinking on and off, and size it."""

from typing import Any, Literal

from msgspec import Struct

from edgespec_protocols.thinking import ThinkLevel

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_LEVELS = {"none": "off", "minimal": "low", "xhigh": "high", "max": "high"}


class _Reasoning(Struct):
    """The Responses API's and OpenRouter's `reasoning`."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class _Thinking(Struct):
    """Anthropic's and DeepSeek's `thinking`."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "enabled"
    budget_tokens: int | None = None


class ThinkingFields(Struct, kw_only=True):
    """Under all their usual names. A raw completion has no thinking, and ignores them."""

    reasoning_effort: Effort | None = None
    reasoning: _Reasoning | None = None
    thinking: _Thinking | None = None
    think: bool | ThinkLevel | Effort | None = None
    enable_thinking: bool | None = None
    max_thinking_tokens: int | None = None
    thinking_budget: int | None = None
    thinking_budget_tokens: int | None = None
    thinking_token_budget: int | None = None
    reasoning_budget: int | None = None

    def thinking_options(self) -> dict[str, Any]:
        reasoning, thinking = self.reasoning or _Reasoning(), self.thinking
        think = _LEVELS.get(self.think, self.think) if isinstance(self.think, str) else self.think
        switches = think, self.enable_thinking, reasoning.enabled
        switch = _first(*switches, thinking and thinking.type != "disabled")
        effort = _first(self.reasoning_effort, reasoning.effort)
        cap = _first(
            *(self.max_thinking_tokens, self.thinking_budget, self.thinking_budget_tokens),
            *(self.thinking_token_budget, self.reasoning_budget, reasoning.max_tokens),
            thinking and thinking.budget_tokens,
        )
        return {
            "think": switch if effort is None or switch is False else _LEVELS.get(effort, effort),
            "max_thinking_tokens": None if cap == -1 else cap,
        }


def _first(*values: Any) -> Any:
    return next((one for one in values if one is not None), None)
