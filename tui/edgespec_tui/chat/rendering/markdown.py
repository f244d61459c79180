"""Markdown to lines for the screen, a block at a time, so that a growing reply costs little."""

import io
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax
from rich.theme import Theme

from edgespec_tui.output.terminal import printable

# Tags and `[x]: y` would vanish from the screen, and the latter would tie blocks together.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable("reference")

Line = list[Segment]
"""Not Textual's `Strip`, whose caches would give the garbage collector far more to go through."""


@dataclass(frozen=True, slots=True)
class Look:
    """All that lines depend on besides their text."""

    width: int
    is_dark: bool
    accent: Style
    muted: Style
    code: Style
    drafted: Style
    shows_origins: bool


class Blocks:
    """Splits a text that only grows into its top-level blocks."""

    def __init__(self) -> None:
        self._settled: list[str] = []

    def split(self, text: str) -> list[str]:
        tail = text[sum(map(len, self._settled)) :]
        offsets = [0, *accumulate(len(line) + 1 for line in tail.split("\n"))]
        tokens = _PARSER.parse(tail)
        starts = [offsets[token.map[0]] for token in tokens if token.map and token.level == 0]
        blocks = [tail[a:b] for a, b in pairwise([0, *starts[1:], len(tail)])]
        # The last block may yet turn out to belong to the one before it, as "2" does once "2."
        self._settled += blocks[:-2]
        return [*self._settled, *blocks[-2:]]

    def render(self, text: str, look: Look) -> list[Line]:
        rendered = filter(None, (_render_block(block, look) for block in self.split(text)))
        return [line for lines in rendered for line in ([], *lines)][1:]


def code_blocks(text: str) -> list[tuple[str, str]]:
    """Return the language and the code of each."""
    tokens = _PARSER.parse(text)
    return [(one.info, one.content) for one in tokens if one.type in ("fence", "code_block")]


def to_lines(renderable: RenderableType, look: Look) -> list[Line]:
    return _console(look).render_lines(renderable, pad=False)


def text_of(line: Line) -> str:
    return "".join(segment.text for segment in line)


@lru_cache(maxsize=256)
def _render_block(source: str, look: Look) -> list[Line]:
    lines = to_lines(_Markdown(source, look), look)
    filled = [index for index, line in enumerate(lines) if text_of(line).strip()]
    return lines[filled[0] : filled[-1] + 1] if filled else []


@lru_cache(maxsize=4)
def _console(look: Look) -> Console:
    bold = Style(bold=True)
    styles = {
        **{f"h{level}": look.accent + bold for level in range(1, 7)},
        **dict.fromkeys(["item.bullet", "item.number", "link"], look.accent),
        **dict.fromkeys(["block_quote", "hr", "link_url", "table.border"], look.muted),
        "table.header": bold,
        "code": look.code,
        "code_block": Style(bgcolor=look.code.bgcolor),
    }
    theme = Theme({f"markdown.{name}": style for name, style in styles.items()})
    return Console(file=io.StringIO(), width=look.width, theme=theme, legacy_windows=False)


class _Heading(markdown.Heading):
    """A heading on the left, where Rich would centre it."""

    LEVEL_ALIGN: ClassVar = {}


class _CodeBlock(markdown.CodeBlock):
    """Code that wraps, on the theme's background."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        background = console.get_style("markdown.code_block").bgcolor
        yield Syntax(
            str(self.text).rstrip(),
            self.lexer_name,
            theme=self.theme,
            word_wrap=True,
            padding=(0, 1),
            background_color=background.name if background else "default",
        )


class _Markdown(markdown.Markdown):
    """Rich's Markdown, with our headings and code blocks."""

    elements: ClassVar = markdown.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _CodeBlock,
        "code_block": _CodeBlock,
    }

    def __init__(self, source: str, look: Look) -> None:
        # Links show their address, since a model's text must not hide where one leads.
        super().__init__("", "github-dark" if look.is_dark else "friendly", hyperlinks=False)
        self.parsed = _PARSER.parse(source)
        for token in self.parsed:
            for child in token.children or ():
                child.content = printable(child.content)  # a link's %1B has been decoded
                if child.type == "softbreak":  # models end lines of verse with a bare newline
                    child.type = "hardbreak"
