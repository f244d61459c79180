import platform

import pytest

from edgespec_engines.cpu.kernel import load_kernel

# This CPU's own instructions, those of one without AVX-512, and plain C++.
_LESSER = ["-march=native -mno-avx512f", "-march=x86-64"] * (platform.machine() == "x86_64")


@pytest.fixture(params=["-march=native", *_LESSER])
def kernel(request):
    return load_kernel(request.param)
