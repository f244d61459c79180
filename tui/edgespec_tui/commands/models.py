"""`edgespec models`: the pairs that we recommend, and how they stand on this machine."""

import textwrap
from argparse import Namespace

import psutil

from edgespec._runtime.pairing import runnable_form
from edgespec_engines.machine.installed import how_to_install, is_installed
from edgespec_engines.models.catalog import DEFAULT_CONTEXT_LENGTH, PAIRS, Pair
from edgespec_engines.models.hub import find_cached
from edgespec_tui.output.terminal import write_reply

_USABLE_SHARE = 0.75  # of the memory; the system and other programs need the rest


def main(_args: Namespace) -> None:
    memory_gb = psutil.virtual_memory().total / 1e9
    for pair in PAIRS:
        write_reply(_describe(pair, _USABLE_SHARE * memory_gb))
    note = (
        f"Memory is an estimate, with {DEFAULT_CONTEXT_LENGTH:,} tokens of context for a target. "
        f"This machine has {memory_gb:.0f} GB, of which {_USABLE_SHARE:.0%} is counted. Give a "
        "target to `edgespec serve` or to `edgespec chat --model`, and its draft model follows."
    )
    write_reply(f"{textwrap.fill(note, 80)}\n")
    if not is_installed("llama"):
        write_reply(f"\nGGUF files need the llama engine. {how_to_install('llama')}\n")


def _describe(pair: Pair, room_gb: float) -> str:
    draft = runnable_form(pair.draft) or pair.draft
    draft_gb = pair.draft_gb if draft == pair.draft else pair.draft_safetensors_gb
    if pair.target_gb + draft_gb <= room_gb:
        verdict = "both fit this machine"
    elif draft_gb <= room_gb:
        verdict = "only the draft model fits this machine"
    else:
        verdict = "neither fits this machine"
    return (
        f"{pair.title}: {verdict}\n"
        f"{_line('target', pair.target, pair.target_gb)}\n{_line('draft', draft, draft_gb)}\n\n"
    )


def _line(role: str, model: str, size_gb: float) -> str:
    notes = ["downloaded"] if find_cached(model) else []
    if ":" in model and not is_installed("llama"):
        notes.append("needs llama")
    return f"  {role:6} {size_gb:4.1f} GB  {model}" + "".join(f" ({note})" for note in notes)
