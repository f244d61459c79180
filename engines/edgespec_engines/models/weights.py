"""A folder's weights, read in place. The safetensors' own reader for numpy knows no bf16."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray

from edgespec_engines.models.config.architecture import LANGUAGE_MODEL_PREFIXES
from edgespec_engines.models.pickled import PICKLED_WEIGHTS, find_pickled_tensors
from edgespec_protocols.errors import ModelError

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_INTEGERS = {"I64": np.int64, "I32": np.int32}


class Weights:
    """A missing tensor, or one of another shape, raises `ModelError`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors = {
            _in_language_model(name): tensor
            for file in sorted(folder.glob("model*.safetensors"))
            for name, tensor in SafetensorsLocal(file).tensors.items()
        }
        if not self._tensors and (folder / PICKLED_WEIGHTS).exists():
            self._tensors = find_pickled_tensors(folder / PICKLED_WEIGHTS)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Return those of the matrices whose names begin so."""
        found = {name: one.shape for name, one in self._tensors.items() if name.startswith(prefix)}
        return {name: shape for name, shape in found.items() if len(shape) == 2}

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        """Return a tensor as it is stored. bf16 numbers come as their bits."""
        return self._read(name, shape, "floats", _FLOATS)

    def read_integers(self, name: str, count: int) -> NDArray[np.intp]:
        return self._read(name, (count,), "integers", _INTEGERS).astype(np.intp)

    def _read(
        self, name: str, shape: tuple[int, ...], kind: str, formats: Mapping[str, type]
    ) -> NDArray[Any]:
        if name not in self._tensors:
            raise ModelError(f"{self._folder} lacks the weights {name}. Download it again.")
        tensor = self._tensors[name]
        if tensor.shape != shape or tensor.dtype not in formats:
            raise ModelError(
                f"{name} in {self._folder} is {tensor.dtype} {tensor.shape}, where config.json "
                f"implies {kind} {shape}. Check the model's files."
            )
        return np.asarray(tensor.mmap_bytes()).view(formats[tensor.dtype]).reshape(shape)


def _in_language_model(name: str) -> str:
    for pattern, replacement in LANGUAGE_MODEL_PREFIXES.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_floats(stored: NDArray[Any]) -> NDArray[np.float32]:
    if stored.dtype == np.uint16:
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32)


def as_bf16(stored: NDArray[Any]) -> NDArray[np.uint16]:
    if stored.dtype == np.uint16:
        return stored
    return gguf.quantize(as_floats(stored), gguf.GGMLQuantizationType.BF16).view(np.uint16)
