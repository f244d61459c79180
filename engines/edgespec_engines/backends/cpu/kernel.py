"""Building the kernel for this CPU, and calling it."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edgespec_engines.machine.disk_cache import cached_file
from edgespec_engines.models.catalog import Dtype
from edgespec_engines.models.files import Progress, no_progress
from edgespec_protocols.errors import ModelError

FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-pthread", "-fPIC", "-fvisibility=hidden")
Format = Dtype | Literal["quick bf16"]
"""How a matrix is stored. The last takes bf16 weights as integers, where that is faster."""
FORMATS: tuple[Format, ...] = ("f32", "bf16", "q8", "q4", "quick bf16")
_FOLDER = Path(__file__).parent


class Kernel:
    """The compiled library, loaded into this process."""

    def __init__(self, path: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(path))
        except OSError as error:
            raise ModelError(
                f"Could not load the CPU kernel ({error}). "
                "Set EDGESPEC_CACHE_DIR to a folder in which programs may run."
            ) from None
        self.name = path.stem
        self.lanes: int = self._library.edgespec_lanes()

    def scale_span(self, form: Format) -> int:
        """Return how many weights share a scale, or 0 if they have none."""
        return int(self._library.edgespec_scale_span(FORMATS.index(form)))

    def call(self, function: str, threads: int, *arguments: Any) -> None:
        """Arrays and structures go by their addresses. Raises `MemoryError`."""
        entry = getattr(self._library, f"edgespec_{function}")
        entry.restype = ctypes.c_bool
        if not entry(threads, *map(_to_c, arguments)):
            raise MemoryError


def load_kernel(progress: Progress = no_progress, compiler: str = "") -> Kernel:
    """Return the kernel, compiling it on first use. Raises `ModelError`.

    `compiler` is a command with the flags that choose a CPU. By default, that is this CPU.
    """
    try:
        command = (*shlex.split(compiler or native_compiler()), *FLAGS)
    except ValueError as error:
        raise ModelError(f"CXX is not a command: {error}. Correct it.") from None
    sources = [_FOLDER / "kernel.cpp", *sorted(_FOLDER.glob("*.h"))]
    facts = [" ".join(FLAGS).encode(), _predefined_macros(command), *map(Path.read_bytes, sources)]

    def compile_to(path: Path) -> None:
        progress("Compiling the kernel for this CPU", 0, 1)
        _run([*command, "-shared", str(sources[0]), "-o", str(path)])
        progress("Compiling the kernel for this CPU", 1, 1)

    digest = hashlib.sha256(b"".join(facts)).hexdigest()[:16]
    return Kernel(cached_file(f"kernels/kernel-{digest}.so", compile_to))


def native_compiler(program: str = "") -> str:
    program = program or os.environ.get("CXX") or "c++"
    if platform.machine().lower() not in ("arm64", "aarch64"):
        return f"{program} -march=native"
    # Apple's compiler does not know chips that are newer than it, and the first has all we use.
    return f"{program} -mcpu={'apple-m1' if sys.platform == 'darwin' else 'native'}"


def fields(**kinds: str) -> list[tuple[str, Any]]:
    """Return a C structure's fields, given the names of those of each kind, in their order."""
    types = {"pointers": ctypes.c_void_p, "integers": ctypes.c_int64, "floats": ctypes.c_float}
    return [(name, types[kind]) for kind, names in kinds.items() for name in names.split()]


def address(array: NDArray[Any]) -> int:
    assert array.flags.c_contiguous
    return array.ctypes.data


def _to_c(value: NDArray[Any] | ctypes.Structure | ctypes.c_void_p | int) -> object:
    if isinstance(value, ctypes.c_void_p):
        return value
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(address(value))
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.byref(value)


@functools.cache
def _predefined_macros(command: tuple[str, ...]) -> bytes:
    """They name the compiler and the CPU, which matters where machines share a cache."""
    return _run([*command, "-dM", "-E", "-x", "c++", os.devnull])


def _run(command: list[str]) -> bytes:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except OSError as error:
        cause = error.strerror
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace")[:300].strip()
    else:
        return done.stdout
    compiler = "xcode-select --install" if sys.platform == "darwin" else "g++ or clang++"
    raise ModelError(
        f"Could not build the CPU kernel ({command[0]}: {cause}). "
        f"Install a C++ compiler ({compiler}), or name yours in CXX."
    )
