"""The way in: a MODEL becomes a running engine. Heavy libraries load only here."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from edgespec_engines.catalog import Dtype, EngineName
from edgespec_engines.files import Model, Progress, locate, no_progress
from edgespec_engines.fingerprint import fingerprint
from edgespec_engines.folder import check_folder
from edgespec_engines.interface import Capacity, Engine
from edgespec_engines.llama import UnconvertibleError
from edgespec_protocols.errors import ModelError


def prepare(
    model: str,
    dtype: Dtype | None = None,
    progress: Progress = no_progress,
    *,
    engine: EngineName | None = None,
    is_draft: bool = False,
) -> Model:
    """Download a model, choose its engine, and convert it as needed, or raise `ModelError`."""
    for kind, value, choices in (("dtype", dtype, Dtype), ("engine", engine, EngineName)):
        if value not in (None, *get_args(choices)):
            raise ModelError(f"There is no {kind} {value!r}. Use {' or '.join(get_args(choices))}.")
    obstacle = _why_not_torch(model, dtype)
    if engine == "torch" and obstacle:  # before gigabytes are downloaded
        raise ModelError(obstacle)
    source, name = locate(model, progress), Path(model).resolve().name
    if not source.is_dir():
        _check_gguf(source, dtype)
        return Model("llama", source, name, fingerprint=fingerprint(source, ""))

    def run_on(engine: EngineName, path: Path, dtype: Dtype) -> Model:
        # The engines agree on float weights, but each quantises in its own way.
        precision = dtype if dtype in ("f32", "bf16") else f"{dtype} on {engine}"
        return Model(engine, path, name, dtype, fingerprint(source, precision))

    check_folder(source)
    on_torch = run_on("torch", source, dtype or "bf16")
    may_choose = engine is None and obstacle is None
    # A draft model is small, so torch's Python would be most of its step, and torch of its memory.
    if engine == "torch" or (may_choose and not is_draft and _is_torch_faster(dtype)):
        return on_torch

    from edgespec_engines.llama.cache import cached_gguf

    dtype = dtype or ("q8" if is_draft else "bf16")
    try:
        return run_on("llama", cached_gguf(source, name, dtype, progress), dtype)
    except UnconvertibleError:
        if may_choose:
            return on_torch
        raise


def load(model: Model, capacity: Capacity, threads: int) -> Engine:
    """Load a prepared model, or raise `ModelError`."""
    if model.engine == "torch":
        from edgespec_engines.torch.engine import TorchEngine

        return TorchEngine.load(model, capacity, threads)

    from edgespec_engines.llama.engine import LlamaEngine

    # llama.cpp logs through a Python callback, where a Ctrl-C on the main thread would be lost.
    with ThreadPoolExecutor(1) as loader:
        return loader.submit(LlamaEngine, model.path, capacity, threads).result()


def _why_not_torch(model: str, dtype: Dtype | None) -> str | None:
    if not all(map(find_spec, ("torch", "transformers", "accelerate"))):
        return "The torch engine is not installed. Install edgespec's `torch` extra."
    if model.endswith(".gguf") or os.path.isfile(os.path.expanduser(model)) or dtype == "q4":
        return "The torch engine runs safetensors in f32, bf16 or q8. Use the llama engine."
    return None


def _is_torch_faster(dtype: Dtype | None) -> bool:
    """Decide without importing torch, which the device's process has no other use for."""
    from edgespec_engines.llama.native import has_cuda, has_gpu

    if has_gpu():
        is_cuda_build = sys.platform == "linux" and not version("torch").endswith("+cpu")
        return has_cuda() and is_cuda_build and dtype != "q8"
    return bool(os.environ.get("CXX") or shutil.which("c++"))  # which builds the CPU kernel


def _check_gguf(path: Path, dtype: Dtype | None) -> None:
    if dtype is not None:
        from edgespec_engines.llama.convert import dtype_of

        if dtype_of(path) != dtype:
            raise ModelError(
                f"{path} is not in {dtype}, and a GGUF file keeps its own precision. "
                "Leave the dtype out."
            )
