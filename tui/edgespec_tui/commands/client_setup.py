"""What `run`, `chat` and `gateway` share: from their flags to a client and its options."""

import logging
from argparse import Namespace
from contextlib import AbstractContextManager
from typing import Any

from edgespec_protocols.sampling.options import Options
from edgespec_tui.arguments import SAMPLING_FLAGS
from edgespec_tui.output.progress import Display, show_progress
from edgespec_tui.output.terminal import Notices, say

_CLIENT_FLAGS = (
    *("server", "api_key", "ca_file", "draft_engine", "draft_threads", "draft_duty"),
    *("model", "engine", "dtype", "threads"),
)


def read_options(args: Namespace) -> dict[str, Any]:
    """Return the sampling flags that were given, checked before any model loads."""
    values = {name: getattr(args, name, None) for name in (*SAMPLING_FLAGS, "stop", "logprobs")}
    options = {name: value for name, value in values.items() if value is not None}
    Options.parse({"seed": 0, **options})
    return options


def client_arguments(args: Namespace) -> dict[str, Any]:
    draft = None if args.draft == "none" else args.draft
    return {name: getattr(args, name) for name in _CLIENT_FLAGS} | {"draft": draft}


def activity(args: Namespace) -> str:
    return "Connecting" if args.server else "Starting the verifier"


def connecting(args: Namespace) -> AbstractContextManager[Display]:
    """Show progress on standard error, and from now on what the client logs."""
    logger = logging.getLogger("edgespec")
    logger.handlers = [Notices()]
    logger.setLevel(logging.INFO)
    return show_progress(activity(args))


def report_no_drafts(problem: str | None) -> None:
    if problem:
        say(f"edgespec: going on without the draft model. {problem}")
