"""Following a grammar token by token, at a cost that does not grow with the reply."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import lru_cache
from typing import TypeVar

import msgspec
from llguidance import LLMatcher

from edgespec_engines.grammar import compile_check
from edgespec_engines.grammar.lark_writer import Grammar, GrammarSpec
from edgespec_engines.grammar.sandbox import refusal, run_sandboxed
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.mask import TokenMask

T = TypeVar("T")

_MAX_COMPILED = 32  # of all owners


class Constraint:
    """A grammar's state after a reply's tokens. A drafter can also look down its branches."""

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int]) -> None:
        self._matcher, self._end_tokens = matcher, end_tokens
        self._allowed: TokenMask | None = None
        self._can_roll_back: bool | None = None

    @property
    def allowed(self) -> TokenMask:
        """Which tokens may come next. At a dead end, none may."""
        if self._allowed is None:
            self._allowed = _allowed(self._matcher)
        return self._allowed

    def check(self) -> None:
        """Raise `RequestError` at a dead end."""
        if self.allowed.is_empty:
            raise refusal(self._matcher.get_error() or "no token fits")

    def advance(self, *tokens: int) -> None:
        """If the tokens break the grammar, this leads to a dead end."""
        self._matcher.consume_tokens(list(tokens))
        self._allowed = None

    def allowed_after(self, tokens: Sequence[int]) -> TokenMask:
        """Return which tokens could follow these. That may take a walk through the vocabulary.

        It is for drafts alone. llguidance keeps its last mask across a rollback, so from then on
        this constraint may give the mask of another branch, and must not decide a reply's token.
        """
        return self._look_ahead(tokens, _allowed, TokenMask()) if tokens else self.allowed

    def forced_after(self, tokens: Sequence[int]) -> bytes:
        """Return the text that would have to follow these."""
        return self._look_ahead(tokens, lambda matcher: matcher.compute_ff_bytes(), b"")

    def _look_ahead(
        self, tokens: Sequence[int], read: Callable[[LLMatcher], T], at_dead_end: T
    ) -> T:
        """A copy would take time in proportion to the reply, so the matcher goes there and back."""
        matcher, path = self._matcher, list(tokens)
        if not path:
            return read(matcher)
        # llguidance never recovers from an illegal token, and miscounts after an end token.
        has_ended = any(token in self._end_tokens for token in path)
        if has_ended or matcher.validate_tokens(path) < len(path):
            return at_dead_end
        if self._can_roll_back is None:  # it cannot with `stop=` or `max_tokens=`
            trial = matcher.deep_copy()
            self._can_roll_back = trial.consume_tokens(path) and trial.rollback(len(path))
        matcher = matcher if self._can_roll_back else matcher.deep_copy()
        matcher.consume_tokens(path)
        ahead = read(matcher)
        if self._can_roll_back:
            matcher.rollback(len(path))
        return ahead


def _allowed(matcher: LLMatcher) -> TokenMask:
    bits = matcher.compute_bitmask()
    # A failed matcher raises nothing and allows the end token, as if the reply were whole.
    return TokenMask() if matcher.is_error() else TokenMask(bits)


class GrammarCompiler:
    """Turns grammars into constraints on one vocabulary."""

    def __init__(self, texts: Sequence[bytes], end_tokens: Collection[int]) -> None:
        """`texts` has what each token adds to a reply."""
        self.texts, self._end_tokens = texts, end_tokens
        self._tokenizer = compile_check.make_tokenizer(texts, end_tokens) if end_tokens else None
        self._compile = lru_cache(_MAX_COMPILED)(self._compile_anew)

    def write(self, spec: GrammarSpec) -> Grammar:
        """Return a grammar that is safe to `start`, or raise `RequestError`."""
        return run_sandboxed("write", msgspec.json.encode(spec), len(self.texts))

    def vet(self, grammar: str) -> str:
        """Return a grammar if it is safe to `start`, or raise `RequestError`."""
        return run_sandboxed("check", grammar.encode(), len(self.texts)).text

    def start(self, grammar: str, owner: Hashable = None) -> Constraint:
        """Return the state at a reply's start. Other threads go on meanwhile.

        An agent brings the same tools to every turn, so compiled grammars are kept. That is by
        owner, or the time that this takes would give away what others have asked.
        """
        return Constraint(self._compile(grammar, owner).deep_copy(), self._end_tokens)

    def _compile_anew(self, grammar: str, _owner: Hashable) -> LLMatcher:
        if self._tokenizer is None:
            raise RequestError("The model has no end token, so it cannot keep to a grammar.")
        return compile_check.make_matcher(self._tokenizer, grammar)
