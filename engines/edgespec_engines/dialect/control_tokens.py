"""Keeping a chat's text from spelling control tokens, so that no web page can end its own turn.

Before a chat is rendered, a seam goes into each such spelling in it. The prompt is then cut at the
seams, and its parts are tokenized one by one. So only the template's own markup stays whole.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Self

# Digits survive whatever a template does to text: `tojson`, `string`, `upper` or `trim`.
SEAM = str(10**30 + secrets.randbelow(10**30))

# Templates look these up, so they must stay whole even if `<name>` is a token.
_KEYWORDS = {"name", "description", "parameters", "type", "properties", "required", "items", "enum"}
_DELETION = re.compile(r"""replace\(\s*(['"])([^'"]+)\1\s*,\s*(['"])\3""")
_TAG_FROM_DATA = re.compile(r"""</?(['"]\s*[~+]|{{)""")
_LIKE_MARKUP = re.compile(r"[^\w\s].*[^\w\s]")


@dataclass(frozen=True)
class AddedTokens:
    """The spellings that a tokenizer takes as one token, wherever they stand."""

    special: Mapping[str, int] = field(default_factory=dict)
    """Those that add nothing to a reply's text."""
    ordinary: Collection[str] = ()
    ends: Collection[str] = ()
    """Those that end a reply."""

    @classmethod
    def of(
        cls,
        pieces: Sequence[bytes],
        added: Iterable[int],
        special: Collection[int],
        ends: Collection[int],
    ) -> Self:
        spelled = {
            token: pieces[token].decode(errors="replace")
            for token in (*added, *ends)
            if token < len(pieces)
        }
        return cls(
            special={text: token for token, text in spelled.items() if token in special},
            ordinary=[text for token, text in spelled.items() if token not in special],
            ends=[text for token, text in spelled.items() if token in ends],
        )

    @cached_property
    def special_pattern(self) -> str:
        return any_of(self.special)

    @cached_property
    def shield(self) -> "Shield":
        """For text that goes through no template."""
        return Shield([*self.special, *filter(_LIKE_MARKUP.fullmatch, self.ordinary)], "")

    def markup_in(self, text: str) -> set[str]:
        """Return the ordinary ones that are markup in `text`. DeepSeek's turns begin with such."""
        return {one for one in self.ordinary if _LIKE_MARKUP.fullmatch(one) and one in text}


class Shield:
    """Puts seams into some spellings, with an eye to what a template would make of them."""

    def __init__(self, spellings: Iterable[str], source: str) -> None:
        self._spelling = re.compile(any_of(spellings))
        # A look-ahead also finds one that begins within another, but is many times slower.
        self._first_char = re.compile(f"(?={self._spelling.pattern}).", re.DOTALL)
        self._deleted = [word for _, word, _ in _DELETION.findall(source)]
        self._makes_tags = bool(_TAG_FROM_DATA.search(source))

    def text(self, text: str) -> str:
        if not text:  # as most fields of most messages are
            return text
        whole = left = self._seamed(text)
        for word in self._deleted:  # "<|im_/thinkend|>" would grow together
            left = left.replace(word, "")
        return self._seamed(left) if left != whole and self._spelling.search(left) else whole

    def value(self, value: Any) -> Any:
        """For JSON, whose keys some templates put between angle brackets."""
        if isinstance(value, dict):
            return {self._key(key): self.value(one) for key, one in value.items()}
        if isinstance(value, list):
            return [*map(self.value, value)]
        return self.text(value) if isinstance(value, str) else value

    def _key(self, key: str) -> str:
        is_tag = self._makes_tags and key not in _KEYWORDS
        return self.text(f"<{key}>")[1:-1] if is_tag else self.text(key)

    def _seamed(self, text: str) -> str:
        return self._first_char.sub(rf"\g<0>{SEAM}", text) if self._spelling.search(text) else text


def any_of(spellings: Iterable[str]) -> str:
    """Return a regular expression for the longest that fits. As a trie, it suits thousands."""

    def below(suffixes: list[str]) -> str:
        groups = groupby(filter(None, suffixes), lambda suffix: suffix[0])
        ways = [re.escape(char) + below([one[1:] for one in group]) for char, group in groups]
        if "" in suffixes and ways:
            return f"(?:{'|'.join(ways)})?"
        return f"(?:{'|'.join(ways)})" if ways[1:] else "".join(ways)

    return below(sorted(one for one in spellings if 0 < len(one) <= 128)) or "(?!)"
