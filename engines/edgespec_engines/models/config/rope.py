"""RoPE's settings in a config.json, and the frequencies that transformers takes from them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.models.config import DELTA_FAMILIES
from edgespec_protocols.errors import ModelError

Config = dict[str, Any]

SCALINGS = ("linear", "llama3", "yarn", "longrope")
"""Those that `frequencies` knows."""

_USUAL_THETAS = {"mixtral": 1e6, "gemma3_text": 1e6, "lfm2": 1e6, "smollm3": 2e6, "gpt_oss": 1.5e5}
_USUAL_SHARES = dict.fromkeys(DELTA_FAMILIES, 0.25)
_USUAL_SHARES |= dict.fromkeys(("glm", "glm4", "glm4_moe"), 0.5)


class Frequencies(NamedTuple):
    """The angle per position of each pair that RoPE turns, and what it scales those pairs by."""

    angles: NDArray[np.float64]
    factor: float = 1.0


def has_rope_by_layer_type(config: Config) -> bool:
    """Return whether layers with a window have other settings than those without."""
    newer = config.get("rope_parameters") or {}
    return config.get("model_type") == "gemma3_text" or "full_attention" in newer


def read_rope(config: Config, layer_type: str = "full_attention") -> Config:
    """Both spellings as one. Where a config has both, they combine as they do in transformers."""
    family = config.get("model_type", "")
    newer: Config = config.get("rope_parameters") or {}
    older = (config.get("rope_scaling") or {}) if layer_type == "full_attention" else {}
    if not (isinstance(newer, dict) and isinstance(older, dict)):
        raise ModelError("The model's config.json has RoPE settings that are no object. Check it.")
    if has_rope_by_layer_type(config):
        rope: Config = {**(newer.get(layer_type) or {"rope_type": "default"}), **older}
    else:
        rope = dict(older or newer)
        if length := config.get("original_max_position_embeddings"):
            rope["original_max_position_embeddings"] = length
    rope["rope_type"] = rope.get("rope_type") or rope.get("type", "default")
    rope.pop("type", None)  # mlx-lm would prefer it
    if rope["rope_type"] == "su" or (family, rope["rope_type"]) == ("phi3", "yarn"):
        rope["rope_type"] = "longrope"  # as Phi-3 first called it
    if layer_type == "sliding_attention":
        rope.setdefault("rope_theta", config.get("rope_local_base_freq", 1e4))
    rope.setdefault("rope_theta", config.get("rope_theta", _USUAL_THETAS.get(family, 1e4)))
    share = config.get("partial_rotary_factor") or _USUAL_SHARES.get(family, 1.0)
    rope.setdefault("partial_rotary_factor", share)
    longest: Any = config.get("max_position_embeddings")
    original = rope.setdefault("original_max_position_embeddings", longest)
    if rope["rope_type"] in ("yarn", "longrope") and rope.get("factor") is None:
        rope["factor"] = longest / original
    return rope


def frequencies(rope: Config, size: int) -> Frequencies:
    """`size` is the part of a head that turns."""
    plain = float(rope["rope_theta"]) ** -(np.arange(0, size, 2) / size)
    kind, original = rope["rope_type"], rope["original_max_position_embeddings"]
    if kind == "default":
        return Frequencies(plain)
    assert kind in SCALINGS
    factor, given = rope["factor"], rope.get("attention_factor")
    if kind == "longrope":
        # transformers switches factors once a pass has a long position, which would let one request
        # change another. As in mlx-lm, the long ones hold from the start.
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        return Frequencies(plain / rope["long_factor"], given or usual)
    # Slow waves are stretched by the whole factor. Llama 3 and YaRN leave fast ones as they are.
    stretched: NDArray[np.float64] | float = 1.0
    if kind == "llama3":
        turns = original * plain / (2 * math.pi)
        stretched = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1, 0])
    elif kind == "yarn":
        stretched = _yarn_ramp(rope, size)
    angles = plain * (1 - stretched + stretched / factor)
    return Frequencies(angles, (given or _yarn_factor(rope)) if kind == "yarn" else 1.0)


def _yarn_ramp(rope: Config, size: int) -> NDArray[np.float64]:
    def pair_with(turns: float) -> float:
        """The one that turns so often within the original context."""
        wavelength = rope["original_max_position_embeddings"] / turns
        return size / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low, high = pair_with(rope.get("beta_fast") or 32), pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    return np.clip((np.arange(size // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_factor(rope: Config) -> float:
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
