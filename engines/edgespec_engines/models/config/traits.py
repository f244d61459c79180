"""What a model's config.json asks for, and which engines implement it.

mlx-lm, llama.cpp and our kernel all pass over settings that they do not know, and would then run
another model without a word. So each setting that changes the arithmetic is listed here, with the
engines that follow it as transformers does. Every other engine refuses the model.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from edgespec_engines.models.catalog import EngineName
from edgespec_engines.models.config import DELTA_FAMILIES, architecture, families, quantisation
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.config.mlx_limits import why_not_mlx
from edgespec_engines.models.config.rope import SCALINGS, has_rope_by_layer_type, read_rope
from edgespec_protocols.errors import ModelError

TRY_GGUF = "If there is a GGUF file of it, use that: on the hub it is OWNER/NAME:QUANT."

_SILU = ("silu", "swish")
_PARTLY_ROTATING = (*DELTA_FAMILIES, "phi3", "glm4", "glm4_moe", "gemma4_text")
_LAYER_TYPES = (
    *("full_attention", "attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "mamba", "hybrid", "conv", "mlp", "moe"),
)


class Trait(NamedTuple):
    """A setting that changes a model's arithmetic, and the engines that implement it."""

    description: str
    engines: Collection[EngineName] = ()
    remedy: str = TRY_GGUF
    """For when none of them does."""


def find_obstacle(engine: EngineName, config: Config) -> Trait | None:
    """Return what keeps an engine from running a language model. May raise `ModelError`."""
    if reason := families.why_unknown(engine, config):
        return Trait(reason)
    try:
        traits = [*_storage(config), *_beyond_a_probe(config)]
        if engine != "torch":  # which runs transformers' own code
            traits += [*_layers(config), *_rope(config)]
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        if engine == "mlx" and not families.is_tested(engine, config):
            return Trait("its config.json describes its layers in words of its own")
        raise ModelError(
            f"The model's config.json is damaged or incomplete ({error!r}). Check it."
        ) from None
    return next((one for one in traits if engine not in one.engines), None)


def _storage(config: Config) -> Iterator[Trait]:
    remedy = "Use its original weights, or a form of it in which only the weights are quantised."
    if config.get("quantize_activations"):
        yield Trait("it quantises activations in a way that we have not tested", remedy=remedy)
    if method := quantisation.method(config):
        reason = quantisation.why_inexact(config)
        # MXFP4 is how gpt-oss comes, and one of MLX's own formats.
        engines: list[EngineName] = ["torch", "mlx"] if method == "mxfp4" else ["torch"]
        yield Trait(reason or f"it is quantised by {method}", [] if reason else engines, remedy)
    if "quantization" in config:
        yield Trait("it is in MLX's own format", ["mlx"])
    if config["wrapper"]:
        yield Trait("it is multimodal", ["cpu", "mlx", "torch"])
    if config.get("model_file"):  # only mlx-lm reads this key, and would run the file
        yield Trait("it needs code of its own", ["cpu", "llama", "torch"])


def _beyond_a_probe(config: Config) -> Iterator[Trait]:
    """What may only show far into a sequence, or beside another."""
    # Gemma 4 says "vision" if only the tokens of an image see each other.
    looks_ahead = config.get("use_bidirectional_attention") not in (None, False, "vision")
    if looks_ahead or config.get("is_causal") is False or config.get("is_encoder_decoder"):
        yield Trait("it does not write left to right", remedy="Use a decoder-only model.")
    for kind in config.get("layer_types") or ():
        if kind not in _LAYER_TYPES:
            yield Trait(f"it has layers of the type {kind!r}")
    for layer_type in ("full_attention", "sliding_attention"):
        if "dynamic" in (rope := read_rope(config, layer_type))["rope_type"]:
            remedy = (
                "Take that scaling out of a copy of its config.json. Within the model's "
                "max_position_embeddings, it makes no difference."
            )
            yield Trait(
                "under dynamic RoPE, the longest request in a pass would change others",
                remedy=TRY_GGUF if "alpha" in rope else remedy,  # which applies at any length
            )


def _layers(config: Config) -> Iterator[Trait]:
    family, windows = config["model_type"], architecture.windows(config)
    has_own_activation = family.startswith(("gemma", "nemotron_h"))
    is_tested = families.is_tested("mlx", config)
    name = config.get("hidden_act", "silu")
    if is_tested and not has_own_activation and name not in _SILU:
        yield Trait(f"its activation is {name!r}, not SiLU")
    if windows is None:
        yield Trait("its config.json does not say which layers have what window")
    elif any(windows):
        yield Trait("it has a sliding window", ["cpu", "mlx"])
    if config.get("attention_chunk_size") or config.get("index_topk"):
        yield Trait("its attention changes further into a sequence")
    if reason := why_not_mlx(config):
        yield Trait(reason, ["cpu", "llama"])


def _rope(config: Config) -> Iterator[Trait]:
    family = config["model_type"]
    if config.get("rope_traditional"):  # MLX's own key
        is_read = not family.startswith(("qwen3", "gemma3"))
        yield Trait("its RoPE turns neighbours together", ["mlx"] if is_read else [])
    for layer_type in ("full_attention", "sliding_attention")[: 1 + has_rope_by_layer_type(config)]:
        rope = read_rope(config, layer_type)
        kind = rope["rope_type"]
        if rope["partial_rotary_factor"] not in (None, 1) and family not in _PARTLY_ROTATING:
            yield Trait("its RoPE turns only a part of each head")
        if kind != "default" and (family, kind) != ("gemma4_text", "proportional"):
            engines: list[EngineName] = ["cpu", "mlx"] if kind in SCALINGS else []
            engines += ["llama"] if kind == "llama3" else []
            yield Trait(f"it scales RoPE by the {kind!r} method", engines)
