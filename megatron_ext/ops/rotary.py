"""Rotary position embeddings (Su et al. 2021).

Shapes: T tokens, H heads, K head size.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_ext.ops.fusion import compile_on_gpu


@compile_on_gpu
def apply_rotary_embedding(qkv_TH3K: Tensor, positions_T: Tensor, base: float) -> Tensor:
    """Apply rotary position embeddings to the queries and keys.

    Feature i of a head is paired with feature i + K / 2.

    Args:
        qkv_TH3K: Queries, keys and values, [tokens, heads, 3, head size].
        positions_T: The position of each token in its sample.
        base: The base of the rotation frequencies.
    """
    head_size = qkv_TH3K.shape[-1]
    frequencies = 1.0 / base ** (
        torch.arange(0, head_size, 2, device=qkv_TH3K.device).float() / head_size
    )
    angles = positions_T[:, None, None, None] * frequencies
    cos = angles.cos()
    sin = angles.sin()
    if qkv_TH3K.is_cpu:
        return _EagerRotation.apply(qkv_TH3K, cos, sin)
    queries_and_keys, values = qkv_TH3K.split([2, 1], dim=2)
    first_half, second_half = queries_and_keys.chunk(2, dim=-1)
    rotated = torch.cat(
        [first_half * cos - second_half * sin, second_half * cos + first_half * sin], dim=-1
    )
    return torch.cat([rotated.to(values.dtype), values], dim=2)


class _EagerRotation(torch.autograd.Function):
    """The rotation without a compiler. Its backward pass is the opposite rotation."""

    @staticmethod
    def forward(ctx: Any, qkv_TH3K: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate_queries_and_keys(qkv_TH3K, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad_TH3K: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate_queries_and_keys(grad_TH3K, cos, -sin), None, None


def _rotate_queries_and_keys(qkv_TH3K: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate by angles of shape [T, 1, 1, K / 2], in three passes.

    CPU kernels are slow on rows of K / 2 elements, so each pass covers both a query and its key.
    """
    half_size = cos.shape[-1]
    x = qkv_TH3K.to(torch.promote_types(qkv_TH3K.dtype, cos.dtype)).contiguous()
    output = x * torch.cat([cos, cos, torch.ones_like(cos)], 2).tile(2)
    # The zeros separate the query's second half from the key's first half.
    sin = torch.cat([sin, torch.zeros_like(sin), sin], 2).flatten(2)
    first_halves = slice(0, 3 * half_size)
    second_halves = slice(half_size, 4 * half_size)
    rows = x.flatten(2)
    output_rows = output.view(rows.shape)
    output_rows[..., first_halves].addcmul_(rows[..., second_halves], sin, value=-1)
    output_rows[..., second_halves].addcmul_(rows[..., first_halves], sin)
    return output.to(qkv_TH3K.dtype)
