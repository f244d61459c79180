"""The names that users choose from. This module stays light, so that `--help` is quick."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

EngineName = Literal["cpu", "llama", "torch", "mlx"]
Dtype = Literal["f32", "bf16", "q8", "q4"]

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONTEXT_LENGTH = 8192
DEFAULT_MAX_CONNECTIONS = 2048
DEFAULT_MAX_REQUESTS = 128
AUTO, RETRIEVAL = "auto", "retrieval"
"""In place of a draft model: the one that the verifier recommends, and retrieval alone."""


class Pair(NamedTuple):
    """A target that we recommend, and the draft model for all targets with its vocabulary.

    Memory is that of the weights and a full KV cache, at the default context.
    """

    title: str
    target: str
    target_gb: float
    draft: str
    draft_gb: float
    draft_safetensors: str
    """The same draft model, for a device without the llama engine."""
    draft_safetensors_gb: float
    draft_family: str
    marks: dict[int, bytes]
    """Tokens that the vocabulary is known by, also in fine-tunes under any name."""


# Qwen3 has Qwen2.5's mark too, so it comes first.
PAIRS = (
    Pair(
        title="SmolLM2, the default",
        target=DEFAULT_TARGET,
        target_gb=5.0,
        draft=DEFAULT_DRAFT,
        draft_gb=0.3,
        draft_safetensors=DEFAULT_DRAFT,
        draft_safetensors_gb=0.3,
        draft_family="llama",
        marks={1: b"<|im_start|>", 3: b"<repo_name>"},
    ),
    Pair(
        title="Llama 3.1",
        target="bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q4_K_M",
        target_gb=6.0,
        draft="bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M",
        draft_gb=0.9,
        draft_safetensors="unsloth/Llama-3.2-1B-Instruct",
        draft_safetensors_gb=1.9,
        draft_family="llama",
        marks={128009: b"<|eot_id|>"},
    ),
    Pair(
        title="Qwen3",
        target="Qwen/Qwen3-8B-GGUF:Q4_K_M",
        target_gb=6.2,
        draft="Qwen/Qwen3-0.6B-GGUF:Q8_0",
        draft_gb=0.9,
        draft_safetensors="Qwen/Qwen3-0.6B",
        draft_safetensors_gb=1.2,
        draft_family="qwen3",
        marks={151644: b"<|im_start|>", 151667: b"<think>"},
    ),
    Pair(
        title="Qwen2.5",
        target="Qwen/Qwen2.5-7B-Instruct-GGUF:Q4_K_M",
        target_gb=5.2,
        draft="Qwen/Qwen2.5-0.5B-Instruct-GGUF:Q8_0",
        draft_gb=0.7,
        draft_safetensors="Qwen/Qwen2.5-0.5B-Instruct",
        draft_safetensors_gb=0.8,
        draft_family="qwen2",
        marks={151644: b"<|im_start|>"},
    ),
    Pair(
        title="Gemma 3",
        target="ggml-org/gemma-3-12b-it-GGUF:Q4_K_M",
        target_gb=10.5,
        draft="ggml-org/gemma-3-270m-it-GGUF:Q8_0",
        draft_gb=0.4,
        draft_safetensors="unsloth/gemma-3-270m-it",
        draft_safetensors_gb=0.5,
        draft_family="gemma3_text",
        marks={105: b"<start_of_turn>"},
    ),
)


def recommend_draft(pieces: Sequence[bytes]) -> str | None:
    """Return a small model with this vocabulary, if we know of one."""
    for pair in PAIRS:
        if all(id_ < len(pieces) and pieces[id_] == piece for id_, piece in pair.marks.items()):
            return pair.draft
    return None
