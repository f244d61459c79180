"""The benchmark's verifier: the real daemon in a process of its own, with some switches."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from edgespec_engines.models.files import Model
from edgespec_lab.bench.stop_and_wait import SwitchableVerifier
from edgespec_protocols.draft.pass_cost import PassCost
from edgespec_protocols.draft.source import DraftContext
from edgespec_protocols.errors import EdgespecError, VerifierError
from edgespec_protocols.sampling.options import Options
from edgespec_protocols.wire.messages import ChatMessage
from edgespec_server.daemon.listener import listen
from edgespec_server.verify.settings import SourceName, VerifierSettings


class VerifierProcess:
    """Starts that process, and sets its switches through a pipe."""

    def __init__(self, model: Model, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(theirs, model, threads), daemon=True)
        self._process.start()
        theirs.close()
        self.port: int
        self.port, self._vocabulary = self._receive()

    def configure(
        self,
        chat: list[ChatMessage],
        options: Options,
        sources: Collection[SourceName] = (),
        *,
        waits: bool,
        is_cold: bool,
    ) -> tuple[PassCost, DraftContext]:
        """Set the verifier up for a request, while it is idle. Returns its cost curve too."""
        with suppress(OSError):  # receiving reports it
            self._pipe.send((chat, waits, is_cold, sources))
        cost, prompt_ids = self._receive()
        return cost, DraftContext(prompt_ids, options, *self._vocabulary)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise VerifierError("The benchmark's verifier has died. Run again to resume.") from None
        if isinstance(answer, EdgespecError):
            raise answer
        return answer


def _main(pipe: Connection, model: Model, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    try:
        asyncio.run(_serve(pipe, SwitchableVerifier.load(model, threads, VerifierSettings())))
    except EdgespecError as error:
        pipe.send(error)


async def _serve(pipe: Connection, verifier: SwitchableVerifier) -> None:
    tokenizer = verifier.engine.tokenizer
    async with listen(verifier, "127.0.0.1", 0) as daemon:
        with suppress(EOFError, OSError):
            vocabulary = len(tokenizer.pieces), tokenizer.end_tokens, tuple(tokenizer.pieces)
            pipe.send((daemon.port, vocabulary))
            while True:
                chat, verifier.waits, is_cold, names = await asyncio.to_thread(pipe.recv)
                is_head_back = "model" in names and "model" not in verifier.sources.names
                # A head has not read what was cached while it was off.
                if is_cold or (is_head_back and verifier.engine.head_source):
                    verifier.forget()
                verifier.sources.names = names
                verifier.unlearn()  # earlier trials showed it this very reply
                pipe.send((verifier.cost, tokenizer.encode_chat(chat)))
        os._exit(0)  # the parent has gone
