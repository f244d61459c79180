"""Building the kernel for this CPU, and calling it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.catalog import Dtype
from edgespec_engines.files import cache_folder

_FOLDER = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fopenmp", "-fPIC", "-fvisibility=hidden")
_FORMATS: tuple[Dtype, ...] = ("f32", "bf16", "q8")


class Kernel:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        self.name = path.stem
        self.lanes: int = self._library.edgespec_lanes()

    def call(self, function: str, dtype: Dtype, threads: int, *arguments: Any) -> None:
        """Arrays and structures go by their addresses. Raises `MemoryError`."""
        entry = getattr(self._library, f"edgespec_{function}")
        entry.restype = ctypes.c_bool
        if not entry(_FORMATS.index(dtype), threads, *map(_to_c, arguments)):
            raise MemoryError


@functools.cache
def load_kernel(target: str = "-march=native") -> Kernel:
    """Return the kernel, compiling it on first use. Raises `OSError` if that cannot be done."""
    command = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *target.split()]
    sources = [_FOLDER / "kernel.cpp", *sorted(_FOLDER.glob("*.h"))]
    # The predefined macros name the compiler and the CPU, since machines may share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c++", os.devnull])
    digest = hashlib.sha256(b"".join([macros, *map(Path.read_bytes, sources)])).hexdigest()[:16]
    path = cache_folder() / "kernels" / f"kernel-{digest}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _run([*command, "-shared", str(sources[0]), "-o", f"{folder}/{path.name}"])
            os.replace(f"{folder}/{path.name}", path)
    return Kernel(path)


def fields(**kinds: str) -> list[tuple[str, Any]]:
    """Return a C structure's fields, given the names of those of each kind, in their order."""
    types = {"pointers": ctypes.c_void_p, "integers": ctypes.c_int64, "floats": ctypes.c_float}
    return [(name, types[kind]) for kind, names in kinds.items() for name in names.split()]


def address(array: NDArray[Any]) -> int:
    assert array.flags.c_contiguous
    return array.ctypes.data


def _to_c(value: NDArray[Any] | ctypes.Structure | int) -> object:
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(address(value))
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.byref(value)


def _run(command: list[str]) -> bytes:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise OSError(f"{command[0]} failed: {done.stderr.decode(errors='replace')[:300].strip()}")
    return done.stdout
