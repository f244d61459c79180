"""Finding the tensors in a `pytorch_model.bin`, which is how many EAGLE-3 heads were released.

Such a file is a zip archive of raw numbers, and a pickle that says which are whose. A pickle can
name any function to call, so ours knows just the few that describe tensors. It needs no torch.
"""

import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from gguf.utility import LocalTensor, LocalTensorRange

PICKLED_WEIGHTS = "pytorch_model.bin"

_STORAGES = {
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "BoolStorage": ("BOOL", 1),
}
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry; it ends in the lengths of two more fields


class _Run(NamedTuple):
    """Some numbers that lie end to end in the file: a tensor, or a storage that tensors share."""

    dtype: str
    itemsize: int
    offset: int
    shape: tuple[int, ...]

    def in_file(self, path: Path) -> LocalTensor:
        size = self.itemsize * math.prod(self.shape)
        return LocalTensor(self.dtype, self.shape, LocalTensorRange(path, self.offset, size))


def find_pickled_tensors(path: Path) -> dict[str, LocalTensor]:
    """Raises `OSError`, or `ValueError` if the file is not just tensors by their names."""
    try:
        with zipfile.ZipFile(path) as archive:
            runs = dict(_Unpickler(path, archive).load())
        return {str(name): _Run(*run).in_file(path) for name, run in runs.items()}
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path.name} is not just a set of tensors ({error})") from None


class _Unpickler(pickle.Unpickler):
    """Builds the place of each tensor in the file, where torch would build the tensor."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path, self._archive = path, archive
        self._folder = archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self._folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _locate(*arguments[:4])  # a new one, as a pickle may alter it
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        raise ValueError(f"it would run {module}.{name}")

    def persistent_load(self, description: Any) -> _Run:
        _, (dtype, itemsize), key, *_ = description
        entry = self._archive.getinfo(f"{self._folder}/data/{key}")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        with self._path.open("rb") as file:
            file.seek(entry.header_offset)
            lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            return _Run(dtype, itemsize, file.tell() + sum(lengths), (entry.file_size // itemsize,))


def _locate(storage: _Run, first: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Run:
    is_dense = all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )
    if not is_dense or not 0 <= first <= storage.shape[0] - math.prod(shape):
        raise ValueError("a tensor's numbers do not lie end to end")
    return storage._replace(offset=storage.offset + first * storage.itemsize, shape=tuple(shape))
