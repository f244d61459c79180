"""Which models the kernel's pass is written for. This module stays light, so choosing is quick."""

from edgespec_engines.architecture import Config, read_rope

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def why_unfit(config: Config) -> str | None:
    if (family := config.get("model_type")) not in FAMILIES:
        return f"its architecture is {family!r}, not one of {', '.join(FAMILIES)}"
    if config.get("hidden_act", "silu") != "silu" or config.get("quantization_config"):
        return "it is already quantised, or its activation is not SiLU"
    rope = read_rope(config)
    if rope["rope_type"] not in ("default", "llama3"):
        return f"it scales RoPE by the {rope['rope_type']!r} method"
    if (config | rope).get("partial_rotary_factor", 1) != 1:
        return "its RoPE turns only a part of each head"
    return None
