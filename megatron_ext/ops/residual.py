"""Fused bias, dropout, residual addition and normalization."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_ext.ops.dropout import (
    create_bit_generator,
    draw_keep_mask,
    get_dropout_threshold,
    get_keep_scale,
)

Norm = nn.LayerNorm | nn.RMSNorm


@dataclass(frozen=True)
class Branch:
    """The operands of a residual branch, `dropout(values + bias)`, for `add_and_norm` to fuse."""

    values: Tensor
    bias: Tensor | None = None
    dropout: float = 0.0
    seed: Tensor | None = None  # an int64 scalar on the device; None disables dropout


def add_and_norm(
    x: Tensor | None, branch: Branch | None, norm: Norm | None
) -> tuple[Tensor, Tensor]:
    """Add a residual branch to `x` and normalize the sum.

    Use the returned sum in place of `x` even if `branch` is None: the GPU kernel then adds both
    gradients of `x` in one pass.

    Args:
        x: The residual stream, or None to use only `branch`.
        branch: The branch to add, or None to use only `x`.
        norm: The normalization layer, or None to skip normalization.

    Returns:
        The sum, and the normalized sum.
    """
    first_input = x if branch is None else branch.values
    assert first_input is not None
    if branch is None and norm is None:
        return first_input, first_input
    if first_input.is_cuda:
        from megatron_ext.ops.cuda import residual

        with torch.cuda.device_of(first_input):
            return residual.add_and_norm(x, branch, norm)
    residual_sum = first_input if branch is None else _add_branch(x, branch)
    return residual_sum, residual_sum if norm is None else norm(residual_sum)


def _add_branch(x: Tensor | None, branch: Branch) -> Tensor:
    values = branch.values if branch.bias is None else branch.values + branch.bias
    if not (threshold := get_dropout_threshold(branch.dropout, branch.seed)):
        if x is None:
            return values
        # Adding the bias made a copy, which can be overwritten.
        is_copy = branch.bias is not None and values.dtype == x.dtype
        return values.add_(x) if is_copy else x + values
    keep_mask = draw_keep_mask(create_bit_generator(branch.seed), values.shape, threshold)
    return torch.addcmul(
        values.new_zeros(()) if x is None else x, values, keep_mask, value=get_keep_scale(threshold)
    )
