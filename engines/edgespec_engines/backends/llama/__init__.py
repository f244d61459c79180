"""The llama.cpp engine, and the conversion of safetensors models to its GGUF format."""

from edgespec_protocols.errors import ModelError

END_TOKENS_KEY = "edgespec.end_tokens"
"""GGUF's own keys hold at most three end tokens, and llama.cpp guesses more from their spelling."""


class UnconvertibleError(ModelError):
    """A model folder that our converter does not cover."""
