"""DSpark (arXiv 2607.05147) and DFlash: their config.json, and their network."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta
from numpy.typing import ArrayLike

from edgespec_engines.heads.arrays import Array
from edgespec_engines.heads.networks.attention import Context, DecoderLayer, Rope
from edgespec_engines.heads.networks.base import HeadNetwork
from edgespec_engines.heads.networks.layers import RmsNorm
from edgespec_engines.heads.networks.parameters import Parameters
from edgespec_engines.heads.networks.shape import LayerShape, TargetShape
from edgespec_engines.models.config.architecture import Config


class DSparkConfig(msgspec.Struct, kw_only=True):
    """A Qwen3 backbone's config, with some more keys."""

    shape: Any
    """A `LayerShape`."""
    vocab_size: int
    num_hidden_layers: Annotated[int, Meta(ge=1)]
    block_size: Annotated[int, Meta(ge=2, le=64)]
    layer_ids: Annotated[list[int], Meta(min_length=1)] = msgspec.field(name="target_layer_ids")
    mask_token_id: Annotated[int, Meta(ge=0)]
    num_target_layers: int
    markov_rank: Annotated[int, Meta(ge=0)] = 0
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    sample_from_anchor: bool = True
    """Whether the anchor's own row guesses the next token. If not, each mask guesses itself."""

    # The rest is ours.
    draft_vocab_size: Annotated[int, Meta(ge=1)] | None = None
    confidence_temperatures: list[Annotated[float, Meta(gt=0)]] = []
    """From Sequential Temperature Scaling, by depth."""

    @classmethod
    def read(cls, values: Config, target_depth: int) -> Self:
        """Raises as `LayerShape.read` does."""
        values = values | {"num_target_layers": values.get("num_target_layers") or target_depth}
        if isinstance(nested := values.get("dflash_config"), dict):  # the original DFlash's layout
            values |= nested
            values.setdefault("sample_from_anchor", "markov_rank" in values)
        if "edgespec_format_version" not in values:  # others use this key, for other tensors
            values.pop("draft_vocab_size", None)
        if values.get("model_type") != "qwen3":
            raise NotImplementedError("its layers are not Qwen3's")
        if values.get("markov_head_type", "vanilla") != "vanilla":
            raise NotImplementedError("its Markov head is not the vanilla one")
        shape = LayerShape.read(values)._replace(has_head_norms=True)
        config = msgspec.convert(values | {"shape": shape}, cls)
        if config.mask_token_id >= config.vocab_size:
            raise ValueError(f"its vocabulary has no token {config.mask_token_id}")
        return config

    @property
    def target(self) -> TargetShape:
        return TargetShape(self.shape.width, self.vocab_size, self.num_target_layers)

    @property
    def depth(self) -> int:
        """How many tokens a block guesses."""
        return self.block_size - (not self.sample_from_anchor)


class DSpark(HeadNetwork):
    """A few layers that guess a block of tokens at once, and heads that refine and rate them.

    A block is its *anchor*, which is the last token that is known, and then mask tokens.
    """

    def __init__(self, parameters: Parameters, config: DSparkConfig) -> None:
        shape, rank = config.shape, config.markov_rank
        width, num_outputs = shape.width, config.draft_vocab_size or config.vocab_size
        self.arrays, self.shape, self.config = parameters.arrays, shape, config
        self.layer_ids, self.num_layers = config.layer_ids, config.num_hidden_layers
        self._fc = parameters.linear("fc", width, len(self.layer_ids) * width)
        self._hidden_norm = RmsNorm(parameters, "hidden_norm", shape)
        self._norm = RmsNorm(parameters, "norm", shape)
        self._layers = [
            DecoderLayer(parameters, f"layers.{number}", shape, number=number)
            for number in range(self.num_layers)
        ]
        if rank:
            self._markov_in = parameters.embedding("markov_head.markov_w1", config.vocab_size, rank)
            self._markov_out = parameters.linear("markov_head.markov_w2", num_outputs, rank)
        if config.enable_confidence_head:
            num_inputs = width + rank * config.confidence_head_with_markov
            self._rate = parameters.linear("confidence_head.proj", 1, num_inputs, has_bias=True)
        if config.draft_vocab_size:
            self.lm_head = parameters.linear("lm_head", num_outputs, width)
            self.draft_tokens = parameters.integers("draft_tokens", num_outputs)

    def keys_values(self, features: Array, positions: ArrayLike) -> Array:
        """Return what blocks see of the target's rows: `[layers, 2, kv_heads, rows, head_size]`."""
        inputs = self._hidden_norm(self._fc(features))
        rope = Rope.at(self.arrays, self.shape, positions)
        return self.arrays.xp.stack(
            [layer.attention.keys_values(inputs, rope) for layer in self._layers]
        )

    def block_tokens(self, anchors: Sequence[int]) -> list[int]:
        masks = [self.config.mask_token_id] * (self.config.block_size - 1)
        return [token for anchor in anchors for token in (anchor, *masks)]

    def run(self, embedded: Array, starts: Sequence[int], contexts: Sequence[Context]) -> Array:
        """Take `block_tokens`, embedded, and each anchor's position to `[blocks, depth, width]`."""
        size, hidden = self.config.block_size, embedded
        positions = [start + offset for start in starts for offset in range(size)]
        rope = Rope.at(self.arrays, self.shape, positions)
        for layer in self._layers:
            hidden, _ = layer(hidden, layer.input_norm(hidden), rope, contexts)
        return self._norm(hidden).reshape(len(starts), size, -1)[:, -self.config.depth :]

    def refine(
        self, logits: Array, hidden: Array, previous: Sequence[int]
    ) -> tuple[Array, Array | None]:
        """Given the token before each row, return its logits and the logit of its confidence."""
        if self.config.markov_rank:
            state = self._markov_in(previous)
            logits = logits + self._markov_out(state)
            if self.config.confidence_head_with_markov:
                hidden = self.arrays.xp.concatenate((hidden, state), -1)
        return logits, self._rate(hidden)[:, 0] if self.config.enable_confidence_head else None
