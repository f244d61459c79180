"""One key's grammars. A new one is tried in the sandbox, one at a time. A known one is not."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import msgspec

from edgespec_engines.grammar.constraint import Constraint, GrammarCompiler
from edgespec_engines.grammar.lark_writer import GrammarSpec

logger = logging.getLogger(__name__)

_MAX_KNOWN = 32
# Not the default pool, in which every request's prompt is tokenized.
_threads = ThreadPoolExecutor(8, "grammar")


class GrammarCache:
    """Remembers which grammars have proved safe to compile in the daemon's own process."""

    def __init__(self) -> None:
        self._known: dict[bytes, asyncio.Task[str]] = {}
        """In the order of their last use."""
        self._trying = asyncio.Lock()

    async def compile(self, spec: GrammarSpec, compiler: GrammarCompiler) -> tuple[str, Constraint]:
        """Return the grammar and its state at a reply's start. Raises an `EdgespecError`."""
        key = msgspec.msgpack.encode(spec)
        task = self._known.pop(key, None)
        task = task or asyncio.create_task(self._try(spec, compiler))  # noqa: TID251 (awaited)
        self._known[key] = task
        if len(self._known) > _MAX_KNOWN:
            del self._known[next(iter(self._known))]
        try:
            grammar = await task
        except Exception:
            self._known.pop(key, None)  # a busy moment may have been the cause
            raise
        loop = asyncio.get_running_loop()
        return grammar, await loop.run_in_executor(_threads, compiler.start, grammar, self)

    async def _try(self, spec: GrammarSpec, compiler: GrammarCompiler) -> str:
        async with self._trying:
            loop = asyncio.get_running_loop()
            grammar = await loop.run_in_executor(_threads, compiler.write, spec)
        for name in grammar.loose_tools:
            logger.warning("A part of the schema of the tool %s cannot be enforced", name)
        return grammar.text
