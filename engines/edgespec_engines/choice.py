"""Which engine runs a model folder, when the user names none."""

import os
import platform
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from edgespec_engines.architecture import Config
from edgespec_engines.catalog import Dtype, EngineName
from edgespec_engines.cpu import settings as cpu_settings
from edgespec_engines.cpu.kernel import load_kernel
from edgespec_engines.mlx import settings as mlx_settings

_PACKAGES = {"torch": ("torch", "transformers", "accelerate"), "mlx": ("mlx", "mlx_lm")}
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL


def why_not(engine: EngineName, dtype: Dtype | None, *, is_gguf: bool) -> str | None:
    """Return what rules an engine out, as far as that is known before a download."""
    if engine == "llama":
        return None
    if not all(map(find_spec, _PACKAGES.get(engine, ()))):
        return f"The {engine} engine is not installed. Install edgespec's `{engine}` extra."
    if is_gguf:
        return f"The {engine} engine runs safetensors, not GGUF. Use the llama engine."
    if engine != "mlx" and dtype == "q4":
        return f"The {engine} engine runs f32, bf16 or q8. Use the llama engine."
    if engine == "cpu":
        try:
            load_kernel()
        except OSError as error:
            return (
                f"Could not build the CPU kernel ({error}). "
                "Install a C++ compiler with OpenMP, or use the llama engine."
            )
    return None


def why_unfit(engine: EngineName, config: Config) -> str | None:
    """Return what rules an engine out for a model. The other two find that out as they load it."""
    if engine == "cpu":
        return cpu_settings.why_unfit(config)
    return mlx_settings.why_unfit(config) if engine == "mlx" else None


def rank_engines(config: Config, dtype: Dtype | None, *, is_draft: bool) -> list[EngineName]:
    """Return the installed engines, best first. `llama` may still find that it cannot convert."""
    from edgespec_engines.llama.native import has_gpu

    if "quantization" in config:  # MLX's own format
        return ["mlx"]
    ranked: list[EngineName] = ["llama", "torch"]
    if sys.platform == "darwin" and platform.machine() == "arm64":
        ranked.insert(0, "mlx")
    elif not is_draft and dtype != "q8" and _torch_has_gpu():
        ranked.reverse()
    elif not has_gpu() and not why_not("cpu", dtype, is_gguf=False):
        # A draft model is small, so torch's Python would be most of its step. Elsewhere than on
        # x86, llama.cpp has int8 instructions that our kernel lacks.
        if not is_draft:
            ranked = ["cpu", "torch", "llama"]
        elif platform.machine() == "x86_64":
            ranked.insert(0, "cpu")
    return [
        engine
        for engine in ranked
        if not (why_not(engine, dtype, is_gguf=False) or why_unfit(engine, config))
    ]


def _torch_has_gpu() -> bool:
    """Decide without importing torch, which the device's process has no other use for."""
    if not ((spec := find_spec("torch")) and spec.origin):
        return False
    facts = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    is_built_for_one = re.search(r"^(cuda|hip)\b.*= *['\"]", facts, re.MULTILINE)
    has_driver = shutil.which("nvidia-smi") or any(map(os.path.exists, _GPU_DEVICES))
    return bool(is_built_for_one and has_driver)
