"""Converted models on disk. A file under its final name is always whole."""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from edgespec_engines.catalog import Dtype
from edgespec_engines.files import Progress, cache_folder
from edgespec_protocols.errors import ModelError

_CONVERTER_VERSION = 1  # raise it when the same source would convert differently


def cached_gguf(folder: Path, name: str, dtype: Dtype, progress: Progress) -> Path:
    """Return the GGUF form of a model folder, converting it on first use."""
    cache = cache_folder()
    try:
        path = cache / "models" / f"{name}-{dtype}-{_fingerprint(folder)}.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():  # another process may have converted it meanwhile
                    _convert_atomically(folder, path, name, dtype, progress)
    except OSError as error:
        raise ModelError(
            f"Could not convert {name} into {cache}: {error}. "
            "Make room there, or set EDGESPEC_CACHE_DIR to another folder."
        ) from None
    return path


def _convert_atomically(
    folder: Path, path: Path, name: str, dtype: Dtype, progress: Progress
) -> None:
    from edgespec_engines.llama.convert import convert

    # The name is fixed, so the next attempt overwrites whatever a killed one left.
    partial = path.with_suffix(".partial")
    try:
        convert(folder, partial, name, dtype, progress)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fingerprint(folder: Path) -> str:
    """Change whenever the source does, without reading gigabytes of weights."""
    facts: list[object] = [_CONVERTER_VERSION, str(folder.resolve())]
    for file in sorted(folder.iterdir()):
        if file.suffix in (".json", ".jinja", ".safetensors"):
            stat = file.stat()
            facts.append((file.name, stat.st_size, stat.st_mtime_ns))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
