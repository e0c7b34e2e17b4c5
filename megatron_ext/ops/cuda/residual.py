"""Fused bias, dropout, residual addition and normalization: one forward and one backward kernel.

Passing None for a pointer disables the corresponding part of a kernel.
"""

# mypy: disable-error-code="no-untyped-def"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from megatron_ext.ops.cuda.masks import derive_dropout_key, is_kept
from megatron_ext.ops.dropout import get_dropout_threshold

_TILE_ELEMENTS = 2048  # for four warps


def add_and_norm(x: Tensor | None, branch: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """The GPU implementation of `megatron_ext.ops.residual.add_and_norm`."""
    values = branch.values if branch else None
    bias = branch.bias if branch else None
    seed = branch.seed if branch else None
    outputs = _AddAndNorm.apply(
        *(None if tensor is None else tensor.contiguous() for tensor in (x, values)),
        bias,
        norm.weight if norm else None,
        getattr(norm, "bias", None),
        seed,
        get_dropout_threshold(branch.dropout, seed) if branch else 0,
        norm.eps if norm else 0.0,
        isinstance(norm, nn.LayerNorm),
    )
    return outputs[0], outputs[-1]


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, values, bias, gamma, beta, seed, dropout_threshold, epsilon, subtract_mean):
        residual_sum = x.view_as(x) if values is None else torch.empty_like(values)
        normed = None if gamma is None else torch.empty_like(residual_sum)
        row_count, hidden_size = residual_sum.shape
        moments = (
            None if gamma is None else residual_sum.new_empty(row_count, 2, dtype=torch.float32)
        )
        tiling = _choose_tiling(hidden_size)
        _compute_add_and_norm[(triton.cdiv(row_count, tiling["TILE_ROWS"]),)](
            x,
            values,
            bias,
            gamma,
            beta,
            seed,
            residual_sum,
            normed,
            moments,
            row_count,
            dropout_threshold,
            epsilon,
            subtract_mean,
            **tiling,
        )
        ctx.save_for_backward(None if gamma is None else residual_sum, gamma, moments, seed)
        ctx.dropout_threshold = dropout_threshold
        ctx.subtract_mean = subtract_mean
        ctx.set_materialize_grads(False)
        return (residual_sum,) if normed is None else (residual_sum, normed)

    @staticmethod
    def backward(ctx, *grads):
        residual_sum, gamma, moments, seed = ctx.saved_tensors
        grad_sum, grad_normed = (
            None if grad is None else grad.contiguous() for grad in (*grads, None)[:2]
        )
        grad_x = grad_sum if grad_normed is None else torch.empty_like(grad_normed)
        grad_values = torch.empty_like(grad_x) if ctx.dropout_threshold else grad_x
        row_count, hidden_size = grad_x.shape
        tiling = _choose_tiling(hidden_size)
        # Each program sums the parameter gradients over its own rows, because atomic additions
        # would be nondeterministic.
        multiprocessor_count = torch.cuda.get_device_properties(grad_x.device).multi_processor_count
        program_count = min(
            triton.cdiv(row_count, 4 * tiling["TILE_ROWS"]), 2 * multiprocessor_count
        )
        partial_grads = grad_x.new_empty(program_count, 3, hidden_size, dtype=torch.float32)
        _compute_add_and_norm_gradients[(program_count,)](
            grad_sum,
            grad_normed,
            residual_sum,
            gamma,
            moments,
            seed,
            grad_x,
            grad_values,
            partial_grads,
            row_count,
            ctx.dropout_threshold,
            ctx.subtract_mean,
            3 if hidden_size <= 2048 else 1,
            **tiling,
        )
        grads_and_flags = zip(
            (grad_x, grad_values, *partial_grads.sum(0)), ctx.needs_input_grad, strict=False
        )
        return *(grad if is_needed else None for grad, is_needed in grads_and_flags), *[None] * 4


