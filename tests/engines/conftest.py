import platform
import shutil

import pytest

from edgespec_engines.backends.cpu.kernel import load_kernel, native_compiler

COMPILERS = {"native": native_compiler(), "clang": native_compiler("clang++")}
if platform.machine() == "x86_64":
    COMPILERS |= {
        "no AVX-512": f"{native_compiler()} -mno-avx512f",
        "clang without AVX-512": f"{native_compiler('clang++')} -mno-avx512f",
        "plain C++": "c++ -march=x86-64",
    }


@pytest.fixture(params=COMPILERS)
def kernel(request):
    if not shutil.which(program := COMPILERS[request.param].split()[0]):
        pytest.skip(f"needs {program}")
    return load_kernel(compiler=COMPILERS[request.param])
