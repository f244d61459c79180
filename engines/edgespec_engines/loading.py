"""The way in: a MODEL becomes a running engine. Heavy libraries load only here."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from edgespec_engines import hub
from edgespec_engines.catalog import Dtype, EngineName
from edgespec_engines.choice import rank_engines, why_not, why_unfit
from edgespec_engines.files import Model, Progress, no_progress, parts_of
from edgespec_engines.fingerprint import fingerprint
from edgespec_engines.folder import check_folder, read_json
from edgespec_engines.interface import Capacity, Engine
from edgespec_engines.llama import UnconvertibleError
from edgespec_protocols.errors import ModelError


def locate(model: str, progress: Progress) -> Path:
    """Return the model's file or folder, downloading it if need be. May raise `ModelError`."""
    path = Path(os.path.expanduser(model))
    if model and os.path.exists(path):
        return parts_of(path)[0]
    repo = model.partition(":")[0]
    is_path = repo.endswith(".gguf") or repo.startswith((".", "~", "/")) or "\\" in model
    if is_path or model.count("/") > 1:
        raise ModelError(f"There is no file or folder {model!r}. Check the path.")
    return hub.find_cached(model) or hub.download(model, progress)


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
    path = os.path.expanduser(model)
    is_gguf = not os.path.isdir(path) and (os.path.isfile(path) or ":" in model)
    if engine and (obstacle := why_not(engine, dtype, is_gguf=is_gguf)):  # before any download
        raise ModelError(obstacle)
    source, name = locate(model, progress), Path(model).resolve().name
    if not source.is_dir():
        _check_gguf(source, dtype)
        return Model("llama", source, name, fingerprint=fingerprint(source, ""))

    check_folder(source)
    config = read_json(source / "config.json")

    def run_on(engine: EngineName) -> Model:
        path, chosen = source, dtype or ("q8" if is_draft and engine != "torch" else "bf16")
        if reason := why_unfit(engine, config):
            raise ModelError(
                f"The {engine} engine cannot run {name}: {reason}. "
                "Leave the engine out, or try a GGUF file of it."
            )
        if engine == "llama":
            from edgespec_engines.llama.cache import cached_gguf

            path = cached_gguf(source, name, chosen, progress)
        elif engine == "mlx":
            _check_for_mlx(name, config, dtype)
            if "quantization" in config:
                return Model(engine, source, name, fingerprint=fingerprint(source, ""))
        # The engines agree on float weights, but each quantises in its own way.
        precision = chosen if chosen in ("f32", "bf16") else f"{chosen} on {engine}"
        return Model(engine, path, name, chosen, fingerprint(source, precision))

    *better, last = [engine] if engine else rank_engines(config, dtype, is_draft=is_draft)
    for candidate in better:
        with suppress(UnconvertibleError):
            return run_on(candidate)
    return run_on(last)


def prepare_target(
    model: str,
    dspark: str | None,
    dtype: Dtype | None,
    progress: Progress,
    engine: EngineName | None,
) -> Model:
    """As `prepare`, for a target that may have a DSpark drafter beside it."""
    if dspark is None:
        return prepare(model, dtype, progress, engine=engine)
    if engine not in (None, "torch"):
        raise ModelError("A DSpark drafter runs on the torch engine only. Leave --engine out.")
    check_folder(folder := locate(dspark, progress))
    return replace(prepare(model, dtype, progress, engine="torch"), dspark=str(folder))


def load(model: Model, capacity: Capacity, threads: int) -> Engine:
    """Load a prepared model, or raise `ModelError`."""
    if model.engine == "cpu":
        from edgespec_engines.cpu.engine import CpuEngine

        return CpuEngine(model, capacity, threads)

    if model.engine == "torch":
        from edgespec_engines.torch.engine import TorchEngine

        return TorchEngine.load(model, capacity, threads)

    if model.engine == "mlx":
        os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or float32 would round like 16 bits
        from edgespec_engines.mlx.engine import MlxEngine

        return MlxEngine(model, capacity)

    from edgespec_engines.llama.engine import LlamaEngine

    # llama.cpp logs through a Python callback, where a Ctrl-C on the main thread would be lost.
    with ThreadPoolExecutor(1) as loader:
        return loader.submit(LlamaEngine, model.path, capacity, threads).result()


def _check_for_mlx(name: str, config: dict[str, Any], dtype: Dtype | None) -> None:
    if obstacle := why_not("mlx", dtype, is_gguf=False):
        raise ModelError(f"{name} is in MLX's own format. {obstacle}")
    if dtype and "quantization" in config and dtype != f"q{config['quantization'].get('bits')}":
        raise ModelError(f"{name} is quantised already, and not to {dtype}. Leave the dtype out.")


def _check_gguf(path: Path, dtype: Dtype | None) -> None:
    if missing := [part.name for part in parts_of(path) if not part.exists()]:
        raise ModelError(f"The model's part {missing[0]} is missing. Put it beside the others.")
    if dtype is not None:
        from edgespec_engines.llama.convert import dtype_of

        if dtype_of(path) != dtype:
            raise ModelError(
                f"{path} is not in {dtype}, and a GGUF file keeps its own precision. "
                "Leave the dtype out."
            )
