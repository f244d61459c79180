"""The names that users choose from. This module stays light, so that `--help` is quick."""

from collections.abc import Sequence
from typing import Literal

EngineName = Literal["cpu", "llama", "torch", "mlx"]
Dtype = Literal["f32", "bf16", "q8", "q4"]

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONTEXT_LENGTH = 8192
DEFAULT_MAX_CONNECTIONS = 2048
DEFAULT_MAX_REQUESTS = 128
AUTO, RETRIEVAL = "auto", "retrieval"
"""In place of a draft model: the one that the verifier recommends, and retrieval alone."""

# Other families may mix tokens outside attention, or keep their window in the mask that we replace.
# Either would be silently wrong, so a family is listed only once it is tested.
FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text")
TORCH_FAMILIES = (*FAMILIES, "gpt2")

# A vocabulary is known by some of its tokens, which also hold for fine-tunes under any name.
_DRAFTS_BY_TOKENS = (
    ({1: b"<|im_start|>", 3: b"<repo_name>"}, DEFAULT_DRAFT),
    ({128009: b"<|eot_id|>"}, "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"),
    ({151644: b"<|im_start|>", 151667: b"<think>"}, "Qwen/Qwen3-0.6B-GGUF:Q8_0"),
    ({151644: b"<|im_start|>"}, "Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0"),
    ({105: b"<start_of_turn>"}, "ggml-org/gemma-3-270m-it-GGUF:Q8_0"),
)


def recommend_draft(pieces: Sequence[bytes]) -> str | None:
    """Return a small model with this vocabulary, if we know of one."""
    for tokens, draft in _DRAFTS_BY_TOKENS:
        if all(token < len(pieces) and pieces[token] == piece for token, piece in tokens.items()):
            return draft
    return None
