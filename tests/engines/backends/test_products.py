"""The kernel's matrix products, against numpy's in float64."""

import gguf
import numpy as np
import pytest

from edgespec_engines.backends.cpu.head_arrays import KernelArrays
from edgespec_engines.models.weights import as_bf16, as_floats


def multiply(kernel, dtype, weights, rows):
    return KernelArrays(kernel, dtype, 2).linear(weights, None)(rows.astype(np.float32))


def in_bf16(numbers):
    return as_floats(as_bf16(numbers.astype(np.float32)))


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_q4_rounds_weights_as_finely_as_llama_cpp_s_q4_0(kernel):
    weights = in_bf16(np.random.default_rng(0).standard_t(5, (150, 256)))
    kind = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(weights, kind), kind)
    ours = multiply(kernel, "q4", weights, np.eye(256)).T
    # They break ties differently.
    assert error(ours, weights) == pytest.approx(error(theirs, weights), rel=1e-3)


def test_quick_bf16_keeps_its_weights_and_bears_outliers(kernel):
    rng = np.random.default_rng(0)
    weights, rows = in_bf16(rng.standard_t(3, (70, 200))), in_bf16(rng.standard_t(2, (13, 200)))
    assert error(multiply(kernel, "quick bf16", weights, np.eye(200)).T, weights) < 2e-5
    expected = rows.astype(np.float64) @ weights.T
    assert error(multiply(kernel, "quick bf16", weights, rows), expected) < 2e-4


@pytest.mark.parametrize(("dtype", "tolerance"), [("quick bf16", 1e-3), ("q8", 0.01), ("q4", 0.13)])
def test_the_largest_sums_do_not_overflow_and_zeros_stay_zero(kernel, dtype, tolerance):
    signs = np.array([np.ones(128), -np.ones(128), np.tile([1, 1, -1, -1], 32), np.zeros(128)])
    signs = np.concatenate([signs, signs * np.tile([-1, *[1] * 31], 4)])
    # Each size gets the integers another way.
    weights = in_bf16(np.concatenate([signs * size for size in np.linspace(1, 2, 40)]))
    found, expected = multiply(kernel, dtype, weights, signs), signs @ weights.T
    np.testing.assert_allclose(found, expected, atol=tolerance * 256)
    assert not found[3].any()
    assert not found[:, 3].any()


@pytest.mark.parametrize("dtype", ["quick bf16", "q8", "q4"])
def test_a_damaged_weight_shows_in_its_output_alone(kernel, dtype):
    weights = np.full((2, 64), 0x3F80, np.uint16)
    weights[1, 5] = 0x7FC0  # NaN, among ones
    assert np.isnan(multiply(kernel, dtype, weights, np.ones((1, 64)))).tolist() == [[False, True]]
