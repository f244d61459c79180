"""What `doctor` and `simulate --record` share: from their flags to a verifier and a drafter."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager

from edgespec._dial import Address
from edgespec._drafter import Drafter
from edgespec._embedded import EmbeddedVerifier, check_not_embedded
from edgespec_engines.cores import default_draft_threads
from edgespec_engines.files import Progress
from edgespec_engines.loading import prepare
from edgespec_protocols.errors import RequestError


def load_drafter(args: Namespace, progress: Progress) -> Drafter:
    if args.draft == "none":
        raise RequestError(f"`edgespec {args.command}` judges a draft model, so it needs one.")
    model = prepare(args.draft, None, progress, engine=args.draft_engine, is_draft=True)
    return Drafter.load(model, _draft_threads(args))


@contextmanager
def find_verifier(args: Namespace, progress: Progress) -> Iterator[Address]:
    settings = (args.model, args.engine, args.dtype, args.threads)
    if args.server:
        check_not_embedded(*settings)
        yield Address(args.server, args.api_key)
    else:
        with closing(EmbeddedVerifier(*settings, _draft_threads(args), progress)) as embedded:
            yield embedded.wait()


def _draft_threads(args: Namespace) -> int:
    return args.draft_threads or default_draft_threads()
