"""What a benchmark can run. This module stays light, so that `--help` is quick."""

from typing import Literal, get_args

Mode = Literal[
    "ar",
    "edgespec",
    "stop-and-wait",
    "draft-alone",
    "model-only",
    "retrieval-only",
    "dspark-only",
    "device-only",
    "server-only",
    "transformers",
    "peer",
]
BENCH_MODES = tuple(mode for mode in get_args(Mode) if mode != "peer")
"""Those that `--modes` takes. Peers have a flag of their own."""
LOAD_MODES = ("ar", "edgespec", "fixed-length", "liar")
_ALONE: tuple[Mode, ...] = ("model-only", "retrieval-only", "device-only")
DRAFTING_MODES: tuple[Mode, ...] = ("edgespec", *_ALONE, "stop-and-wait")
"""Those in which the device drafts."""
LOCAL_MODES: tuple[Mode, ...] = ("edgespec", "server-only", "dspark-only")
"""Those in which the verifier does. In the last, only its head or draft model does."""
