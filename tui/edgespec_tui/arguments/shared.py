"""Flags that several commands have, and the checks of their values."""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from edgespec_engines.models.catalog import (
    AUTO,
    DEFAULT_CONTEXT_LENGTH,
    DEFAULT_TARGET,
    Dtype,
    EngineName,
)
from edgespec_protocols.errors import RequestError


class _Unstated(int):
    """A default that can be told from the same number, typed."""


UNSTATED_CONTEXT = _Unstated(DEFAULT_CONTEXT_LENGTH)
"""To a program that reads the parser's defaults it is what it always was. It stands for more."""


def add_command(commands: Any, name: str, summary: str, example: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=f"example:\n  edgespec {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,  # keeps the example on one line
        allow_abbrev=False,  # an abbreviation that works today would break with the next flag
    )
    return parser


@dataclass(frozen=True, slots=True)
class Flags:
    """Adds flags to a parser or to one of its groups."""

    parser: "argparse._ActionsContainer"

    def __call__(self, usage: str, summary: str = "", kind: Any = None, **details: Any) -> None:
        """`usage` is as in "--port N". `kind` is the value's type, or its choices."""
        name, *metavar = usage.split()
        if details.get("default") and "(default:" not in summary:
            summary = f"{summary} (default: %(default)s)".lstrip()
        given = {
            "metavar": "".join(metavar),
            "choices" if isinstance(kind, tuple) else "type": kind,
        }
        details |= {key: value for key, value in given.items() if value}
        self.parser.add_argument(name, help=summary or None, **details)


def add_connection(parser: argparse.ArgumentParser) -> None:
    add = Flags(parser)
    add("--server ws://HOST:PORT", "(default: start one here)")
    add("--api-key KEY", "the server's key")
    add("--ca-file FILE", "trust this authority for wss://")
    add_pair(parser)


def add_pair(parser: argparse.ArgumentParser) -> None:
    add = Flags(parser.add_argument_group("draft model"))
    summary = "or retrieval for that alone, or none (default: the one that suits the target)"
    add("--draft MODEL", summary, default=AUTO)
    add("--draft-engine", "(default: the best installed)", get_args(EngineName))
    add("--draft-threads N", kind=between(1, 512))
    add = Flags(parser.add_argument_group("verifier on this machine"))
    add("--model MODEL", f"(default: {DEFAULT_TARGET})")
    add_engine(add)


def add_engine(add: Flags) -> None:
    add("--engine", "(default: the best installed)", get_args(EngineName))
    summary = "(default: bf16, or a GGUF's own; q8 on a CPU for an embedded verifier's default)"
    add("--dtype", summary, get_args(Dtype))
    add("--threads N", kind=between(1, 512))


def add_local_draft(add: Flags) -> None:
    summary = (
        "what drafts on the verifier: auto for free guesses and any MTP layer of the model's; "
        "mtp, a head or a small MODEL for free guesses and that; or none"
    )
    add("--local-draft MODEL", summary, default=AUTO)
    add("--dspark MODEL", "the same as --local-draft MODEL")


def choose_local_draft(args: argparse.Namespace) -> str:
    if args.dspark and args.local_draft not in (AUTO, args.dspark):
        raise RequestError(
            f"--dspark {args.dspark} and --local-draft {args.local_draft} both say what drafts on "
            "the verifier. Leave one out."
        )
    return str(args.dspark or args.local_draft)


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def nonempty_key(text: str) -> str:
    if not text:  # most likely an unset variable, which must not open the daemon to everyone
        raise argparse.ArgumentTypeError("the key is empty; leave it out to require none")
    return text


def between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse
