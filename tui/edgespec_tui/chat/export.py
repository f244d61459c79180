"""A chat as a file of its own."""

import re
import textwrap
from pathlib import Path

import msgspec

from edgespec_tui.chat.history import Chat
from edgespec_tui.chat.store import StoreError

FORMAT_VERSION = 1


def suggest_name(title: str) -> str:
    return ("-".join(re.findall(r"\w+", title.lower())[:6]) or "chat") + ".md"


def export(chat: Chat, name: str) -> Path:
    """Write all branches as JSON, or the newest as Markdown. Raises `StoreError`."""
    try:
        path = Path(name).expanduser()
        data = _to_json(chat) if path.suffix.lower() == ".json" else _to_markdown(chat).encode()
        with path.open("xb") as file:
            file.write(data)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise StoreError(f"Cannot write {name}: {cause}. Choose another name.") from None
    return path.resolve()


def _to_json(chat: Chat) -> bytes:
    document = {"format_version": FORMAT_VERSION} | msgspec.to_builtins(chat)
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _to_markdown(chat: Chat) -> str:
    parts = [f"# {chat.title}", *(["## System", chat.system] if chat.system else [])]
    for message in chat.branch():
        parts.append(f"## {message.role.title()}")
        if message.reasoning:
            parts += ["<details><summary>Thinking</summary>", message.reasoning, "</details>"]
        for use in message.details.tool_uses:
            lines = f"{use.call.name} {use.call.arguments}\n{use.to_result().content}"
            parts.append(textwrap.indent(lines, "    "))
        parts.append(message.text)
    return "\n\n".join(parts) + "\n"
