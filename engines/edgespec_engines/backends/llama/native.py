"""llama.cpp's process-wide state: its backend and its log."""

import ctypes
import functools
import logging
from collections import deque
from typing import NamedTuple

import llama_cpp
from llama_cpp._ggml import libggml

logger = logging.getLogger(__name__)

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_GPU_TYPES = (1, 2)  # GGML_BACKEND_DEVICE_TYPE_GPU and _IGPU
_errors: deque[str] = deque(maxlen=8)


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, _user_data: object) -> None:
    line = text.decode(errors="replace").strip()
    logger.debug("%s", line)
    if level == _ERROR_LEVEL:
        _errors.append(line)


@functools.cache
def initialize() -> None:
    """Start the backend, and keep llama.cpp from writing to the terminal."""
    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()


class Gpu(NamedTuple):
    """One of ggml's devices."""

    device: int
    name: str


def gpu_names() -> list[str]:
    return [gpu.name for gpu in list_gpus()]


def list_gpus() -> list[Gpu]:
    """Return the GPUs of this machine that llama.cpp was built for. It puts all layers on them."""
    initialize()
    # The binding does not cover ggml's list of devices.
    get, kind, describe = (
        ctypes.CFUNCTYPE(result, argument)((f"ggml_backend_dev_{name}", libggml))
        for name, result, argument in (
            ("get", ctypes.c_void_p, ctypes.c_size_t),
            ("type", ctypes.c_int, ctypes.c_void_p),
            ("description", ctypes.c_char_p, ctypes.c_void_p),
        )
    )
    devices = map(get, range(libggml.ggml_backend_dev_count()))
    gpus = (one for one in devices if kind(one) in _GPU_TYPES)
    return [Gpu(one, describe(one).decode(errors="replace")) for one in gpus]


def free_bytes(gpu: Gpu) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    libggml.ggml_backend_dev_memory(ctypes.c_void_p(gpu.device), *map(ctypes.byref, (free, total)))
    return free.value


def take_error() -> str:
    """Return why the last call failed. llama.cpp logs the cause first, then its consequences."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause


def read_metadata(model: llama_cpp.llama_model_p, key: str) -> str | None:
    """Return a short text value from the GGUF file's header."""
    buffer = ctypes.create_string_buffer(1024)
    size = llama_cpp.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
    return buffer.value.decode(errors="replace") if size >= 0 else None
