"""int8 linear layers, on each GEMM implementation that this CPU can run."""

import pytest
import torch
import torch.nn.functional as F

from megatron_ext.ops import int8
from megatron_ext.ops.int8 import Int8Weight
from megatron_ext.ops.int8_gemm import ConvolutionGemm, FloatGemm, MatmulGemm, select_gemm_class
from megatron_ext.ops.matmul import linear


@pytest.fixture(autouse=True, params=[MatmulGemm, ConvolutionGemm, FloatGemm])
def _select_gemm(request, monkeypatch):
    if select_gemm_class() is FloatGemm and request.param is not FloatGemm:
        pytest.skip("this CPU has no oneDNN int8 kernels")
    monkeypatch.setattr(int8, "select_gemm_class", lambda: request.param)
    torch.manual_seed(0)


def compute_row_errors(x, weight, bias=None):
    """Return each row's error, relative to the norm of its exact output."""
    expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    return (linear(x, Int8Weight(weight), bias) - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("shape", [(1, 64, 64), (33, 7, 45), (5, 1, 40), (70, 385, 129)])
def test_linear_matches_float_reference(shape):
    row_count, input_size, output_size = shape
    x = torch.randn(row_count, 2, input_size)[:, 0] * torch.logspace(-3, 3, row_count)[:, None]
    weight = torch.randn(output_size, input_size) * torch.logspace(-1, 1, output_size)[:, None]
    assert compute_row_errors(x, weight, torch.randn(output_size)).max() < 0.03


def test_operands_on_the_quantization_grid_give_the_exact_product():
    weight = torch.randint(-63, 64, (256, 96)).double()
    weight[:, :2] = torch.tensor([127, -127])
    weight *= 2.0 ** torch.randint(-9, -7, (256, 1))
    x = torch.randint(256, (9, 96)).double()
    x[:, :2] = torch.tensor([0, 255])
    x = (x - torch.randint(256, (9, 1))) * 2.0 ** torch.randint(-9, 9, (9, 1))
    assert compute_row_errors(x.float(), weight.float(), torch.randn(256)).max() < 1e-6


def test_extreme_products_do_not_saturate():
    x = torch.ones(4, 256)
    x[:, 0] = 0  # every other feature becomes 255
    patterns = torch.tensor([[1, 1], [-1, -1], [1, 0], [1, 0.005], [0.5, 1], [1, -0.5]])
    weight = torch.cat([patterns.repeat(1, 128), patterns.flip(1).repeat(1, 128)])
    torch.testing.assert_close(
        linear(x, Int8Weight(weight)), F.linear(x, weight), rtol=0.02, atol=0
    )


def test_token_outliers_do_not_erase_other_features():
    x = torch.randn(20, 384)
    weight = torch.randn(96, 384)
    x[::3, 5] = 2000
    weight[:48, 5] = 0  # these outputs depend only on the ordinary features
    expected = F.linear(x, weight)[:, :48]
    error = linear(x, Int8Weight(weight))[:, :48] - expected
    assert (error.norm(dim=1) / expected.norm(dim=1)).max() < 0.03


def test_large_features_with_small_weights_are_rescaled():
    feature_scales = torch.ones(384)
    feature_scales[[3, 100, 200]] = 60
    x = torch.randn(20, 384) * feature_scales
    assert compute_row_errors(x, torch.randn(96, 384) / feature_scales).max() < 0.03


def test_row_result_is_bitwise_independent_of_batch():
    x = torch.randn(75, 200)
    x[::4, 9] *= 1000
    x[7] = torch.nan
    weight = Int8Weight(torch.randn(67, 200))
    bias = torch.randn(67)
    separate = torch.cat([linear(row, weight, bias) for row in x.split(1)])
    torch.testing.assert_close(linear(x, weight, bias), separate, rtol=0, atol=0, equal_nan=True)
    assert separate.isfinite().all(1).tolist() == [index != 7 for index in range(75)]


def test_zero_and_empty_operands():
    bias = torch.randn(5)
    weight = Int8Weight(torch.randn(5, 16))
    assert linear(torch.zeros(0, 16), weight, bias).shape == (0, 5)
    assert torch.equal(linear(torch.zeros(1, 16), weight, bias)[0], bias)
    torch.testing.assert_close(
        linear(torch.randn(1, 16), Int8Weight(torch.zeros(5, 16)), bias)[0], bias
    )
