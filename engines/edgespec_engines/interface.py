"""What the drafter and the verifier ask of a model.

An engine caches any number of sequences. Each is a trunk of settled tokens, with draft nodes
hanging below its end. Nodes are those of a `DraftTree` whose root stands for the trunk's end.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.dialect.control_tokens import SEAM
from edgespec_engines.tokenizer.chat_template import ChatTemplate
from edgespec_protocols.draft.source import Source
from edgespec_protocols.draft.tree import Node
from edgespec_protocols.sampling.mask import TokenMask
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.sampling.sampler import Sampler
from edgespec_protocols.sampling.scores import (
    Candidates,
    Logits,
    LogProbabilities,
    Tokens,
    best_of_rows,
    log_probabilities,
)
from edgespec_protocols.wire.messages import MAX_CONTEXT_LENGTH, ChatMessage, Placement

MAX_CHARS_PER_TOKEN = 16
"""Generous. It only spares a tokenizer a text that could never fit."""
Encode = Callable[[str], list[int]]
"""Stands in for `Tokenizer.encode`, to answer from a cache."""

_COMPARED_TOKENS = 256  # at once, which is several times faster than one by one
_MIN_CACHE_TOKENS = 2048  # however short of memory a machine seems


@dataclass(frozen=True, slots=True)
class Capacity:
    """What an engine has room for."""

    context_length: int
    """Tokens along one sequence. When asking, 0 means as many as the model and the cache allow."""
    cache_tokens: int
    """The `footprint` of all sequences together. When asking, 0 means one whole context."""
    max_sequences: int
    max_nodes: int
    """Draft nodes of all sequences together."""
    max_batch: int
    """Tokens and nodes in one pass."""
    has_branches: bool = True
    """False if the nodes of a sequence must form a single chain. Only an engine says so."""
    goes_by_memory: bool = False
    """When asking for no `cache_tokens`: whether to take what the machine can spare."""

    def longest_context(self, model_limit: int) -> int:
        return min(self.context_length or model_limit, model_limit, MAX_CONTEXT_LENGTH)

    def within(self, model_limit: int, num_affordable: int = 0) -> Self:
        """Return this capacity with the context cut to what the model and the cache allow.

        `num_affordable` is the cache that the machine can spare. A stated context comes first.
        """
        length, tokens = self.longest_context(model_limit), self.cache_tokens
        if not tokens and self.goes_by_memory:
            least = length if self.context_length else min(length, _MIN_CACHE_TOKENS)
            tokens = min(max(num_affordable, least), self.max_sequences * length)
        tokens = tokens or length
        return dataclasses.replace(self, context_length=min(length, tokens), cache_tokens=tokens)


class Extent(NamedTuple):
    """A trunk as it is planned: it begins as a cached one does, and grows from there."""

    sequence: int
    num_cached: int
    """The tokens that it has of that sequence's trunk."""
    length: int


class Ranking(NamedTuple):
    """How many of a row's best tokens a drafter wants, as `Sampler.rank` takes it."""

    num_tokens: int
    reach: float


@dataclass(frozen=True, slots=True)
class SequenceInput:
    """One sequence's share of a pass."""

    sequence: int
    """Any number that the caller chooses. A new one starts out empty."""
    tokens: Sequence[int] = ()
    """These extend the trunk, which must then have no cached nodes below it."""
    nodes: Sequence[Node] = ()
    """The parent of each is the root, a cached node, or an earlier one of these."""
    needs_logits: bool = True
    """False in the middle of a prefill, where the logits after `tokens` are of no use."""
    sampler: Sampler | None = None
    """Given this, the output can pick tokens, and logits need not leave their device."""
    reply: Sequence[int] = ()
    """For the sampler: the reply down to the root."""
    has_head: bool = True
    """False if the model's head will not draft for this sequence, and so need not read along."""
    ranking: Ranking | None = None
    """Given this too, the output gives candidates instead of picks."""
    allowed_at: Callable[[int], TokenMask | None] | None = None
    """Under a grammar: the mask that a row will probably be asked for with. An output that ranks
    all rows at once goes by this. A wrong one costs time, and changes no token."""
    wanted_tokens: NDArray[np.bool_] | None = None
    """`[vocab]`, for a drafter. An engine may save work, and give any other token `-inf`."""

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.nodes)

    @property
    def num_outputs(self) -> int:
        """Its output has a row after its tokens, if it needs that, and one after each node."""
        return bool(self.tokens and self.needs_logits) + len(self.nodes)

    def path_to(self, row: int) -> list[int]:
        """Return the tokens from below the root down to a row of its output."""
        index = row - (self.num_outputs - len(self.nodes))
        return [node.token for node in self.nodes[index].path()] if index >= 0 else []

    def reply_at(self, row: int) -> list[int]:
        """Return the reply that a row of its output continues."""
        return [*self.reply, *self.path_to(row)]


