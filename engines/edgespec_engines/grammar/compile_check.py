"""Work on a grammar in a process of its own, which can be stopped and may crash.

llguidance has no time limit, and a few thousand rules in a chain overflow its stack. This takes a
job as its arguments, and a grammar or its spec on standard input. It prints `READY`, a verdict, and
the grammar or the cause of its failure.
"""

import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from edgespec_engines.grammar.lark_writer import Grammar, GrammarSpec, write_grammar
from edgespec_protocols.errors import RequestError
from edgespec_protocols.wire.messages import MAX_GRAMMAR_CHARS

READY, PASSED, FAILED = ">", "+", "-"

_STACK_BYTES = 2**20  # well below that of the threads that will use the grammar
_MEMORY_BYTES = 2**30


@dataclass
class _Table:
    """What llguidance reads of a tokenizer."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        """Only forcing would tokenize, and that is off."""
        return []


def make_tokenizer(texts: Sequence[bytes], end_tokens: Collection[int]) -> LLTokenizer:
    """A token without text is special: a grammar allows it only by its id."""
    special = [token for token, text in enumerate(texts) if not text or token in end_tokens]
    tokens = list(texts)
    for token in special:
        tokens[token] = b"<%d>" % token
    table = _Table(tokens, special, min(end_tokens))
    return LLTokenizer(TokenizerWrapper(table), eos_token=sorted(end_tokens))


def make_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    return LLMatcher(tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)


def _check(grammar: str, vocab_size: int) -> None:
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise RequestError(f"it comes to over {MAX_GRAMMAR_CHARS} characters")
    texts = [bytes([byte]) for byte in range(255)] + [b""] * max(vocab_size - 255, 1)
    matcher = make_matcher(make_tokenizer(texts, [255]), grammar)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise RequestError(matcher.get_error())


def _work(job: str, vocab_size: str) -> None:
    given = sys.stdin.buffer.read()
    print(READY, end="", flush=True)
    try:
        if job == "write":
            grammar = write_grammar(msgspec.json.decode(given, type=GrammarSpec))
        else:
            grammar = Grammar(given.decode())
        _check(grammar.text, int(vocab_size))
        result = PASSED.encode() + msgspec.json.encode(grammar)
    except RequestError as error:
        result = f"{FAILED}{error}".encode()
    sys.stdout.buffer.write(result)


if __name__ == "__main__":
    with suppress(ImportError, OSError, ValueError):  # only Linux has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_work, args=sys.argv[1:]).start()
