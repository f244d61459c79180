"""The flags of `train`."""

import argparse
from typing import Any

from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_tui.arguments.shared import add_command, between, user_path

_DEFAULT = "(default: %(default)s)"


def add_train(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="KIND")
    add = _add_kind(kinds, "distill", "tune a device's draft model toward the target", 2, 1e-4)
    add("--draft", metavar="MODEL", help=f"the model to start from (default: {DEFAULT_DRAFT})")
    add = _add_kind(kinds, "dspark", "train a drafter that runs beside the verifier", 6, 1e-3)
    add("--layers", type=between(1, 16), default=1, metavar="N", help=_DEFAULT)
    add("--block-size", type=between(2, 64), default=7, metavar="N", help=_DEFAULT)
    ranks = (0, 64, 128, 256, 512)
    add(
        "--markov-rank", type=int, choices=ranks, default=128, help=f"0 for no such head {_DEFAULT}"
    )


def _add_kind(kinds: Any, name: str, summary: str, epochs: int, learning_rate: float) -> Any:
    example = f"train {name} prompts.jsonl --output my-drafter"
    add = add_command(kinds, name, summary, example).add_argument
    add("prompts", type=user_path, metavar="PROMPTS", help='a {"prompt": "..."} on each line')
    add(
        "--output",
        type=user_path,
        required=True,
        metavar="FOLDER",
        help="for the drafter; an interrupted run resumes from it",
    )
    add("--model", metavar="MODEL", help=f"the target (default: {DEFAULT_TARGET})")
    add("--dtype", choices=("f32", "bf16", "q8"), help="in which it answers (default: bf16)")
    add("--threads", type=between(1, 512), metavar="N")
    add(
        "--max-tokens",
        type=between(2, 2**15),
        default=64,
        metavar="N",
        help=f"of an answer {_DEFAULT}",
    )
    add("--epochs", type=between(1, 1000), default=epochs, metavar="N", help=_DEFAULT)
    add("--learning-rate", type=_rate, default=learning_rate, metavar="X", help=_DEFAULT)
    return add


def _rate(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")
