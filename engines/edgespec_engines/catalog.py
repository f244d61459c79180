"""The names that users choose from. This module stays light, so that `--help` is quick."""

from typing import Literal

EngineName = Literal["llama", "torch"]
Dtype = Literal["f32", "bf16", "q8", "q4"]

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONTEXT_LENGTH = 8192
