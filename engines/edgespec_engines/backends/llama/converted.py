"""Converted models on disk."""

import hashlib
from functools import partial
from pathlib import Path

from edgespec_engines.backends.llama.convert import convert
from edgespec_engines.machine.disk_cache import cached_file
from edgespec_engines.models.catalog import Dtype
from edgespec_engines.models.files import Progress

_CONVERTER_VERSION = 2  # raise it when the same source would convert differently


def cached_gguf(folder: Path, name: str, dtype: Dtype, progress: Progress) -> Path:
    """Return the GGUF form of a model folder, converting it on first use. Raises `ModelError`."""
    make = partial(convert, folder, name=name, dtype=dtype, progress=progress)
    return cached_file(f"models/{name}-{dtype}-{_source_key(folder)}.gguf", make)


def _source_key(folder: Path) -> str:
    """Change whenever the source does, without reading gigabytes of weights."""
    facts: list[object] = [_CONVERTER_VERSION, str(folder.resolve())]
    for file in sorted(folder.iterdir()):
        if file.suffix in (".json", ".jinja", ".safetensors") and file.exists():
            stat = file.stat()
            facts.append((file.name, stat.st_size, stat.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
