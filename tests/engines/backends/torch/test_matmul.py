import pytest
import torch

from edgespec_engines.backends.torch.matmul import PackedLinear


def layer(kernel, dtype, num_outputs=70, num_inputs=200):
    torch.manual_seed(0)
    weight, bias = torch.randn(num_outputs, num_inputs).bfloat16(), torch.randn(num_outputs)
    return PackedLinear(kernel, weight, bias, dtype), lambda x: x @ weight.float().T + bias


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 1e-6), ("q8", 0.02)])
@pytest.mark.parametrize("shape", [(1, 3), (64, 64), (70, 200)])
def test_products_equal_torch_s(kernel, dtype, tolerance, shape):
    packed, exact = layer(kernel, dtype, *shape)
    for num_rows in (0, *range(1, 15), 25, 100):
        inputs = torch.randn(1, shape[1], num_rows).bfloat16().float().mT
        assert packed(inputs).shape == exact(inputs).shape
        assert (packed(inputs) - exact(inputs)).norm() <= tolerance * exact(inputs).norm()


@pytest.mark.parametrize("dtype", ["bf16", "q8"])
def test_a_row_s_result_is_the_same_to_the_bit_in_any_company(kernel, dtype):
    packed, _ = layer(kernel, dtype)
    inputs = torch.randn(30, 200) * torch.logspace(-6, 6, 30)[torch.randperm(30), None]
    inputs[4], inputs[9, 0] = 0, torch.inf
    alone = torch.cat([packed(row[None]) for row in inputs])
    for num_rows in range(2, 31):
        torch.set_num_threads(1 + num_rows % 3)
        torch.testing.assert_close(
            packed(inputs[:num_rows]), alone[:num_rows], rtol=0, atol=0, equal_nan=True
        )


def test_int8_sums_do_not_overflow(kernel):
    packed = PackedLinear(kernel, torch.ones(1, 2**15).bfloat16(), None, "q8")
    assert packed(torch.ones(1, 2**15)).item() == pytest.approx(2**15, rel=0.01)


def test_int8_keeps_the_activations_of_other_blocks_than_a_huge_one_s(kernel):
    weight, inputs = torch.ones(1, 200), torch.ones(1, 200)
    weight[0, :64], inputs[0, 0] = 0, 1000
    packed = PackedLinear(kernel, weight.bfloat16(), None, "q8")
    assert packed(inputs).item() == pytest.approx(136, rel=0.02)
