"""The sizes of a head's decoder layer, and of the target that a head is made for."""

from typing import NamedTuple, Self

from edgespec_engines.models.config import architecture, rope
from edgespec_engines.models.config.architecture import Config


class TargetShape(NamedTuple):
    """What must agree between a head and its target."""

    width: int
    vocab_size: int
    depth: int

    @classmethod
    def read(cls, config: Config) -> Self:
        return cls(config["hidden_size"], config["vocab_size"], architecture.num_layers(config))


class LayerShape(NamedTuple):
    """A Llama layer, with what Qwen3 and Qwen3.5 have added to it."""

    width: int
    inner_width: int
    """Of the MLP, unless experts take its place."""
    num_heads: int
    num_kv_heads: int
    head_size: int
    epsilon: float
    frequencies: rope.Frequencies
    has_bias: bool
    """In attention."""
    has_head_norms: bool = False
    """Qwen3 normalises each query and key."""
    is_qwen3_5: bool = False
    """That gates attention's output, and stores how far each of a norm's scales is from 1."""

    @classmethod
    def read(cls, config: Config) -> Self:
        """Raises `NotImplementedError` for a layer of another kind, with the reason."""
        settings, size = rope.read_rope(config), architecture.head_size(config)
        if settings["rope_type"] not in ("default", *rope.SCALINGS):
            raise NotImplementedError(f"it scales RoPE by the {settings['rope_type']!r} method")
        if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise NotImplementedError(f"its activation is {activation!r}, not SiLU")
        if "sliding_attention" in (config.get("layer_types") or ()):
            raise NotImplementedError("it has a sliding window")
        heads = config["num_attention_heads"], architecture.num_kv_heads(config)
        rotary_size = int(size * (settings["partial_rotary_factor"] or 1))
        if heads[0] % heads[1] or rotary_size % 2 or rotary_size > size:
            raise ValueError("its attention heads make no sense")
        return cls(
            config["hidden_size"],
            config.get("intermediate_size", 0),
            *heads,
            size,
            float(config.get("rms_norm_eps", 1e-6)),
            rope.frequencies(settings, rotary_size),
            bool(config.get("attention_bias")),
        )
