"""EAGLE-3 (arXiv 2503.01840): its config.json, and its network."""

from typing import NamedTuple, Self

import msgspec
import numpy as np

from edgespec_engines.heads.arrays import Array
from edgespec_engines.heads.networks.attention import DecoderLayer
from edgespec_engines.heads.networks.base import StepwiseNetwork
from edgespec_engines.heads.networks.layers import RmsNorm
from edgespec_engines.heads.networks.parameters import Parameters
from edgespec_engines.heads.networks.shape import LayerShape, TargetShape
from edgespec_engines.models.config.architecture import Config

LAYER_IDS_KEY = "eagle_aux_hidden_state_layer_ids"
_LATER_VARIANTS = ("norm_before_fc", "fc_norm", "norm_output", "parallel_drafting")


def usual_layer_ids(depth: int) -> list[int]:
    """The paper's code reads what goes into the layers 2, `depth // 2` and `depth - 3`."""
    return sorted(number - 1 for number in (2, depth // 2, depth - 3))


class Eagle3Config(NamedTuple):
    """The shape of an EAGLE-3 head, and what it reads of which target."""

    shape: LayerShape
    target: TargetShape
    layer_ids: list[int]
    draft_vocab_size: int
    norm_before_residual: bool

    @classmethod
    def read(cls, values: Config, target_depth: int) -> Self:
        """Raises as `LayerShape.read` does. Few heads say how deep their target is."""
        values = (values.get("transformer_layer_config") or {}) | values  # as speculators nests it
        if variant := next(filter(values.get, _LATER_VARIANTS), None):
            raise NotImplementedError(f"it is a later variant of EAGLE-3, with {variant}")
        if values.get("num_hidden_layers", 1) != 1:
            raise NotImplementedError("it has more than one layer")
        shape, depth = LayerShape.read(values), values.get("num_target_layers") or target_depth
        width, vocab_size = values.get("target_hidden_size") or shape.width, values["vocab_size"]
        return cls(
            shape,
            TargetShape(width, vocab_size, depth),
            _read_layer_ids(values) or usual_layer_ids(depth),
            values.get("draft_vocab_size") or vocab_size,
            bool(values.get("norm_before_residual")),
        )


def _read_layer_ids(values: Config) -> list[int]:
    """DeepSpec and SGLang name the layers whose outputs are read, and speculators the next ones."""
    nested = values.get("eagle_config") or {}
    outputs = values.get("target_layer_ids") or nested.get(LAYER_IDS_KEY)
    inputs = msgspec.convert(values.get(LAYER_IDS_KEY) or [], list[int])
    return msgspec.convert(outputs or [number - 1 for number in inputs], list[int])


class Eagle3(StepwiseNetwork):
    """A Llama layer whose attention reads the token's embedding beside the hidden state."""

    passes_on_normed = False

    def __init__(self, parameters: Parameters, config: Eagle3Config) -> None:
        name = "layers.0" if parameters.has("layers.0.hidden_norm.weight") else "midlayer"
        has_head_norms = parameters.has(f"{name}.self_attn.q_norm.weight")
        shape = config.shape._replace(has_head_norms=has_head_norms)
        width, (target_width, vocab_size, _) = shape.width, config.target
        self.arrays, self.shape, self.layer_ids = parameters.arrays, shape, config.layer_ids
        self._norm_before_residual = config.norm_before_residual
        self._fc = parameters.linear("fc", width, len(self.layer_ids) * target_width)
        self.layer = DecoderLayer(parameters, name, shape, num_inputs=2 * width)
        self._hidden_norm = RmsNorm(parameters, f"{name}.hidden_norm", shape)
        self.norm = RmsNorm(parameters, "norm", shape)
        if parameters.has("embed_tokens.weight") or width != target_width:
            self.embed_tokens = parameters.embedding("embed_tokens", vocab_size, width)
        count = config.draft_vocab_size
        if parameters.has("lm_head.weight") or (count, width) != (vocab_size, target_width):
            self.lm_head = parameters.linear("lm_head", count, width)
        if count != vocab_size:  # `d2t` has how far each token's id is from its place
            self.draft_tokens = np.arange(count) + parameters.integers("d2t", count)

    def read_target(self, features: Array) -> Array:
        return self._fc(features)

    def combine(self, hidden: Array, embedded: Array) -> tuple[Array, Array]:
        normed = self._hidden_norm(hidden)
        inputs = self.arrays.xp.concatenate((self.layer.input_norm(embedded), normed), -1)
        return normed if self._norm_before_residual else hidden, inputs
