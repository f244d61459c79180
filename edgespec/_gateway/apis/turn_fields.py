"""The pieces of a chat's turn that OpenAI has shaped, and that several APIs share."""

from collections.abc import Collection

from msgspec import Struct

from edgespec._gateway.request import Json


class Function(Struct):
    """A function's name, and in an earlier call its arguments."""

    name: str
    arguments: str | Json = "{}"


class Call(Struct):
    """An earlier call, or a tool that `tool_choice` names. Not every client keeps its id."""

    function: Function
    id: str = ""


class ContentPart(Struct):
    """One part of a turn's content."""

    type: str
    text: str = ""
    refusal: str = ""

    def to_part(self, text_types: Collection[str]) -> Json:
        """Any other type is refused, by its name, when the chat is checked."""
        kind = "text" if self.type in text_types else self.type
        return {"type": kind, "text": self.text or self.refusal}
