"""What `run` and `chat` share: from their flags to a client and its options."""

import logging
from argparse import Namespace
from typing import Any

from edgespec import Client, Reply
from edgespec_protocols.options import Options
from edgespec_tui.arguments import SAMPLING_FLAGS
from edgespec_tui.progress import show_progress
from edgespec_tui.terminal import Notices, say


def read_options(args: Namespace) -> dict[str, Any]:
    """Return the sampling flags that were given, checked before any model loads."""
    values = {name: getattr(args, name, None) for name in (*SAMPLING_FLAGS, "stop", "logprobs")}
    options = {name: value for name, value in values.items() if value is not None}
    Options.parse({"seed": 0, **options})
    return options


def connect(args: Namespace) -> Client:
    logger = logging.getLogger("edgespec")
    logger.handlers = [Notices()]
    logger.setLevel(logging.INFO)
    with show_progress("Connecting" if args.server else "Starting the verifier") as progress:
        client = Client(
            args.server,
            draft=None if args.draft == "none" else args.draft,
            draft_engine=args.draft_engine,
            draft_threads=args.draft_threads,
            draft_duty=args.draft_duty,
            api_key=args.api_key,
            model=args.model,
            engine=args.engine,
            dtype=args.dtype,
            threads=args.threads,
            progress=progress,
        )
    if client.draft_problem:
        say(f"edgespec: going on without drafts. {client.draft_problem}")
    return client


def report_draft_problem(client: Client, reply: Reply) -> None:
    if reply.stats.draft_problem != client.draft_problem:
        say(f"edgespec: the reply went on without drafts. {reply.stats.draft_problem}")
