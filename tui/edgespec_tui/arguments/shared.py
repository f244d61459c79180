"""Flags that several commands have, and the checks of their values."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from edgespec_engines.models.catalog import AUTO, DEFAULT_TARGET, Dtype, EngineName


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


def add_connection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", metavar="ws://HOST:PORT", help="(default: start one here)")
    parser.add_argument("--api-key", metavar="KEY", help="the server's key")
    parser.add_argument("--ca-file", metavar="FILE", help="trust this authority for wss://")
    add_pair(parser)


def add_pair(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("draft model")
    group.add_argument(
        "--draft",
        default=AUTO,
        metavar="MODEL",
        help="or retrieval for that alone, or none (default: the one that suits the target)",
    )
    group.add_argument(
        "--draft-engine", choices=get_args(EngineName), help="(default: the best installed)"
    )
    group.add_argument("--draft-threads", type=between(1, 512), metavar="N")
    group = parser.add_argument_group("verifier on this machine")
    group.add_argument("--model", metavar="MODEL", help=f"(default: {DEFAULT_TARGET})")
    add_engine(group)


def add_engine(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--engine", choices=get_args(EngineName), help="(default: the best installed)"
    )
    parser.add_argument(
        "--dtype",
        choices=get_args(Dtype),
        help="(default: bf16, or a GGUF's own; q8 on a CPU for an embedded verifier's default)",
    )
    parser.add_argument("--threads", type=between(1, 512), metavar="N")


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
