"""Compares the oneDNN GEMM paths with `F.linear`, also on CPUs that do not select oneDNN."""

import pytest
import torch
import torch.nn.functional as F

from megatron_ext.ops import matmul
from megatron_ext.ops.activation import apply_linear_with_activation
from megatron_ext.ops.matmul import linear, prepack_weight, use_prepacked_weights
from tests.helpers.runs import assert_tensors_match
from tests.ops.test_ops import assert_matches_reference

pytestmark = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN"
)


@pytest.fixture(autouse=True)
def onednn_weights(monkeypatch):
    """Force oneDNN for every size, and collect the weight of each GEMM that it runs."""
    torch.manual_seed(0)
    weights = []
    run_onednn_linear = matmul._run_onednn_linear

    def record_weight(x, weight, bias=None):
        weights.append(weight)
        return run_onednn_linear(x, weight, bias)

    monkeypatch.setattr(matmul, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(matmul, "_MIN_ONEDNN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(matmul, "_run_onednn_linear", record_weight)
    return weights


@pytest.fixture
def operands():
    """A non-contiguous input, a weight and a bias."""
    return torch.randn(5, 2, 96)[:, 0], torch.randn(130, 96), torch.randn(130)


@pytest.mark.parametrize("shape", [(5, 7, 3), (200, 96, 384), (130, 384, 97)])
@pytest.mark.filterwarnings("error")
def test_linear_output_and_gradients_match_torch(shape, onednn_weights):
    row_count, input_size, output_size = shape
    inputs = [
        torch.randn(row_count, input_size),
        torch.randn(output_size, input_size),
        torch.randn(output_size),
    ]
    assert_matches_reference(linear, F.linear, inputs, 1e-5)
    assert len(onednn_weights) >= 2, "both passes must use oneDNN"


def test_linear_with_prepacked_weight_matches_torch(operands):
    x, weight, bias = operands
    prepacked = prepack_weight(weight, 2048)
    assert prepacked.is_mkldnn
    expected = F.linear(x, weight, bias)
    assert_tensors_match(linear(x, prepacked, bias), expected, 1e-5)
    fused = apply_linear_with_activation(x.contiguous(), prepacked, bias, "gelu")
    assert_tensors_match(fused, F.gelu(expected), 1e-5)


def test_prepacked_copy_is_used_only_inside_its_context(operands, onednn_weights):
    x, weight, bias = operands
    expected = F.linear(x, weight, bias)
    with use_prepacked_weights([weight]):
        assert_tensors_match(linear(x, weight, bias), expected, 1e-5)
    assert_tensors_match(linear(x, weight.neg_(), -bias), -expected, 1e-5)
    assert [used.is_mkldnn for used in onednn_weights] == [True, False]
