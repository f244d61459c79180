"""Checkpoints that are quantised already. The torch engine leaves them to transformers' loaders.

Rounding weights is harmless to exactness, and so is rounding each token's activations by a scale
that is fixed, or its own. A scale taken from all rows of a pass would let a draft change the reply.
"""

import json
import re
from importlib.util import find_spec

from edgespec_engines.machine.installed import pip_install
from edgespec_engines.models.config.architecture import Config
from edgespec_protocols.errors import ModelError

_LOADERS = {
    "fp8": (),
    "mxfp4": (),
    "compressed-tensors": ("compressed-tensors",),
    "awq": ("gptqmodel",),
    "gptq": ("gptqmodel", "optimum"),
}
"""The methods that we run, and the packages with which transformers loads each."""
_OWN_SCALES = ("token", "group", "tensor_group")  # a group is a part of one token's row
_SHARED_SCALE = "it scales activations by all tokens of a pass, so a draft could change the reply"
# In names, and in patterns for names, whose dots may be escaped.
_RENAMES = (
    (r"language_model\\*\.(?=lm_head)", ""),
    (r"model\\*\.language_model|language_model(\\*\.model)?", "model"),
)


def method(config: Config) -> str | None:
    """Return the method of a checkpoint that is quantised for transformers, and not for MLX."""
    settings = config.get("quantization_config")
    if not settings or "quantization" in config:
        return None
    return str(settings.get("quant_method", "an unnamed method")).lower()


def precision(config: Config) -> str | None:
    """Return that of a checkpoint which is quantised already: its method, or MLX's bits."""
    return f"q{config['quantization'].get('bits')}" if "quantization" in config else method(config)


def why_inexact(config: Config) -> str | None:
    """Return why such a checkpoint cannot be run exactly."""
    name, settings = method(config), config["quantization_config"]
    if name not in _LOADERS:
        return f"it is quantised by {name}, not by one of {', '.join(_LOADERS)}"
    if name == "fp8":
        is_dynamic = str(settings.get("activation_scheme", "dynamic")).lower() == "dynamic"
        return _SHARED_SCALE if is_dynamic and not settings.get("weight_block_size") else None
    groups = (settings.get("config_groups") or {}).values()
    schemes = [
        group.get(side) for group in groups for side in ("input_activations", "output_activations")
    ]
    for scheme in filter(None, [*schemes, settings.get("kv_cache_scheme")]):
        if scheme.get("dynamic") and scheme.get("strategy") not in _OWN_SCALES:
            return _SHARED_SCALE
    return None


def require_loader(config: Config, name: str) -> None:
    """Raise `ModelError` if transformers lacks a package that it needs for a checkpoint."""
    packages = _LOADERS.get(method(config) or "", ())
    if missing := [one for one in packages if not find_spec(one.replace("-", "_"))]:
        raise ModelError(
            f"{name} is quantised by {method(config)}, which needs {' and '.join(missing)}. "
            f"Install that with: {pip_install(*missing)}"
        )


def for_language_model(settings: Config) -> Config:
    """Return the settings with the names that layers have without a vision tower beside them."""
    text = json.dumps(settings)
    for pattern, replacement in _RENAMES:
        text = re.sub(pattern, replacement, text)
    return dict(json.loads(text))
