"""Following a grammar token by token."""

from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from edgespec_engines.grammar import compile_check
from edgespec_engines.grammar.sandbox import refusal, run_sandboxed
from edgespec_protocols.errors import RequestError
from edgespec_protocols.sampling.sampler import Logits
from edgespec_protocols.wire.messages import MAX_GRAMMAR_CHARS


def mask(logits: Logits, allowed: NDArray[np.bool_]) -> Logits:
    return np.where(allowed[: len(logits)], logits, np.float32(-np.inf))


class Constraint:
    """A grammar's state after some tokens. It never changes, so each branch can have its own.

    Nothing is rolled back, which llguidance miscounts after an end token.
    """

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        """Which tokens may come next. At a dead end, none may."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        # A failed matcher raises nothing and allows the end token, as if the reply were whole.
        return allowed & (not self._matcher.is_error())

    def check(self) -> None:
        """Raise `RequestError` at a dead end."""
        if not self.allowed.any():
            raise refusal(self._matcher.get_error() or "no token fits")

    def after(self, *tokens: int) -> "Constraint":
        """If the tokens break the grammar, the result is a dead end."""
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(tokens))
        return Constraint(matcher)

    def forced_text(self) -> bytes:
        """Return what must come next, however it is split into tokens."""
        return self._matcher.deep_copy().compute_ff_bytes()


class GrammarCompiler:
    """Turns grammars into constraints on one vocabulary."""

    def __init__(self, texts: Sequence[bytes], end_tokens: Collection[int]) -> None:
        """`texts` has what each token adds to a reply."""
        self.texts = texts
        self._tokenizer = compile_check.make_tokenizer(texts, end_tokens) if end_tokens else None

    def vet(self, grammar: str) -> str:
        """Return a grammar if it is safe to `start`, or raise `RequestError`."""
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise refusal(f"it comes to over {MAX_GRAMMAR_CHARS} characters")
        run_sandboxed(grammar, "compile", str(len(self.texts)))
        return grammar

    def start(self, grammar: str) -> Constraint:
        """Return the state at a reply's start. Other threads go on meanwhile."""
        if self._tokenizer is None:
            raise RequestError("The model has no end token, so it cannot keep to a grammar.")
        return Constraint(compile_check.make_matcher(self._tokenizer, grammar))
