"""The head's network. Its tensors have the names of the released checkpoints."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from edgespec_engines.backends.torch.dspark.config import Config
from edgespec_engines.backends.torch.hooks import Scoring, register_attention


class _BlockMixer(NamedTuple):
    """One layer's attention, over its context `[2, kv_heads, slots, dim]` and the blocks."""

    context: Tensor
    sees: Tensor

    def attend(self, heads: list[Tensor], scoring: Scoring, _given: object) -> Tensor:
        query, *own = heads
        keys, values = (torch.cat(pair, 1)[None] for pair in zip(self.context, own, strict=True))
        return scaled_dot_product_attention(
            query[None], keys, values, self.sees, scale=scoring.scaling, enable_gqa=True
        )[0].transpose(0, 1)


class DSpark(nn.Module):
    """A few layers that guess a block of tokens at once, and heads that refine and rate them."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, backbone = config, config.backbone
        width, rank = backbone.hidden_size, config.markov_rank
        backbone._attn_implementation = register_attention()
        self.fc = nn.Linear(len(config.target_layer_ids) * width, width, bias=False)
        self.hidden_norm, self.norm = (
            qwen3.Qwen3RMSNorm(width, backbone.rms_norm_eps) for _ in range(2)
        )
        self.layers: Any = nn.ModuleList(
            qwen3.Qwen3DecoderLayer(backbone, number)
            for number in range(backbone.num_hidden_layers)
        )
        self.rotary_emb = qwen3.Qwen3RotaryEmbedding(backbone)
        self.markov_head, self.confidence_head = nn.ModuleDict(), nn.ModuleDict()
        num_outputs = config.draft_vocab_size or backbone.vocab_size
        if rank:
            self.markov_head["markov_w1"] = nn.Embedding(backbone.vocab_size, rank)
            self.markov_head["markov_w2"] = nn.Linear(rank, num_outputs, bias=False)
        if config.enable_confidence_head:
            num_inputs = width + rank * config.confidence_head_with_markov
            self.confidence_head["proj"] = nn.Linear(num_inputs, 1)
        self.draft_tokens: Tensor | None
        """If it guesses only some tokens: their ids. `lm_head` has the target's rows for them."""
        tokens = torch.arange(num_outputs) if config.draft_vocab_size else None
        self.register_buffer("draft_tokens", tokens)
        if config.draft_vocab_size:
            self.lm_head = nn.Linear(width, num_outputs, bias=False).requires_grad_(False)

    def read_context(self, features: Tensor, positions: Tensor) -> Tensor:
        """From the target's `[rows, layers * width]` to `[layers, 2, kv_heads, rows, dim]`."""
        context = self.hidden_norm(self.fc(features))
        cos, sin = self.rotary_emb(context, positions[None])
        pairs = []
        for attention in (layer.self_attn for layer in self.layers):
            shape = len(context), -1, attention.head_dim
            key = attention.k_norm(attention.k_proj(context).reshape(shape)).transpose(0, 1)
            value = attention.v_proj(context).reshape(shape).transpose(0, 1)
            turned = qwen3.rotate_half(key)  # type: ignore[no-untyped-call]
            pairs.append(torch.stack(((key * cos + turned * sin).to(value), value)))
        return torch.stack(pairs)

    def block_tokens(self, anchors: Tensor) -> Tensor:
        """Return `[blocks, block_size]`: each anchor token, and then mask tokens."""
        masks = anchors.new_full(
            (len(anchors), self.config.block_size - 1), self.config.mask_token_id
        )
        return torch.cat((anchors[:, None], masks), dim=1)

    def forward(self, embedded: Tensor, starts: Tensor, context: Tensor) -> Tensor:
        """Take `block_tokens` as embedded by the target, to `[blocks, guesses, width]`.

        A block sees itself in both directions, and the context before the position where it starts.
        """
        num_blocks, size, width = embedded.shape
        positions = starts[:, None] + torch.arange(size, device=starts.device)
        owners = torch.arange(num_blocks, device=starts.device).repeat_interleave(size)
        slots = torch.arange(context.shape[3], device=starts.device)
        sees = torch.cat((slots < starts[owners, None], owners == owners[:, None]), dim=1)

        hidden = embedded.reshape(1, -1, width)
        turns = self.rotary_emb(hidden, positions.reshape(1, -1))
        for layer, cached in zip(self.layers, context, strict=True):
            hidden = layer(hidden, position_embeddings=turns, mixer=_BlockMixer(cached, sees))
        normed: Tensor = self.norm(hidden).reshape(num_blocks, size, width)
        return normed if self.config.sample_from_anchor else normed[:, 1:]

    def refine(
        self, logits: Tensor, hidden: Tensor, previous: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Given the token before each guess, return its logits and the logit of its confidence."""
        if self.markov_head:
            state = self.markov_head["markov_w1"](previous)
            logits = logits + self.markov_head["markov_w2"](state)
            if self.config.confidence_head_with_markov:
                hidden = torch.cat((hidden, state), dim=-1)
        if not self.confidence_head:
            return logits, None
        return logits, self.confidence_head["proj"](hidden)[..., 0]
