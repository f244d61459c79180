"""What `doctor` and `simulate --record` share: from their flags to a verifier and a draft model."""

import asyncio
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager

from edgespec._network.dial import Address
from edgespec._runtime.embedded_verifier import EmbeddedSettings, EmbeddedVerifier
from edgespec._runtime.pairing import follow_advice, greet
from edgespec_engines.draft.draft_model import DraftModel
from edgespec_engines.loading import prepare
from edgespec_engines.machine.cores import default_draft_threads
from edgespec_engines.models.catalog import AUTO, RETRIEVAL
from edgespec_protocols.errors import RequestError
from edgespec_tui.output.progress import Display


@contextmanager
def open_verifier(
    args: Namespace, progress: Display, *, may_draft: bool = False
) -> Iterator[Address]:
    """`may_draft` lets an embedded one take the draft model in, as it would for a client."""
    settings = EmbeddedSettings(args.model, args.engine, args.dtype, args.threads)
    if args.server:
        settings.check_unused()
        yield Address(args.server, args.api_key, ca_file=args.ca_file)
    else:
        is_default = (args.draft, args.draft_engine, args.draft_threads) == (AUTO, None, None)
        target = settings.prepare(progress, may_draft=may_draft and is_default)
        with closing(EmbeddedVerifier(target, args.threads, _draft_threads(args))) as embedded:
            yield embedded.wait()


@contextmanager
def open_draft_model(args: Namespace, address: Address, progress: Display) -> Iterator[DraftModel]:
    name = check_named(args.draft, args.command)
    if name == AUTO:
        advice = check_named(asyncio.run(greet(address)).draft or RETRIEVAL, args.command)
        name = follow_advice(advice, progress.confirm, is_embedded=not args.server)
    prepared = prepare(name, None, progress, engine=args.draft_engine, is_draft=True)
    model = DraftModel.load(prepared, _draft_threads(args))
    with closing(model.engine):
        yield model


def _draft_threads(args: Namespace) -> int:
    return int(args.draft_threads or default_draft_threads())


def check_named(name: str, command: str) -> str:
    if name in ("none", RETRIEVAL):
        raise RequestError(f"`edgespec {command}` judges a draft model. Name one with --draft.")
    return name
