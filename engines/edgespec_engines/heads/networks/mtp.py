"""Qwen3.5's multi-token prediction (MTP) layer, which lies in the model's own checkpoint."""

from edgespec_engines.heads.arrays import Array
from edgespec_engines.heads.checkpoint import Checkpoint
from edgespec_engines.heads.networks.attention import DecoderLayer
from edgespec_engines.heads.networks.base import StepwiseNetwork
from edgespec_engines.heads.networks.experts import Experts
from edgespec_engines.heads.networks.layers import RmsNorm
from edgespec_engines.heads.networks.shape import LayerShape
from edgespec_engines.models.config.architecture import Config

MTP_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text")
MTP_PREFIX = "mtp."


class Mtp(StepwiseNetwork):
    """A further attention layer of the target's own kind, which reads its last hidden state."""

    passes_on_normed = True

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        """`config` is the target's."""
        shape = LayerShape.read(config)._replace(has_head_norms=True, is_qwen3_5=True)
        self.arrays, self.shape = checkpoint.arrays, shape
        self.layer_ids = [config["num_hidden_layers"] - 1]
        self._embedding_norm = RmsNorm(checkpoint, "mtp.pre_fc_norm_embedding", shape)
        self._hidden_norm = RmsNorm(checkpoint, "mtp.pre_fc_norm_hidden", shape)
        self._fc = checkpoint.linear("mtp.fc", shape.width, 2 * shape.width)
        has_experts = config["model_type"] == "qwen3_5_moe_text"
        mlp = Experts(checkpoint, "mtp.layers.0.mlp", config) if has_experts else None
        self.layer = DecoderLayer(checkpoint, "mtp.layers.0", shape, mlp=mlp)
        self.norm = RmsNorm(checkpoint, "mtp.norm", shape)

    def read_target(self, features: Array) -> Array:
        return features

    def combine(self, hidden: Array, embedded: Array) -> tuple[Array, Array]:
        both = self._embedding_norm(embedded), self._hidden_norm(hidden)
        combined = self._fc(self.arrays.xp.concatenate(both, -1))
        return combined, self.layer.input_norm(combined)