class Output(Protocol):
    """What a pass gave for one input.

    A row is of use until the engine's next pass, or until the input's tree moves past it.
    """

    @property
    def logits(self) -> Logits:
        """`[rows, vocab]`. They are slow to leave a card, so no reply or draft reads this."""

    def pick(self, row: int, allowed: TokenMask | None = None) -> int:
        """Return the token that the input's sampler picks from a row."""

    def candidates(self, row: int, allowed: TokenMask | None = None) -> Candidates:
        """Return the best tokens of a row, by the input's sampler and ranking."""

    def log_probabilities(self, row: int, token: int, count: int) -> LogProbabilities:
        """Return those of a token and of the likeliest, if the sampler's options ask for them."""

    def best(self, count: int) -> tuple[Tokens, Logits]:
        """Return the best tokens of each row, best first, and their logits: `[rows, count]`."""


class HostRows(ABC):
    """An `Output` in main memory. Only the rows that are asked for are ever sampled."""

    seq_input: SequenceInput

    @abstractmethod
    def row_at(self, row: int) -> Logits:
        """`[vocab]`"""

    def pick(self, row: int, allowed: TokenMask | None = None) -> int:
        assert self.seq_input.sampler is not None
        return self.seq_input.sampler.pick(self.row_at(row), self.seq_input.reply_at(row), allowed)

    def candidates(self, row: int, allowed: TokenMask | None = None) -> Candidates:
        sampler, ranking = self.seq_input.sampler, self.seq_input.ranking
        assert sampler is not None
        assert ranking is not None
        return sampler.rank(self.row_at(row), self.seq_input.reply_at(row), *ranking, allowed)

    def log_probabilities(self, row: int, token: int, count: int) -> LogProbabilities:
        return log_probabilities(self.row_at(row), token, count)


@dataclass(frozen=True)
class HostOutput(HostRows):
    """Rows that a pass has computed all at once."""

    seq_input: SequenceInput
    logits: Logits

    def row_at(self, row: int) -> Logits:
        return np.asarray(self.logits[row])

    def best(self, count: int) -> tuple[Tokens, Logits]:
        return best_of_rows(self.logits, count)


def split_logits(inputs: Sequence[SequenceInput], logits: Logits) -> list[Output]:
    """Give each input its rows of a pass's logits."""
    ends = accumulate(seq_input.num_outputs for seq_input in inputs)
    return [
        HostOutput(seq_input, logits[end - seq_input.num_outputs : end])
        for seq_input, end in zip(inputs, ends, strict=True)
    ]


