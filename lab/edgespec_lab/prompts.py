"""The benchmark's prompts: read from JSON lines, and drawn by a rule that looks at no result."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import msgspec

from edgespec_engines.interface import Tokenizer
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import ChatMessage

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
MAX_PROMPT_TOKENS = 500

# Spec-Bench counts the eight labels of MT-Bench as one group.
_MT_BENCH = {
    "writing",
    "roleplay",
    "reasoning",
    "math",
    "coding",
    "extraction",
    "stem",
    "humanities",
}


@dataclass(frozen=True, slots=True)
class Prompt:
    """One prompt, with the group under which it is reported."""

    group: str
    text: str
    json_schema: str | None = None


def read_prompts(path: Path) -> list[Prompt]:
    """Read lines with a `prompt` (or `turns`), and perhaps a `category` and a `json_schema`."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise RequestError(f"Cannot read the prompts in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise RequestError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    prompts = [_parse(line, f"{path}:{n}") for n, line in enumerate(lines, 1) if line.strip()]
    if not prompts:
        raise RequestError(f"{path} holds no prompts.")
    return prompts


def counter(tokenizer: Tokenizer) -> Callable[[str], int]:
    """Return what counts the tokens of a prompt."""

    def count(text: str) -> int:
        try:
            return len(tokenizer.encode_chat([ChatMessage("user", text)]))
        except RequestError:  # a draft model needs no chat template
            return len(tokenizer.encode(text))

    return count


def draw(prompts: list[Prompt], count: int, num_tokens: Callable[[str], int]) -> list[Prompt]:
    """Take from each group in turn: short prompts in the file's order, then the least long."""
    groups = defaultdict(list)
    for prompt in prompts:
        groups[prompt.group].append(prompt)
    for group in groups.values():
        group.sort(key=lambda prompt: max(num_tokens(prompt.text), MAX_PROMPT_TOKENS - 1))
    return [prompt for turn in zip_longest(*groups.values()) for prompt in turn if prompt][:count]


def _parse(line: str, place: str) -> Prompt:
    try:
        record = msgspec.json.decode(line)
    except ValueError:
        record = None
    match record:
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            group = str(record.get("category", "prompts"))
            group = "mt_bench" if "turns" in record and group in _MT_BENCH else group
            schema = record.get("json_schema")
            return Prompt(
                group, text, None if schema is None else msgspec.json.encode(schema).decode()
            )
    raise RequestError(f'{place} is not a prompt. Write one {{"prompt": "..."}} on each line.')
