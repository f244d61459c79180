"""The way in: a MODEL becomes a running engine. Heavy libraries load only here."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import get_args
from unittest.mock import patch

from edgespec_engines.backends.llama import UnconvertibleError
from edgespec_engines.backends.torch.parallel.launch import find_launch
from edgespec_engines.heads.loading import check_head, has_mtp_layer
from edgespec_engines.interface import Capacity, Engine
from edgespec_engines.machine.installed import require
from edgespec_engines.models import hub
from edgespec_engines.models.catalog import AUTO, Dtype, EngineName
from edgespec_engines.models.config import quantisation
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.head_kind import head_kind
from edgespec_engines.models.engine_choice import (
    HEAD_ENGINES,
    check_can_split,
    check_head_can_run,
    check_named,
    choose_engine,
    rank_engines,
)
from edgespec_engines.models.files import Model, Progress, no_progress, parts_of
from edgespec_engines.models.fingerprint import fingerprint
from edgespec_engines.models.folder import check_folder, read_config
from edgespec_engines.models.names import find_local
from edgespec_protocols.errors import ModelError

logger = logging.getLogger("edgespec")

# In 4 bits, SmolLM2-360M (960 wide) guesses right 2% less often, and SmolLM2-135M (576) 4%.
_MIN_Q4_DRAFT_WIDTH = 896


def locate(
    model: str, progress: Progress, check_config: Callable[[Config], object] = lambda _: None
) -> Path:
    """Return the model's file or folder, downloading it if need be. May raise `ModelError`."""
    return (
        find_local(model) or hub.find_cached(model) or hub.download(model, progress, check_config)
    )


def prepare(
    model: str,
    dtype: Dtype | None = None,
    progress: Progress = no_progress,
    *,
    engine: EngineName | None = None,
    is_draft: bool = False,
    has_head: bool = False,
    num_ranks: int = 1,
) -> Model:
    """Download a model, choose its engine, and convert it as needed, or raise `ModelError`.

    `has_head` asks for an engine that can run a draft head beside it, and `num_ranks` for one that
    can split it so many ways.
    """
    for kind, value, choices in (("dtype", dtype, Dtype), ("engine", engine, EngineName)):
        if value not in (None, *get_args(choices)):
            raise ModelError(f"There is no {kind} {value!r}. Use {' or '.join(get_args(choices))}.")
    local, name = find_local(model), Path(model).resolve().name
    is_gguf = not local.is_dir() if local else ":" in model
    if engine:
        check_named(engine, dtype, is_gguf=is_gguf)
    if has_head:
        check_head_can_run(engine, is_gguf=is_gguf)
    if num_ranks > 1:
        check_can_split(engine, dtype, is_gguf=is_gguf, is_launched=bool(find_launch(num_ranks)))
        engine = "llama" if is_gguf else engine or "torch"
    if engine or is_gguf:
        require(engine or "llama", name)
    if num_ranks > 1:
        _check_machine(engine, num_ranks)
    if is_gguf:
        _check_gguf(path := locate(model, progress), dtype)
        return Model("llama", path, name, fingerprint=fingerprint(path, ""), num_ranks=num_ranks)

    ranked = [engine] if engine else rank_engines(dtype, is_draft=is_draft)
    ranked = [one for one in ranked if one in HEAD_ENGINES or not has_head]

    def choose(config: Config) -> EngineName:
        _check_bits(name, config, dtype)
        is_for_mlx = "quantization" in config and not engine  # even where MLX is slow
        if is_for_mlx and has_head:
            raise ModelError(
                f"{name} is in MLX's format, and no draft head runs on MLX. "
                "Use the model's original weights, or leave the head out."
            )
        if num_ranks > 1 and quantisation.precision(config):
            raise ModelError(
                f"{name} is quantised, and only float weights can be split over ranks. "
                "Use the original weights or a GGUF file, or leave --tensor-parallel out."
            )
        chosen = choose_engine(name, config, ["mlx"] if is_for_mlx else ranked, progress)
        if num_ranks > 1 and chosen == "torch":
            from edgespec_engines.backends.torch.parallel.plan import check_plan

            check_plan(name, config, num_ranks)
        return chosen

    check_folder(folder := locate(model, progress, choose))
    config = read_config(folder)
    while True:
        chosen = choose(config)
        if quantisation.precision(config):
            return Model(chosen, folder, name, fingerprint=fingerprint(folder, ""))
        usual: Dtype = _draft_dtype(chosen, config) if is_draft else "bf16"
        try:
            prepared = _run_on(chosen, folder, name, dtype or usual, progress)
            return replace(prepared, num_ranks=num_ranks)
        except UnconvertibleError:  # for its tokenizer or its tensors, of which a config is silent
            ranked.remove(chosen)
            if not ranked:
                raise


