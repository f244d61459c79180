"""The families that an engine runs: those that we have tested, and those that its library has."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgespec_engines.machine.installed import is_installed
from edgespec_engines.models.catalog import EngineName
from edgespec_engines.models.config.architecture import Config

_ON_CPU = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "qwen3_5_text")
_ON_MLX = (
    *_ON_CPU,
    *(
        "mixtral",
        "ministral",
        "ministral3",
        "qwen3_moe",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "gpt_oss",
    ),
    *("phi3", "glm4", "glm4_moe", "granite", "deepseek_v3"),
    *("qwen3_5_moe_text", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid"),
)
FAMILIES: dict[EngineName, tuple[str, ...]] = {
    "cpu": _ON_CPU,
    "llama": ("llama", "mistral"),  # those that we convert; a GGUF file may be of any family
    "mlx": _ON_MLX,
    "torch": (*_ON_MLX, "gpt2"),
}
"""The tested ones, by the `model_type` of their language model. Others must pass `probe.py`."""
_WRAPPERS = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")
_OTHER_SCAN = "its recurrent layers are neither Gated DeltaNet nor Mamba-2"


def is_tested(engine: EngineName, config: Config) -> bool:
    return config.get("model_type") in FAMILIES[engine] and config["wrapper"] in (None, *_WRAPPERS)


def why_unknown(engine: EngineName, config: Config) -> str | None:
    """Return why an engine cannot even try a family. One that is not installed might."""
    family = config.get("model_type")
    if is_tested(engine, config):
        return None
    if engine in ("cpu", "llama") or not isinstance(family, str):
        named = config["wrapper"] or family
        return f"its architecture is {named!r}, not one of {', '.join(FAMILIES[engine])}"
    if "mamba_dt_rank" in config:  # Mamba-1, in a family that may list no layer types
        return _OTHER_SCAN
    if not is_installed(engine):
        return None
    if engine == "mlx":
        return _why_not_mlx_lm(config["wrapper"] or family)
    return _why_not_transformers(family, config)


def _why_not_transformers(family: str, config: Config) -> str | None:
    import transformers

    from edgespec_engines.backends.torch.hooks import RECURRENCES

    configs, models = transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config["wrapper"] and config["wrapper"] not in configs:
        return f"transformers {transformers.__version__} does not know {config['wrapper']!r}"
    if family not in configs or configs[family] not in models:
        return (
            f"transformers {transformers.__version__} has no language model of the type {family!r}"
        )
    model: Any = models[configs[family]]
    if not model._can_set_attn_implementation():
        return f"its architecture is {family!r}, whose layers transformers does not let us replace"
    kinds, module = set(config.get("layer_types") or ()), import_module(model.__module__)
    if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return f"its architecture is {family!r}, which has no attention layer of the usual kind"
    scans = [name for name in RECURRENCES if "conv" not in name and hasattr(module, name)]
    if kinds & {"linear_attention", "mamba", "hybrid"} and not scans:
        return _OTHER_SCAN
    return None


def _why_not_mlx_lm(family: str) -> str | None:
    """Looks at its files, since importing it has side effects."""
    spec = find_spec("mlx_lm")
    assert spec is not None
    known = {path.stem for path in Path(str(spec.origin)).with_name("models").iterdir()}
    return None if family in known else f"mlx-lm has no model of the type {family!r}"
