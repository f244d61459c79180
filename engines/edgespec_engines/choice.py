"""Which engine runs a model folder, when the user names none."""

import os
import platform
import shutil
import sys
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from edgespec_engines.catalog import Dtype, EngineName
from edgespec_engines.mlx.settings import why_unfit

_PACKAGES = {"torch": ("torch", "transformers", "accelerate"), "mlx": ("mlx", "mlx_lm")}


def why_not(engine: EngineName, dtype: Dtype | None, *, is_gguf: bool) -> str | None:
    """Return what rules an engine out, as far as that is known before a download."""
    if engine == "llama":
        return None
    if not all(map(find_spec, _PACKAGES[engine])):
        return f"The {engine} engine is not installed. Install edgespec's `{engine}` extra."
    if is_gguf:
        return f"The {engine} engine runs safetensors, not GGUF. Use the llama engine."
    if engine == "torch" and dtype == "q4":
        return "The torch engine runs f32, bf16 or q8. Use the llama engine."
    return None


def rank_engines(
    config: dict[str, Any], dtype: Dtype | None, *, is_draft: bool
) -> list[EngineName]:
    """Return the installed engines, best first. `llama` may still find that it cannot convert."""
    if "quantization" in config:  # MLX's own format
        return ["mlx"]
    ranked: list[EngineName] = ["llama", "torch"]
    if sys.platform == "darwin" and platform.machine() == "arm64" and not why_unfit(config):
        ranked.insert(0, "mlx")
    # A draft model is small, so torch's Python would be most of its step, and torch of its memory.
    elif not is_draft and not why_not("torch", dtype, is_gguf=False) and _is_torch_faster(dtype):
        ranked.reverse()
    return [engine for engine in ranked if not why_not(engine, dtype, is_gguf=False)]


def _is_torch_faster(dtype: Dtype | None) -> bool:
    """Decide without importing torch, which the device's process has no other use for."""
    from edgespec_engines.llama.native import has_cuda, has_gpu

    if has_gpu():
        is_cuda_build = sys.platform == "linux" and not version("torch").endswith("+cpu")
        return has_cuda() and is_cuda_build and dtype != "q8"
    return bool(os.environ.get("CXX") or shutil.which("c++"))  # which builds the CPU kernel