def prepare_target(
    model: str,
    local_draft: str,
    dtype: Dtype | None,
    progress: Progress,
    engine: EngineName | None,
    num_ranks: int = 1,
) -> Model:
    """As `prepare`, with what drafts on the verifier: "auto", "none", "mtp" or a MODEL."""
    prepare_it = partial(prepare, model, dtype, progress, engine=engine, num_ranks=num_ranks)
    if local_draft in (AUTO, "none"):
        target = prepare_it()
        return _with_mtp_if_possible(target) if local_draft == AUTO else target
    if local_draft == "mtp":
        target = prepare_it(has_head=True)
        if not has_mtp_layer(target.path):
            raise ModelError(
                f"{target.name} has no MTP layer of a kind that edgespec runs, which is Qwen3.5's. "
                "Leave --local-draft out, or name a head or a draft model."
            )
        return _with_head(target, target.path)
    folder = locate(local_draft, progress)
    if folder.is_dir() and head_kind(read_config(folder)):
        return _with_head(prepare_it(has_head=True), folder)
    draft = prepare(local_draft, None, progress, is_draft=True)
    return replace(prepare_it(), draft=draft)


def _draft_dtype(engine: EngineName, config: Config) -> Dtype:
    if engine == "cpu" and config.get("hidden_size", 0) >= _MIN_Q4_DRAFT_WIDTH:
        return "q4"
    return "bf16" if engine == "torch" else "q8"


def _with_head(target: Model, folder: Path) -> Model:
    check_head(folder, read_config(target.path))
    return replace(target, head=str(folder))


def _with_mtp_if_possible(target: Model) -> Model:
    try:
        if target.engine in HEAD_ENGINES and has_mtp_layer(target.path):
            return _with_head(target, target.path)
    except ModelError as error:
        logger.warning("Going on without the MTP layer of %s. %s", target.name, error)
    return target


def load(model: Model, capacity: Capacity, threads: int) -> Engine:
    """Load a prepared model, or raise `ModelError`."""
    try:
        return _load(model, capacity, threads)
    except ModelError:
        raise
    except Exception as error:  # a broken or mismatched library can raise anything
        raise ModelError(
            f"The {model.engine} engine did not start: {error!r}. "
            "If that points to a library, install edgespec again in a new environment."
        ) from error


def _load(model: Model, capacity: Capacity, threads: int) -> Engine:
    if model.engine == "cpu":
        from edgespec_engines.backends.cpu.engine import CpuEngine

        return CpuEngine(model, capacity, threads)

    if model.engine == "torch" and model.num_ranks > 1:
        from edgespec_engines.backends.torch.parallel.leader import Leader

        return Leader.load(model, capacity, threads)

    if model.engine == "torch":
        from edgespec_engines.backends.torch.engine import TorchEngine

        return TorchEngine.load(model, capacity, threads)

    if model.engine == "mlx":
        os.environ.setdefault("MLX_ENABLE_TF32", "0")  # or float32 would round like 16 bits
        # Importing mlx-lm would lower this process's hard limit on open files, for good.
        with patch("resource.setrlimit"):
            from edgespec_engines.backends.mlx.engine import MlxEngine

        return MlxEngine(model, capacity)

    from edgespec_engines.backends.llama.engine import LlamaEngine

    # llama.cpp logs through a Python callback, where a Ctrl-C on the main thread would be lost.
    with ThreadPoolExecutor(1) as loader:
        return loader.submit(LlamaEngine, model.path, capacity, threads, model.num_ranks).result()


def _run_on(engine: EngineName, folder: Path, name: str, dtype: Dtype, progress: Progress) -> Model:
    path = folder
    if engine == "llama":
        from edgespec_engines.backends.llama.converted import cached_gguf

        path = cached_gguf(folder, name, dtype, progress)
    # The engines agree on float weights, but each quantises in its own way.
    precision = dtype if dtype in ("f32", "bf16") else f"{dtype} on {engine}"
    return Model(engine, path, name, dtype, fingerprint(folder, precision))


def _check_machine(engine: EngineName | None, num_ranks: int) -> None:
    if engine == "llama":
        from edgespec_engines.backends.llama.split import choose_cards

        choose_cards(num_ranks)
    else:
        from edgespec_engines.backends.torch.parallel.group import check_machine

        check_machine(num_ranks)


def _check_bits(name: str, config: Config, dtype: Dtype | None) -> None:
    if dtype and quantisation.precision(config) not in (None, dtype):
        raise ModelError(f"{name} is quantised already, and not to {dtype}. Leave the dtype out.")


def _check_gguf(path: Path, dtype: Dtype | None) -> None:
    if missing := [part.name for part in parts_of(path) if not part.exists()]:
        raise ModelError(f"The model's part {missing[0]} is missing. Put it beside the others.")
    if dtype is not None:
        from edgespec_engines.backends.llama.convert import dtype_of

        if dtype_of(path) != dtype:
            raise ModelError(
                f"{path} is not in {dtype}, and a GGUF file keeps its own precision. "
                "Leave the dtype out."
            )
