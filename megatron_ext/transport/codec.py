"""Quantization of activations and gradients to 1-16 bits per value, with one scale per row.

Each row is first rotated by a randomised Hadamard transform. That spreads a transformer's outlier
features over the whole row, so the values are nearly Gaussian and suit a uniform quantizer.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

_MAX_HADAMARD_SIZE = 256
# By bit width, the uniform step with the least mean squared error on a standard normal
# distribution (Max, 1960). At greater bit widths, no value is clipped.
_OPTIMAL_GAUSSIAN_STEPS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335}


def quantize_tensor(values: Tensor, bits: int) -> Tensor:
    """Quantize each row (the last dimension) of `values` to `bits` bits per value.

    A row with a non-finite value is still non-finite after dequantization.

    Returns:
        A uint8 tensor on the CPU: one bfloat16 scale per row, then the packed codes.
    """
    rows = values.detach().float().reshape(-1, values.shape[-1]) * _create_signs(values)
    rows = _apply_hadamard_transform(rows)
    zero_point = (2**bits - 1) / 2
    abs_max = rows.abs().amax(1, keepdim=True)
    if bits in _OPTIMAL_GAUSSIAN_STEPS:
        rows = rows / abs_max.clamp_min(1e-37)  # Keeps the squares from underflowing.
        mean_square = rows.square().mean(1, keepdim=True)
        step = (_OPTIMAL_GAUSSIAN_STEPS[bits] * mean_square.sqrt()).clamp_max(1 / zero_point)
        codes = _round_to_codes(rows, step, zero_point)
        # Rounding and clipping reduce a row's norm. With this scale, the projection of the
        # dequantized row onto the original row has the original row's norm.
        mean_product = (rows * (codes - zero_point)).mean(1, keepdim=True)
        scales = (abs_max * mean_square / mean_product.clamp_min(1e-37)).bfloat16()
    else:
        # The margin keeps bfloat16 rounding from shrinking the range below `abs_max`.
        scales = (abs_max / zero_point * (1 + 2**-8)).bfloat16()
        codes = _round_to_codes(rows, scales.float(), zero_point)
    scale_bytes = scales.cpu().view(torch.uint8).flatten()
    return torch.cat([scale_bytes, _pack_codes(codes.int().cpu(), bits)])


def dequantize_tensor(data: Tensor, shape: torch.Size, bits: int, device: torch.device) -> Tensor:
    """Return the float32 tensor of `shape`, on `device`, that `quantize_tensor` encoded."""
    row_count = shape[:-1].numel()
    scales = data[: 2 * row_count].clone().view(torch.bfloat16).to(device).float()
    codes = _unpack_codes(data[2 * row_count :], shape.numel(), bits)
    codes = codes.to(device).view(row_count, shape[-1])
    rows = codes.float().sub_((2**bits - 1) / 2).mul_(scales[:, None])
    return _apply_hadamard_transform(rows).mul_(_create_signs(rows)).view(shape)


def count_quantized_bytes(shape: Sequence[int], bits: int) -> int:
    """Return the length of `quantize_tensor`'s result for a tensor of `shape`."""
    value_count = math.prod(shape)
    byte_plane_count, bit_plane_count = divmod(bits, 8)
    code_bytes = byte_plane_count * value_count + bit_plane_count * -(-value_count // 8)
    return 2 * math.prod(shape[:-1]) + code_bytes


def _round_to_codes(rows: Tensor, step: Tensor, zero_point: float) -> Tensor:
    return (rows / step).nan_to_num_(0).add_(zero_point).round_().clamp_(0, 2 * zero_point)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Store one byte plane for each full 8 bits, then one bit plane for each remaining bit."""
    flat_codes = codes.flatten().numpy()
    byte_aligned_bits = bits - bits % 8
    planes = [(flat_codes >> shift).astype(np.uint8) for shift in range(0, byte_aligned_bits, 8)]
    for shift in range(byte_aligned_bits, bits):
        planes.append(np.packbits(flat_codes & 1 << shift != 0))
    return torch.from_numpy(np.concatenate(planes))


def _unpack_codes(data: Tensor, code_count: int, bits: int) -> Tensor:
    byte_aligned_bits = bits - bits % 8
    codes = np.zeros(code_count, np.int32)
    byte_planes, bit_planes = np.split(data.numpy(), [code_count * byte_aligned_bits // 8])
    for index, plane in enumerate(byte_planes.reshape(-1, code_count)):
        codes |= plane.astype(np.int32) << 8 * index
    for shift, plane in enumerate(bit_planes.reshape(-1, -(-code_count // 8)), byte_aligned_bits):
        codes |= np.unpackbits(plane, count=code_count).astype(np.int32) << shift
    return torch.from_numpy(codes)


def _apply_hadamard_transform(rows: Tensor) -> Tensor:
    """Apply a block-diagonal orthonormal Hadamard transform, which is its own inverse."""
    block_size = math.gcd(rows.shape[1], _MAX_HADAMARD_SIZE)
    # The matrix is a Kronecker product, and two small matmuls need fewer FLOPs than a large one.
    inner_size = min(block_size, 16)
    outer_matrix = _create_hadamard_matrix(block_size // inner_size).to(rows.device)
    blocks = rows.reshape(-1, inner_size) @ _create_hadamard_matrix(inner_size).to(rows.device)
    return (outer_matrix @ blocks.view(-1, len(outer_matrix), inner_size)).view(rows.shape)


@cache
def _create_hadamard_matrix(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    order_two = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    return torch.kron(order_two, _create_hadamard_matrix(size // 2))


def _create_signs(values: Tensor) -> Tensor:
    """Return a fixed pseudo-random sign for each column of `values`.

    Without the signs, the Hadamard transform would concentrate a row's mean in one element.
    """
    indices = torch.arange(values.shape[-1], device=values.device)
    return 1.0 - 2 * (indices * indices * 2654435761 >> 15 & 1)
