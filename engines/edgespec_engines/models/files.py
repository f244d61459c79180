"""Models as files on this machine."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from edgespec_engines.models.catalog import Dtype, EngineName

Progress = Callable[[str, int, int], None]
"""Called with what is being done, how many bytes of it are done, and how many there are."""

SPLIT_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")


@dataclass(frozen=True, slots=True)
class Model:
    """A model that is on this machine, in the form that its engine loads."""

    engine: EngineName
    path: Path
    name: str
    dtype: Dtype | None = None
    """None for a GGUF file or a quantised checkpoint, which has its own."""
    fingerprint: str = ""
    head: str | None = None
    """The folder of a draft head to run beside it. For its MTP layer, that is its own folder."""
    draft: "Model | None" = None
    """A draft model to run beside it on the verifier."""
    num_ranks: int = 1
    """How many ways its tensors are split: over torch's processes, or over llama.cpp's cards."""


def no_progress(_label: str, _done: int, _total: int) -> None:
    """The `Progress` that shows nothing."""


def parts_of(path: Path) -> list[Path]:
    """Return all files of a GGUF model that may be split, given any one of them."""
    if (split := SPLIT_SUFFIX.search(path.name)) is None:
        return [path]
    stem, total = path.name[: split.start()], int(split[1])
    return [
        path.with_name(f"{stem}-{n:05}-of-{total:05}.gguf") for n in range(1, max(total, 1) + 1)
    ]
