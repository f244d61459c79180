"""One GGUF model on several cards, in the ways that llama.cpp has of splitting it."""

import ctypes
import logging
import os
from pathlib import Path

import llama_cpp

from edgespec_engines.backends.llama import native
from edgespec_engines.backends.llama.convert import dtype_of
from edgespec_protocols.errors import ModelError

logger = logging.getLogger(__name__)

# It has a third mode, by rows, which its CUDA backend does not implement.
_MODES = {"tensor": llama_cpp.LLAMA_SPLIT_MODE_TENSOR, "layer": llama_cpp.LLAMA_SPLIT_MODE_LAYER}


def choose_cards(count: int) -> list[native.Gpu]:
    """Return the first so many, or raise `ModelError`."""
    if len(cards := native.list_gpus()) < count:
        raise ModelError(
            f"--tensor-parallel {count} splits a GGUF file over {count} cards, and llama.cpp finds "
            f"{len(cards)}. Leave the flag out, or check with `edgespec doctor` that it has them."
        )
    return cards[:count]


def load_split(path: Path, num_cards: int) -> tuple[llama_cpp.llama_model_p | None, list[str]]:
    """Return the model, or None if it does not load, and the devices as a `Placement` takes them.

    Without a number of cards, llama.cpp gives whole layers to all that it has.
    """
    if num_cards == 1:
        return _load(path, llama_cpp.llama_model_default_params()), native.gpu_names()
    cards = choose_cards(num_cards)
    if dtype_of(path) == "f32":
        obstacle = "That takes flash attention, which would round float32"
    elif model := _load_on(cards, "tensor", path):
        return model, [f"{card.name}, split by tensor" for card in cards]
    else:
        obstacle = native.take_error()
    if model := _load_on(cards, "layer", path):
        logger.warning("The cards get whole layers, and no shares of each tensor. %s", obstacle)
    return model, [f"{card.name}, split by layer" for card in cards]


def _load_on(cards: list[native.Gpu], mode: str, path: Path) -> llama_cpp.llama_model_p | None:
    devices = (ctypes.c_void_p * (len(cards) + 1))(*(card.device for card in cards))  # and a null
    params = llama_cpp.llama_model_default_params()
    params.devices, params.split_mode = ctypes.addressof(devices), _MODES[mode]
    return _load(path, params)


def _load(path: Path, params: llama_cpp.llama_model_params) -> llama_cpp.llama_model_p | None:
    model: llama_cpp.llama_model_p | None
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    return model
