"""Small chats whose words stand out, and the markup that a template writes around them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from edgespec_engines.dialect.control_tokens import AddedTokens
from edgespec_engines.dialect.jinja import Jinja, Json
from edgespec_engines.dialect.thinking_controls import ThinkingControls
from edgespec_engines.dialect.turns import Shape, to_turns
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import ChatMessage, ToolCall

QUESTION, THOUGHT, TEXT, RESULT = "Qzquestion", "Qzthought", "Qztext", "Qzresult"
NAMES, KEYS = ("qzfirst", "qzsecond"), ("qzka", "qzkb")
IDS = ("qzidaaaaa", "qzidbbbbb")  # of the length that Mistral's templates insist on

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A word."} for key in KEYS},
    "required": [],
}
TOOLS = [{"name": name, "description": "A tool.", "parameters": _PARAMETERS} for name in NAMES]


def to_calls(*arguments: Mapping[str, Any]) -> tuple[ToolCall, ...]:
    return tuple(ToolCall(IDS[i], NAMES[i], json.dumps(one)) for i, one in enumerate(arguments))


@dataclass(frozen=True)
class Prober:
    """Renders probes, and compares what comes out by whole tags, words and runs of whitespace."""

    jinja: Jinja
    tokens: AddedTokens
    controls: ThinkingControls
    shape: Shape = Shape()  # noqa: RUF009 (immutable)

    @cached_property
    def takes_tools(self) -> bool:
        return bool(self._render((), "on", TOOLS))

    @property
    def shows_every_system(self) -> bool:
        words = [f"{TEXT}{number}" for number in range(3)]
        *before, after = (ChatMessage("system", word) for word in words)
        prompt = self._render([after], "on", (), before)
        return all(word in prompt for word in words)

    def render(self, after: Sequence[ChatMessage] = (), think: str = "on") -> str:
        """Return the whole prompt for a question and some more turns. It is empty if refused."""
        return self._render(after, think, TOOLS if self.takes_tools else ())

    def tail(self, turn: ChatMessage | None = None, think: str = "on") -> str:
        """Return what follows the question: an assistant's turn, or the cue for one."""
        return self.render([turn] if turn else (), think).rpartition(QUESTION)[2]

    def until_end(self, text: str) -> str:
        """Cut a turn where the model would stop."""
        ends = (text.find(end) for end in self.tokens.ends if end and end in text)
        return text[: min(ends, default=None)]

    def split(self, text: str) -> list[str]:
        return self._unit.findall(text)

    def common_start(self, *texts: str) -> str:
        columns = zip(*map(self.split, texts), strict=False)
        return "".join(one[0] for one in takewhile(lambda one: len(set(one)) == 1, columns))

    def common_end(self, *texts: str) -> str:
        columns = zip(*(reversed(self.split(text)) for text in texts), strict=False)
        same = takewhile(lambda one: len(set(one)) == 1, columns)
        return "".join(reversed([one[0] for one in same]))

    def _render(
        self,
        after: Sequence[ChatMessage],
        think: str,
        tools: Sequence[Json],
        before: Sequence[ChatMessage] = (),
    ) -> str:
        turns = to_turns([*before, ChatMessage("user", QUESTION), *after], self.shape)
        is_open = not after or after[-1].role != "assistant"
        variables = {**self.controls.variables(think), "add_generation_prompt": is_open}
        with suppress(RequestError):
            return self.jinja.render(turns, tools, variables)
        return ""

    @cached_property
    def _unit(self) -> re.Pattern[str]:
        tags = rf"{self.tokens.special_pattern}|<[^<>\n]+>|\[/?[A-Z_ ]+\]"
        return re.compile(rf"{tags}|\$\w+|\w+|\s+|.")