class Tokenizer(Protocol):
    """Safe to use from any thread, also while a pass runs."""

    pieces: Sequence[bytes]
    """The bytes of each token id: special tokens spelled out, padding empty."""
    digest: bytes
    """The `vocabulary_digest` of the pieces."""
    end_tokens: frozenset[int]
    template: ChatTemplate
    sampling: Mapping[str, float]
    """The options that the model's makers recommend."""

    def encode(self, text: str, *, with_start: bool = False) -> list[int]:
        """Return the ids of raw text. `with_start` adds the start token, if the model has one."""

    def encode_within(self, text: str, encode: Encode | None = None) -> list[int]:
        """Return the ids of text that follows other text, so with no space put before it."""
        ids = (encode or self.encode)(text)
        if not self.adds_space or b"".join(self.pieces[one] for one in ids) != f" {text}".encode():
            return ids
        return [*self.encode_bytes(self.pieces[ids[0]][1:]), *ids[1:]]

    def encode_plain(self, text: str, *, is_within: bool = False) -> list[int]:
        """Return the ids of a user's text, in which a control token's spelling is just text."""
        parts = self.template.tokens.shield.text(text).split(SEAM)
        return self._encode_parts(parts, self.encode, is_within=is_within)

    def encode_bytes(self, data: bytes) -> list[int]:
        """Return a token for each byte."""
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def encode_chat(
        self,
        messages: Sequence[ChatMessage],
        options: Options | None = None,
        encode: Encode | None = None,
    ) -> list[int]:
        """Return the prompt ids under the model's chat template, or raise `RequestError`."""
        parts = self.template.render_parts(messages, options or Options(seed=0))
        return self._encode_parts(parts, encode or self.encode)

    def _encode_parts(
        self, parts: Sequence[str], encode: Encode, *, is_within: bool = False
    ) -> list[int]:
        """Each is tokenized by itself, so that no token spans two."""
        ids: list[int] = []
        for index, part in enumerate(parts):
            ids += self.encode_within(part, encode) if index or is_within else encode(part)
        return ids

    @cached_property
    def tags(self) -> dict[str, int]:
        """The ids of the tokens that begin with a bracket, by their spelling."""
        spellings = (piece.removeprefix(b" ") for piece in self.pieces)
        return {
            spelling.decode(errors="replace"): token
            for token, spelling in enumerate(spellings)
            if spelling.startswith((b"<", b"["))
        }

    @cached_property
    def adds_space(self) -> bool:
        """Whether a text's first word gets a space, as SentencePiece gives it."""
        return self.pieces[self.encode("a")[0]].startswith(b" ")

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """Of two, the later wins, as SentencePiece lists its fallbacks first."""
        return {piece[0]: token for token, piece in enumerate(self.pieces) if len(piece) == 1}

    def reply_bytes(self, token: int) -> bytes:
        """Return what a token adds to a reply's text: nothing, if it is a special token."""


class Engine(Protocol):
    """A loaded model and its KV cache. One thread at a time may use it."""

    name: str
    tokenizer: Tokenizer
    capacity: Capacity
    placement: Placement
    backend: str
    """The build of what runs the model, as far as that bears on its speed."""

    @property
    def head_source(self) -> Callable[[], Source] | None:
        """Makes a source that drafts from this model's hidden states, if it has such a head."""

    def forward(self, inputs: Sequence[SequenceInput]) -> list[Output]:
        """Cache and score all inputs in one pass, each node seeing only its trunk and ancestors.

        Raises `ModelError` if the pass fails, after which the sequences must be rewound to 0.
        """

    def keep(self, sequence: int, path: Sequence[Node]) -> None:
        """Move a path of cached nodes onto the trunk. Only the nodes below its end stay cached."""

    def rewind(self, sequence: int, length: int) -> int:
        """Drop all nodes and cut the trunk to `length`. Length 0 frees the sequence.

        Returns the length that is left, which is less if the cache cannot resume from there.
        """

    def fork(self, source: int, target: int, length: int) -> int:
        """Start the empty sequence `target` with the first `length` trunk tokens of `source`.

        Returns the length that it got, which is less if the cache cannot resume from there.
        """

    def footprint(self, extents: Sequence[Extent]) -> int:
        """Return how much of `cache_tokens` such trunks take together. This changes nothing.

        While all trunks fit into that, so does any pass that takes them no further.
        """

    def close(self) -> None:
        """Free the model."""


@runtime_checkable
class Threaded(Protocol):
    """An engine whose number of CPU threads may be changed between passes."""

    threads: int


def unshared_footprint(extents: Sequence[Extent]) -> int:
    """Return the `footprint` in a cache that cannot tell which tokens are stored just once."""
    return sum(extent.length for extent in extents)


def reusable_length(cached: Sequence[int], ids: Sequence[int]) -> int:
    """Return how many of `ids` need no pass. The last always does, for the logits after it."""
    limit = min(len(cached), len(ids) - 1)
    for start in range(0, limit, _COMPARED_TOKENS):
        end = min(start + _COMPARED_TOKENS, limit)
        if list(cached[start:end]) != list(ids[start:end]):
            return next(i for i in range(start, end) if cached[i] != ids[i])
    return limit
