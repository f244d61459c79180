"""What a model's config.json asks for, and which engines implement it.

mlx-lm, llama.cpp and our kernel all pass over settings that they do not know, and would then run
another model without a word. So each setting that changes the arithmetic is listed here, with the
engines that follow it as transformers does. Every other engine refuses the model.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from edgespec_engines.models import architecture
from edgespec_engines.models.architecture import Config
from edgespec_engines.models.catalog import EngineName
from edgespec_protocols.errors import ModelError

# Other families may mix tokens outside attention, or keep their window in the mask that we replace.
# Either would be silently wrong, so a family is listed only once it is tested.
_DENSE = ("llama", "mistral", "qwen2", "qwen3")
_ALL_BUT_GPT2 = (*_DENSE, "mixtral", "qwen3_moe", "gemma2", "gemma3_text")
_SILU = ("silu", "swish")
FAMILIES: dict[EngineName, tuple[str, ...]] = {
    "cpu": _DENSE,
    "llama": ("llama", "mistral"),  # those that we convert; a GGUF file may be of any family
    "mlx": _ALL_BUT_GPT2,
    "torch": (*_ALL_BUT_GPT2, "gpt2"),
}


class _Trait(NamedTuple):
    """A setting that changes a model's arithmetic, and the engines that implement it."""

    description: str
    engines: Collection[EngineName] = ()


def why_unfit(engine: EngineName, config: Config) -> str | None:
    """Return why an engine cannot run a model folder. May raise `ModelError`."""
    if (family := config.get("model_type")) not in FAMILIES[engine]:
        return f"its architecture is {family!r}, not one of {', '.join(FAMILIES[engine])}"
    traits = [*_storage(config)]
    try:
        if family != "gpt2":  # which only transformers itself runs
            traits += [*_layers(config), *_rope(config), *_gemma(config)]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise ModelError(
            f"The model's config.json is damaged or incomplete ({error!r}). Check it."
        ) from None
    return next((one.description for one in traits if engine not in one.engines), None)


def _storage(config: Config) -> Iterator[_Trait]:
    if config.get("quantize_activations") or (
        config.get("quantization_config") and "quantization" not in config
    ):
        yield _Trait("it is already quantised, which may let requests in a pass change each other")
    if "quantization" in config:
        yield _Trait("it is in MLX's own format", ["mlx"])
    if config.get("model_file"):  # only mlx-lm reads this key, and would run the file
        yield _Trait("it needs code of its own", ["cpu", "llama", "torch"])


def _layers(config: Config) -> Iterator[_Trait]:
    family = config["model_type"]
    if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
        yield _Trait("it does not write left to right")
    if not family.startswith("gemma") and (name := config.get("hidden_act", "silu")) not in _SILU:
        yield _Trait(f"its activation is {name!r}, not SiLU", ["torch"])
    if any(architecture.windows(config)):
        yield _Trait("it has a sliding window", ["cpu", "mlx", "torch"])
    if config.get("attention_bias") and family.startswith(("qwen3", "gemma")):
        yield _Trait("its attention has biases", ["cpu", "torch"])
    width = architecture.head_size(config) * config["num_attention_heads"]
    if family in ("qwen2", "mixtral") and width != config["hidden_size"]:
        yield _Trait("its heads are not as wide together as its layers", ["cpu", "torch"])


def _rope(config: Config) -> Iterator[_Trait]:
    family = config["model_type"]
    if config.get("rope_traditional"):  # MLX's own key
        is_read = not family.startswith(("qwen3", "gemma3"))
        yield _Trait("its RoPE turns neighbours together", ["mlx"] if is_read else [])
    for layer_type in ("full_attention", "sliding_attention")[: 1 + (family == "gemma3_text")]:
        rope = architecture.read_rope(config, layer_type)
        kind = rope["rope_type"]
        if (config | rope).get("partial_rotary_factor") not in (None, 1):
            yield _Trait("its RoPE turns only a part of each head", ["torch"])
        if kind in ("dynamic", "longrope"):
            yield _Trait(f"under {kind} RoPE, the longest request in a pass would change others")
        elif kind != "default":
            engines: list[EngineName] = ["cpu", "llama", "torch"] if kind == "llama3" else ["torch"]
            if layer_type == "full_attention" and _mlx_scales(family, rope):
                engines.append("mlx")
            yield _Trait(f"it scales RoPE by the {kind!r} method, as configured here", engines)


def _mlx_scales(family: str, rope: Config) -> bool:
    is_tuned = any(map(rope.get, ("attention_factor", "mscale", "mscale_all_dim")))
    return (
        family not in ("mixtral", "qwen3_moe", "gemma2")
        and rope["rope_type"] in ("linear", "llama3", "yarn")
        and not is_tuned
        and rope.get("truncate") is not False
    )


def _gemma(config: Config) -> Iterator[_Trait]:
    """mlx-lm has these as the released models have them, whatever the config says."""
    if not (family := config["model_type"]).startswith("gemma"):
        return
    if (name := config.get("hidden_activation")) not in (None, "gelu_pytorch_tanh"):
        yield _Trait(f"its activation is {name!r}, not Gemma's GELU", ["torch"])
    is_capped = family == "gemma2"
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if bool(config.get(key, is_capped)) != is_capped:
            yield _Trait(f"its {key} is {config[key]}", ["torch"])
    if family == "gemma2" and not config.get("tie_word_embeddings", True):
        yield _Trait("it has an output layer of its own", ["torch"])
    if family == "gemma3_text" and not architecture.window_period(config):
        yield _Trait("its sliding layers follow no regular pattern", ["torch"])
