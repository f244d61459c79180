"""What `doctor` and `simulate --record` share: from their flags to a verifier and a draft model."""

import asyncio
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from edgespec._dial import Address
from edgespec._embedded import EmbeddedVerifier, check_not_embedded
from edgespec._model import DraftModel
from edgespec._pairing import ask_for_draft, check_recommendation
from edgespec_engines.catalog import AUTO, RETRIEVAL
from edgespec_engines.cores import default_draft_threads
from edgespec_engines.loading import prepare
from edgespec_protocols.errors import RequestError
from edgespec_tui.progress import Display


@contextmanager
def open_pair(args: Namespace, progress: Display) -> Iterator[tuple[Address, DraftModel]]:
    settings = (args.model, args.engine, args.dtype, args.threads)
    name, threads = (
        _check_named(args.draft, args.command),
        args.draft_threads or default_draft_threads(),
    )
    with ExitStack() as resources:
        if args.server:
            check_not_embedded(*settings)
            address = Address(args.server, args.api_key, ca_file=args.ca_file)
        else:
            embedded = EmbeddedVerifier(*settings, threads, progress)
            address = resources.enter_context(closing(embedded)).wait()
        if name == AUTO:
            name = _check_named(asyncio.run(ask_for_draft(address)), args.command)
            if args.server:
                check_recommendation(name, progress.confirm)
        prepared = prepare(name, None, progress, engine=args.draft_engine, is_draft=True)
        model = DraftModel.load(prepared, threads)
        resources.callback(model.engine.close)
        yield address, model


def _check_named(name: str, command: str) -> str:
    if name in ("none", RETRIEVAL):
        raise RequestError(f"`edgespec {command}` judges a draft model. Name one with --draft.")
    return name
