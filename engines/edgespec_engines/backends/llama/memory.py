"""How large a cache llama.cpp gets, if nobody has said.

It sets all of it aside at load, and a pass also spends time on the cells of idle sequences. So it
gets one context: as long as the cards can afford, and elsewhere the usual one.
"""

import sys
from collections.abc import Sequence

import llama_cpp

from edgespec_engines.backends.llama import native
from edgespec_engines.machine.memory import spare_card_tokens
from edgespec_engines.models.catalog import DEFAULT_CONTEXT_LENGTH

_MASK_BYTES = 2048  # for each cell, of the attention mask of the largest pass


def count_affordable(model: llama_cpp.llama_model_p, cards: Sequence[native.Gpu]) -> int:
    """Ask once the weights are loaded."""
    token_bytes = _token_bytes(model)
    if not (cards and token_bytes) or sys.platform == "darwin":  # whose GPU shares the RAM
        return DEFAULT_CONTEXT_LENGTH
    on_each = token_bytes // len(cards) + _MASK_BYTES
    count = min(spare_card_tokens(on_each, native.free_bytes(card)) for card in cards)
    return min(count, int(llama_cpp.llama_model_n_ctx_train(model)))


def _token_bytes(model: llama_cpp.llama_model_p) -> int:
    """As if every layer attended like the first. That is 0 where the first is recurrent."""
    family = native.read_metadata(model, "general.architecture")
    usual = llama_cpp.llama_model_n_embd(model) // max(llama_cpp.llama_model_n_head(model), 1)
    width = sum(
        int(native.read_metadata(model, f"{family}.attention.{part}_length") or usual)
        for part in ("key", "value")
    )
    num_heads = llama_cpp.llama_model_n_layer(model) * llama_cpp.llama_model_n_head_kv(model)
    is_f32 = llama_cpp.llama_model_ftype(model) == llama_cpp.LLAMA_FTYPE_ALL_F32
    return int(num_heads * width * (4 if is_f32 else 2))
