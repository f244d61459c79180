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


_QWEN3_DRAFT = "Qwen/Qwen3-0.6B-GGUF:Q8_0"
_GEMMA3_DRAFT = "ggml-org/gemma-3-270m-it-GGUF:Q8_0"

# SmolLM3 has Llama 3's mark too, and Qwen3 has Qwen2.5's, so they come first.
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
        title="SmolLM3",
        target="HuggingFaceTB/SmolLM3-3B",
        target_gb=6.8,
        draft=DEFAULT_DRAFT,
        draft_gb=0.3,
        draft_safetensors=DEFAULT_DRAFT,
        draft_safetensors_gb=0.3,
        draft_family="llama",
        marks={128002: b"<think>", 128011: b"<|im_start|>"},
    ),
    Pair(
        title="Qwen3.5",
        target="Qwen/Qwen3.5-4B",
        target_gb=9.0,
        draft="Qwen/Qwen3.5-0.8B",
        draft_gb=1.1,
        draft_safetensors="Qwen/Qwen3.5-0.8B",
        draft_safetensors_gb=1.1,
        draft_family="qwen3_5_text",
        marks={248045: b"<|im_start|>"},
    ),
    Pair(
        title="LFM2",
        target="LiquidAI/LFM2-2.6B-GGUF:Q4_K_M",
        target_gb=1.8,
        draft="LiquidAI/LFM2-350M-GGUF:Q8_0",
        draft_gb=0.5,
        draft_safetensors="LiquidAI/LFM2-350M",
        draft_safetensors_gb=0.8,
        draft_family="lfm2",
        marks={1: b"<|startoftext|>", 6: b"<|im_start|>"},
    ),
    Pair(
        title="Granite 4",
        target="ibm-granite/granite-4.0-micro",
        target_gb=7.5,
        draft="ibm-granite/granite-4.0-350m-GGUF:Q8_0",
        draft_gb=0.5,
        draft_safetensors="ibm-granite/granite-4.0-350m",
        draft_safetensors_gb=0.8,
        draft_family="granitemoehybrid",
        marks={100264: b"<|start_of_role|>"},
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
        draft=_QWEN3_DRAFT,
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
        draft=_GEMMA3_DRAFT,
        draft_gb=0.4,
        draft_safetensors="unsloth/gemma-3-270m-it",
        draft_safetensors_gb=0.5,
        draft_family="gemma3_text",
        marks={105: b"<start_of_turn>"},
    ),
)


# These have no small model of their own. The bridge needs no ids, so a token's text will do.
_BRIDGED = {
    "<|turn>": _GEMMA3_DRAFT,  # Gemma 4, whose text tokens are Gemma 3's
    "<start_of_turn>": _GEMMA3_DRAFT,  # Gemma 2
    "<|channel|>": _QWEN3_DRAFT,  # gpt-oss
    "[INST]": _QWEN3_DRAFT,  # Mistral and Ministral
    "<SPECIAL_20>": _QWEN3_DRAFT,  # Nemotron-H
    "<|assistant|>": _QWEN3_DRAFT,  # Phi-3, Phi-4-mini and GLM-4
    "<|im_sep|>": _QWEN3_DRAFT,  # Phi-4
    "<|start_of_role|>": _QWEN3_DRAFT,  # Granite 3
    "<\uff5cAssistant\uff5c>": _QWEN3_DRAFT,  # DeepSeek
}


def recommend_draft(pieces: Sequence[bytes]) -> str | None:
    """Return a small model that suits this vocabulary, if we know of one."""
    for pair in PAIRS:
        if all(id_ < len(pieces) and pieces[id_] == piece for id_, piece in pair.marks.items()):
            return pair.draft
    return next((draft for mark, draft in _BRIDGED.items() if mark.encode() in pieces), None)
