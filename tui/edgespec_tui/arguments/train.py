"""The flags of `train`."""

import argparse
from typing import Any

from edgespec_engines.models.catalog import DEFAULT_DRAFT, DEFAULT_TARGET
from edgespec_tui.arguments.shared import Flags, add_command, between, user_path


def add_train(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="KIND")
    add = _add_kind(kinds, "distill", "tune a device's draft model toward the target", 2, 1e-4)
    add("--draft MODEL", f"the model to start from (default: {DEFAULT_DRAFT})")
    add = _add_kind(kinds, "dspark", "train a DSpark head to run beside the verifier", 6, 1e-3)
    add("--layers N", kind=between(1, 16), default=1)
    add("--block-size N", kind=between(2, 64), default=7)
    add("--markov-rank", "0 for no such head", int, choices=(0, 64, 128, 256, 512), default=128)
    add = _add_kind(kinds, "eagle3", "train an EAGLE-3 head to run beside the verifier", 6, 1e-3)
    add("--steps N", "that it learns to guess ahead", between(1, 16), default=7)


def _add_kind(kinds: Any, name: str, summary: str, epochs: int, learning_rate: float) -> Flags:
    add = Flags(
        add_command(kinds, name, summary, f"train {name} prompts.jsonl --output my-drafter")
    )
    add("prompts PROMPTS", 'a {"prompt": "..."} on each line', user_path)
    summary = "for the drafter; an interrupted run resumes from it"
    add("--output FOLDER", summary, user_path, required=True)
    add("--model MODEL", f"the target (default: {DEFAULT_TARGET})")
    add("--dtype", "in which it answers (default: bf16)", ("f32", "bf16", "q8"))
    add("--threads N", kind=between(1, 512))
    add("--max-tokens N", "of an answer", between(2, 2**15), default=64)
    add("--epochs N", kind=between(1, 1000), default=epochs)
    add("--learning-rate X", kind=_rate, default=learning_rate)
    return add


def _rate(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1")
