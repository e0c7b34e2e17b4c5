"""Quantization error bounds, and the wire format of messages."""

import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ext.transport.messages import deserialize_message, serialize_message

CPU = torch.device("cpu")
# By bit width, the least mean squared error of a uniform quantizer on a Gaussian (Max, 1960).
OPTIMAL_ERRORS = {1: 0.3634, 2: 0.1188, 3: 0.03744, 4: 0.01154}


def send_and_receive(tensor, bits):
    return deserialize_message(serialize_message([tensor], None, bits), CPU).tensors[0]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.integers(5, 16),
    st.sampled_from([1e-20, 1e-7, 1.0, 1e6]),
)
def test_error_is_within_half_a_step_for_any_shape_and_magnitude(shape, bits, magnitude):
    values = magnitude * torch.randn(shape, generator=torch.Generator().manual_seed(bits))
    rows = (values / magnitude).view(-1, shape[-1])
    errors = (send_and_receive(values, bits) / magnitude).view_as(rows) - rows
    # The Hadamard transform preserves a row's norm, which bounds each transformed value.
    half_step = 1.02 * rows.norm(dim=1) / (2**bits - 1)
    assert (errors.norm(dim=1) <= half_step * shape[-1] ** 0.5).all()
    payload_bytes = 2 * len(rows) + values.numel() * bits / 8
    assert payload_bytes <= len(serialize_message([values], None, bits)) <= payload_bytes + 48


@pytest.mark.parametrize("bits", OPTIMAL_ERRORS)
def test_low_bit_error_is_near_optimal_despite_outlier_features(bits):
    values = torch.randn(200, 768, generator=torch.Generator().manual_seed(0)) + 0.5
    values[:, [77, 308, 600]] *= 15
    received = send_and_receive(values, bits)
    relative_error = (received - values).square().sum() / values.square().sum()
    # Rescaling a row to an unbiased projection turns an error of e into e / (1 - e).
    assert relative_error <= 1.05 * OPTIMAL_ERRORS[bits] / (1 - OPTIMAL_ERRORS[bits])
    projections = (received * values).sum(1) / values.square().sum(1)
    assert (projections - 1).abs().max() < 0.01


@pytest.mark.parametrize("bits", [1, 4, 8, 16])
def test_constant_rows_stay_finite_and_non_finite_rows_stay_non_finite(bits):
    values = torch.tensor([0.0, 3.0, torch.inf, torch.nan])[:, None].repeat(1, 64)
    zeros, threes, *non_finite_rows = send_and_receive(values, bits)
    assert not zeros.any()
    assert abs(threes.mean() - 3) < 0.03
    assert not torch.stack(non_finite_rows).isfinite().any()


def test_only_float_tensors_are_quantized_and_dtypes_are_preserved():
    exact = [torch.tensor([3, 2**40]), torch.zeros(0, 4), torch.tensor(1.5), torch.tensor([True])]
    strided = torch.randn(3, 8).bfloat16().t()
    data = serialize_message([*exact, strided], {"é": [1]}, 8)
    (*received_exact, received_strided), header = deserialize_message(data, CPU)
    torch.testing.assert_close(received_exact, exact, rtol=0, atol=0)
    torch.testing.assert_close(received_strided, strided, rtol=0, atol=0.05)
    assert header == {"é": [1]}
    assert torch.equal(send_and_receive(strided, 0), strided)


def test_serialised_bytes_follow_the_wire_format():
    data = serialize_message([torch.tensor([[1.5, -2.0]])], {"key": 7}, 0)
    metadata = b'[{"key":7},[0,0,8,1,2]]'
    expected = struct.pack("<I", len(metadata)) + metadata + struct.pack("<2f", 1.5, -2.0)
    assert data.numpy().tobytes() == expected
