"""Which engine runs a model folder. Its config.json is enough, so this comes before a download."""

import platform
import sys
from collections.abc import Collection
from typing import get_args

from edgespec_engines.backends.cpu.kernel import load_kernel
from edgespec_engines.machine import gpu
from edgespec_engines.machine.installed import is_installed, require
from edgespec_engines.models.catalog import Dtype, EngineName
from edgespec_engines.models.config import quantisation
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.families import FAMILIES, is_tested
from edgespec_engines.models.config.traits import find_obstacle
from edgespec_engines.models.files import Progress
from edgespec_protocols.errors import ModelError

HEAD_ENGINES = ("cpu", "torch")
"""Those that show a draft head the target's hidden states."""

_WITH_Q4 = ("cpu", "llama", "mlx")


def check_named(engine: EngineName, dtype: Dtype | None, *, is_gguf: bool) -> None:
    """Raise `ModelError` if the user's choice is ruled out for any model of this form."""
    if is_gguf and engine != "llama":
        raise ModelError(f"The {engine} engine runs safetensors, not GGUF. Use the llama engine.")
    if dtype == "q4" and engine not in _WITH_Q4:
        raise ModelError(f"The {engine} engine has no q4. Use the cpu or the llama engine.")


def check_head_can_run(engine: EngineName | None, *, is_gguf: bool) -> None:
    """Raise `ModelError` if the user's choices leave no engine that runs a draft head."""
    for is_ruled_out, remedy in (
        (is_gguf, "Use the model's safetensors, not GGUF."),
        (engine not in (None, *HEAD_ENGINES), "Leave --engine out."),
    ):
        if is_ruled_out:
            raise ModelError(f"A draft head runs on the cpu or the torch engine only. {remedy}")


def check_can_split(
    engine: EngineName | None, dtype: Dtype | None, *, is_gguf: bool, is_launched: bool
) -> None:
    """Raise `ModelError` if the user's choices leave no engine that splits a model's tensors."""
    if is_gguf or engine == "llama":
        if is_launched:
            raise ModelError(
                "llama.cpp splits a model within one process. Start it without torchrun."
            )
    elif engine not in (None, "torch"):
        raise ModelError(
            f"The {engine} engine cannot split a model. Leave out --engine or --tensor-parallel."
        )
    elif dtype not in (None, "f32", "bf16"):
        raise ModelError(
            f"The torch engine splits f32 and bf16 weights, not {dtype}. "
            "Use one of those, or on cards --engine llama."
        )


def rank_engines(dtype: Dtype | None, *, is_draft: bool) -> list[EngineName]:
    """Return the engines that have this precision, the fastest on this machine first."""
    ranked: list[EngineName]
    if is_apple_silicon():
        ranked = ["mlx", "llama", "torch", "cpu"]
    # A draft model is small, so torch's Python would be most of its pass.
    elif not is_draft and dtype != "q8" and gpu.torch_has_one():
        ranked = ["torch", "llama", "cpu"]
    elif gpu.llama_has_one():
        ranked = ["llama", "torch", "cpu"]
    else:
        ranked = ["cpu", "llama", "torch"]
    return [engine for engine in ranked if dtype != "q4" or engine in _WITH_Q4]


def choose_engine(
    name: str, config: Config, ranked: Collection[EngineName], progress: Progress
) -> EngineName:
    """Return the first engine that runs the model here, or raise `ModelError` with the remedy."""
    problems = []
    tested_first = sorted(ranked, key=lambda engine: not is_tested(engine, config))
    for engine in (one for one in tested_first if not find_obstacle(one, config)):
        try:
            require(engine, name)
            if engine == "cpu":
                load_kernel(progress)
            quantisation.require_loader(config, name)
        except ModelError as error:
            problems.append(error)
        else:
            return engine
    raise problems[0] if problems else _refusal(name, config, ranked)


def _refusal(name: str, config: Config, ranked: Collection[EngineName]) -> ModelError:
    widest = next((one for one in ("torch", "mlx") if one in ranked), next(iter(ranked)))
    obstacle = find_obstacle(widest, config)
    assert obstacle is not None
    remedy = obstacle.remedy
    others = sorted(get_args(EngineName), key=lambda engine: not is_tested(engine, config))
    if other := next((one for one in others if not find_obstacle(one, config)), None):
        remedy = f"Use the {other} engine{'' if len(ranked) == 1 else ', and leave the dtype out'}."
    subject = f"The {widest} engine cannot run" if other or len(ranked) == 1 else "No engine runs"
    return ModelError(f"{subject} the safetensors of {name}: {obstacle.description}. {remedy}")


def is_apple_silicon() -> bool:
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


def can_run(family: str) -> bool:
    """Return whether an installed engine runs the safetensors of a family's usual models."""
    ranked = rank_engines(None, is_draft=True)
    return any(is_installed(engine) and family in FAMILIES[engine] for engine in ranked)
