"""The llama.cpp engine, and the conversion of safetensors models to its GGUF format."""

from edgespec_protocols.errors import ModelError

END_TOKENS_KEY = "edgespec.end_tokens"
"""GGUF's own keys hold at most three end tokens, and llama.cpp guesses more from their spelling."""
SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "presence_penalty": "edgespec.sampling.presence_penalty",
    "frequency_penalty": "edgespec.sampling.frequency_penalty",
}
"""Where a GGUF file keeps the options that its makers recommend."""


class UnconvertibleError(ModelError):
    """A model folder that our converter does not cover."""
