"""The way in: a MODEL becomes a running engine. Heavy libraries load only here."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

from edgespec_engines.catalog import DEFAULT_TARGET_DTYPE, Dtype
from edgespec_engines.files import Progress, locate, no_progress
from edgespec_engines.interface import Capacity, Engine
from edgespec_protocols.errors import ModelError


def prepare(
    model: str,
    dtype: Dtype | None = None,
    progress: Progress = no_progress,
    *,
    default_dtype: Dtype = DEFAULT_TARGET_DTYPE,
) -> Path:
    """Download and convert a model as needed, and return what `load` takes."""
    from edgespec_engines.llama.cache import cached_gguf

    if dtype not in (None, *get_args(Dtype)):
        raise ModelError(f"There is no dtype {dtype!r}. Use one of {', '.join(get_args(Dtype))}.")
    source = locate(model, progress)
    if source.is_dir():
        return cached_gguf(source, Path(model).resolve().name, dtype or default_dtype, progress)
    if dtype is not None:
        from edgespec_engines.llama.convert import dtype_of

        if dtype_of(source) != dtype:
            raise ModelError(
                f"{source} is not in {dtype}, and a GGUF file keeps its own precision. "
                "Leave the dtype out."
            )
    return source


def load(path: Path, capacity: Capacity, threads: int) -> Engine:
    """Load a prepared model, or raise `ModelError`."""
    from edgespec_engines.llama.engine import LlamaEngine

    # llama.cpp logs through a Python callback, where a Ctrl-C on the main thread would be lost.
    with ThreadPoolExecutor(1) as loader:
        return loader.submit(LlamaEngine, path, capacity, threads).result()
