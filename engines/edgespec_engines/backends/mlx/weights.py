"""Loading a model with mlx-lm, in the precision that is asked for."""

import re
from typing import Any

import mlx.core as mx
from mlx.nn.layers.quantized import quantize
from mlx.utils import tree_map_with_path
from mlx_lm.utils import _get_classes, load_model

from edgespec_engines.backends.mlx import settings
from edgespec_engines.models.config.architecture import Config
from edgespec_engines.models.files import Model
from edgespec_engines.models.weights import Weights

_BITS = {"q8": 8, "q4": 4}
_GROUP_SIZE = 64
_FIRST_EXPERT = re.compile(r"(.*)\.experts\.0\.(\w+\.weight)")


def load_module(model: Model, config: Config) -> Any:
    module: Any
    overrides = settings.overrides(config, has_output_layer="lm_head.weight" in Weights(model.path))
    module, _ = load_model(model.path, True, model_config=overrides, get_model_classes=_classes)
    if model.dtype:  # else it is quantised already
        _cast(module, mx.float32 if model.dtype == "f32" else mx.bfloat16)
    if model.dtype in _BITS:
        quantize(module, _GROUP_SIZE, _BITS[model.dtype], class_predicate=_can_quantize)
    mx.eval(module.parameters())
    return module


def _cast(module: Any, dtype: mx.Dtype) -> None:
    """A family may keep some parameters in float32, such as the biases that choose experts."""
    may_round = getattr(module, "cast_predicate", None) or (lambda _path: True)

    def cast(path: str, array: mx.array) -> mx.array:
        if not mx.issubdtype(array.dtype, mx.floating):
            return array
        return array.astype(dtype if may_round(path) else mx.float32)

    module.update(tree_map_with_path(cast, module.parameters()))


def _classes(config: Config) -> tuple[Any, Any]:
    """mlx-lm reads some experts only as they were released, not as transformers saves them."""
    own, arguments = _get_classes(config)
    convert = {"gpt_oss": _turn_experts, "qwen3_5_moe": _stack_experts}.get(config["model_type"])
    if convert is None:
        return own, arguments

    def sanitize(module: Any, weights: dict[str, mx.array]) -> Any:
        return own.sanitize(module, convert(weights))

    return type(own.__name__, (own,), {"sanitize": sanitize}), arguments


def _turn_experts(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        weights[f"{name}.weight"] = weights.pop(name).swapaxes(1, 2)
    return weights


def _stack_experts(weights: dict[str, mx.array]) -> dict[str, mx.array]:
    for first in filter(None, map(_FIRST_EXPERT.fullmatch, list(weights))):
        layer, matrix = first.groups()
        experts: list[mx.array] = []
        while (name := f"{layer}.experts.{len(experts)}.{matrix}") in weights:
            experts.append(weights.pop(name))
        weights[f"{layer}.switch_mlp.{matrix}"] = mx.stack(experts)
    return weights


def _can_quantize(_path: str, module: Any) -> bool:
    return hasattr(module, "to_quantized") and module.weight.shape[-1] % _GROUP_SIZE == 0
