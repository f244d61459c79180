"""Fill-in-the-middle: a prompt that asks for the text between a prefix and a suffix.

No file of a model says how it was trained for that, so we go by the spellings of its tokens.
"""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

from edgespec_engines.interface import Tokenizer
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import Infill


class _Markers(NamedTuple):
    """What one family of models puts before each part."""

    prefix: str
    suffix: str
    middle: str = ""
    """Without one, the reply simply goes on from the prefix."""
    has_suffix_first: bool = False

    @property
    def spellings(self) -> list[str]:
        return [one for one in (self.prefix, self.suffix, self.middle) if one]


_FAMILIES = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite, CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    _Markers("<PRE>", "<SUF>", "<MID>"),  # Code Llama
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", True),  # Seed-Coder
    _Markers("[PREFIX]", "[SUFFIX]", has_suffix_first=True),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<EOT>")


@dataclass(frozen=True, slots=True)
class InfillFormat:
    """How one model is asked to fill a gap, and how it says that it has."""

    tokenizer: Tokenizer
    markers: _Markers

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> Self | None:
        for markers in _FAMILIES:
            if all(one in tokenizer.tags for one in markers.spellings):
                return cls(tokenizer, markers)
        return None

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """Raises `RequestError`."""
        if found := cls.find(tokenizer):
            return found
        raise RequestError(
            "The model has no tokens for fill-in-the-middle, so it cannot take a suffix. "
            "Leave that out, or serve a model for code that has them."
        )

    @property
    def ends(self) -> set[int]:
        """A model that has filled the gap may go straight on to another file or another gap."""
        return set(self._ids(*self.markers.spellings, *_REPOSITORY, *_NEXT_FILE, *_ENDS))

    def encode(self, prefix: str, infill: Infill) -> list[int]:
        """Return the prompt's ids. Only the markers are control tokens."""
        markers, encode = self.markers, self.tokenizer.encode_plain
        before = [*self._ids(markers.prefix), *encode(prefix)]
        after = [*self._ids(markers.suffix), *encode(infill.suffix, is_within=True)]
        around = after + before if markers.has_suffix_first else before + after
        begun = [*self._ids(markers.middle), *encode(infill.begun, is_within=True)]
        start = self.tokenizer.encode("", with_start=True)
        return [*start, *self._encode_files(infill), *around, *begun]

    def _encode_files(self, infill: Infill) -> list[int]:
        """They come first, so that they stay cached as the user types."""
        if not infill.files:
            return []
        encode = self.tokenizer.encode_plain
        if not (next_file := self._ids(*_NEXT_FILE)[:1]):
            return encode("".join(f"{name}\n{text}\n\n" for name, text in infill.files))
        repository = self._ids(*_REPOSITORY)[:1]
        files = (*infill.files, ("file", ""))  # editors do not name the one with the gap
        texts = (next_file + encode(f"{name}\n{text}", is_within=True) for name, text in files)
        head = repository and repository + encode("project\n", is_within=True)
        return [*head, *chain.from_iterable(texts)]

    def _ids(self, *spellings: str) -> list[int]:
        return [self.tokenizer.tags[one] for one in spellings if one in self.tokenizer.tags]
