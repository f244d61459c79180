"""The names that users choose from. This module stays light, so that `--help` is quick."""

from typing import Literal

EngineName = Literal["llama"]
Dtype = Literal["f32", "bf16", "q8", "q4"]

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TARGET_DTYPE: Dtype = "bf16"
DEFAULT_DRAFT_DTYPE: Dtype = "q8"
DEFAULT_CONTEXT_LENGTH = 8192