def _choose_tiling(hidden_size: int) -> dict[str, int]:
    width = triton.next_power_of_2(hidden_size)
    row_count = max(1, _TILE_ELEMENTS // width)
    warp_count = min(16, 4 * max(1, width // _TILE_ELEMENTS))
    return {
        "HIDDEN_SIZE": hidden_size,
        "TILE_WIDTH": width,
        "TILE_ROWS": row_count,
        "num_warps": warp_count,
    }


@triton.jit
def _load_float32(Base, offsets, in_bounds):
    return tl.load(Base + offsets, in_bounds, 0.0).to(tl.float32)


@triton.jit
def _apply_dropout(values, key, rows, columns, DROPOUT_THRESHOLD: tl.constexpr):
    if DROPOUT_THRESHOLD > 0:
        keep_mask = is_kept(key, rows, columns, DROPOUT_THRESHOLD)
        values *= tl.where(keep_mask, 65536 / (65536 - DROPOUT_THRESHOLD), 0.0)
    return values


@triton.jit(do_not_specialize=["row_count", "Seed"])
def _compute_add_and_norm(
    X, Values, Bias, Gamma, Beta, Seed, Sum, Normed, Moments, row_count,
    DROPOUT_THRESHOLD: tl.constexpr, EPSILON: tl.constexpr, SUBTRACT_MEAN: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    offsets = rows.to(tl.int64) * HIDDEN_SIZE + columns
    in_bounds = (rows < row_count) & (columns < HIDDEN_SIZE)
    residual_sum = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    if X is not None:
        residual_sum = _load_float32(X, offsets, in_bounds)
    if Values is not None:
        values = _load_float32(Values, offsets, in_bounds)
        if Bias is not None:
            values += _load_float32(Bias, columns, columns < HIDDEN_SIZE)
        residual_sum += _apply_dropout(
            values, derive_dropout_key(Seed, 0, DROPOUT_THRESHOLD), rows, columns, DROPOUT_THRESHOLD
        )
        stored = residual_sum.to(Sum.dtype.element_ty)
        tl.store(Sum + offsets, stored, in_bounds)
        residual_sum = stored.to(tl.float32)  # normalize the rounded value that backward reads
    if Gamma is not None:
        mean = tl.zeros([TILE_ROWS, 1], tl.float32)
        if SUBTRACT_MEAN:
            mean = tl.sum(residual_sum, 1, keep_dims=True) / HIDDEN_SIZE
            residual_sum = tl.where(columns < HIDDEN_SIZE, residual_sum - mean, 0.0)
        inverse_std = tl.rsqrt(
            tl.sum(residual_sum * residual_sum, 1, keep_dims=True) / HIDDEN_SIZE + EPSILON
        )
        normed = residual_sum * inverse_std * _load_float32(Gamma, columns, columns < HIDDEN_SIZE)
        if Beta is not None:
            normed += _load_float32(Beta, columns, columns < HIDDEN_SIZE)
        tl.store(Normed + offsets, normed, in_bounds)
        tl.store(Moments + 2 * rows, mean, rows < row_count)
        tl.store(Moments + 2 * rows + 1, inverse_std, rows < row_count)


@triton.jit(do_not_specialize=["row_count", "Seed"])
def _compute_add_and_norm_gradients(
    GradSum, GradNormed, Sum, Gamma, Moments, Seed, GradX, GradValues, PartialGrads, row_count,
    DROPOUT_THRESHOLD: tl.constexpr, SUBTRACT_MEAN: tl.constexpr, STAGES: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, TILE_WIDTH)[None, :]
    key = derive_dropout_key(Seed, 0, DROPOUT_THRESHOLD)
    grad_bias = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    grad_gamma = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    grad_beta = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    if GradNormed is not None:
        gamma = _load_float32(Gamma, columns, columns < HIDDEN_SIZE)
    stride = tl.num_programs(0) * TILE_ROWS
    for first_row in tl.range(tl.program_id(0) * TILE_ROWS, row_count, stride, num_stages=STAGES):
        rows = (first_row + tl.arange(0, TILE_ROWS))[:, None]
        offsets = rows.to(tl.int64) * HIDDEN_SIZE + columns
        in_bounds = (rows < row_count) & (columns < HIDDEN_SIZE)
        grad = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
        if GradSum is not None:
            grad = _load_float32(GradSum, offsets, in_bounds)
        if GradNormed is not None:
            grad_normed = _load_float32(GradNormed, offsets, in_bounds)
            mean = _load_float32(Moments, 2 * rows, rows < row_count)
            inverse_std = _load_float32(Moments, 2 * rows + 1, rows < row_count)
            x_hat = (_load_float32(Sum, offsets, in_bounds) - mean) * inverse_std
            grad_gamma += grad_normed * x_hat
            grad_beta += grad_normed
            grad_x_hat = grad_normed * gamma
            projection = x_hat * tl.sum(grad_x_hat * x_hat, 1, keep_dims=True)
            if SUBTRACT_MEAN:
                projection += tl.sum(grad_x_hat, 1, keep_dims=True)
            grad += (grad_x_hat - projection * (1 / HIDDEN_SIZE)) * inverse_std
            tl.store(GradX + offsets, grad, in_bounds)
        if DROPOUT_THRESHOLD > 0:
            grad = _apply_dropout(grad, key, rows, columns, DROPOUT_THRESHOLD)
            tl.store(GradValues + offsets, grad, in_bounds)
        grad_bias += grad
    PartialGrads += tl.program_id(0) * 3 * HIDDEN_SIZE + columns
    tl.store(PartialGrads, tl.sum(grad_bias, 0, keep_dims=True), columns < HIDDEN_SIZE)
    tl.store(
        PartialGrads + HIDDEN_SIZE, tl.sum(grad_gamma, 0, keep_dims=True), columns < HIDDEN_SIZE
    )
    tl.store(
        PartialGrads + 2 * HIDDEN_SIZE, tl.sum(grad_beta, 0, keep_dims=True), columns < HIDDEN_SIZE
    )
