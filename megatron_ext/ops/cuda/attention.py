"""Packed attention on GPUs: the autograd function that launches the Triton kernels."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from megatron_ext.ops.cuda import attention_kernels as kernels
from megatron_ext.ops.segments import AttentionPlan, Segments, split_heads


class Tiling(NamedTuple):
    """Kernel tile configuration. `size` is the row count of both query tiles and key tiles."""

    size: int
    stage_count: int  # Triton's `num_stages`: the depth of the load pipeline


class FlashAttention(torch.autograd.Function):
    """The GPU implementation of `attention`."""

    @staticmethod
    def forward(
        ctx: Any, packed: Tensor, queries: Tensor | None, bias: Tensor | None, plan: AttentionPlan
    ) -> Tensor:
        inputs = packed.contiguous(), None if queries is None else queries.contiguous(), bias
        output = packed.new_empty(split_heads(packed, queries)[0].shape)
        padded_row_count = len(output) + len(plan.keys.cu_seqlens) * kernels.ALIGNMENT.value
        log_sum_exp = packed.new_empty(padded_row_count * packed.shape[1], dtype=torch.float32)
        _launch_kernel(kernels.compute_attention, plan.queries, plan, *inputs, output, log_sum_exp)
        ctx.save_for_backward(*inputs, output, log_sum_exp)
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        packed, queries, bias, output, log_sum_exp = ctx.saved_tensors
        plan = ctx.plan
        grad = grad.contiguous()
        deltas = torch.empty_like(log_sum_exp)
        grads = torch.empty_like(packed), None if queries is None else torch.empty_like(queries)
        grad_q, grad_k, grad_v = split_heads(*grads)
        # Each program writes its own copy of the bias gradient, so that the sum is deterministic.
        tile_count, _, sample_count = _compute_grid(packed, plan.queries)
        grad_biases = (
            None if bias is None else bias.new_zeros(sample_count * tile_count, *bias.shape)
        )
        inputs = plan, packed, queries, bias, grad, log_sum_exp, deltas
        _launch_kernel(
            kernels.compute_query_gradients, plan.queries, *inputs, output, grad_q, grad_biases
        )
        _launch_kernel(kernels.compute_key_value_gradients, plan.keys, *inputs, grad_k, grad_v)
        return *grads, None if grad_biases is None else grad_biases.sum(0), None


def _choose_tiling(packed: Tensor) -> Tiling:
    """Choose the tiling for the dtype and head size of `packed`.

    `Tiling(64, 3)` was the fastest of two dozen configurations on an H100. The other tilings fit
    in the shared memory of any GPU.
    """
    head_size = packed.shape[3]
    if packed.element_size() == 2 and head_size <= 128:
        return Tiling(64, 3) if head_size <= 64 else Tiling(64, 1)
    return Tiling(32, 1) if head_size <= 64 else Tiling(16, 1)


def _compute_grid(packed: Tensor, tiled_segments: Segments) -> tuple[int, int, int]:
    return (
        triton.cdiv(tiled_segments.max_seqlen, _choose_tiling(packed).size),
        packed.shape[1],
        len(tiled_segments.cu_seqlens) - 1,
    )


def _launch_kernel(
    kernel: Any,
    tiled_segments: Segments,
    plan: AttentionPlan,
    packed: Tensor,
    queries: Tensor | None,
    bias: Tensor | None,
    *extra_tensors: Tensor | None,
) -> None:
    _, head_count, projection_count, head_size = packed.shape
    tiling = _choose_tiling(packed)
    kernel[_compute_grid(packed, tiled_segments)](
        *split_heads(packed, queries),
        bias,
        *extra_tensors,
        plan.queries.cu_seqlens,
        plan.keys.cu_seqlens,
        plan.seed,
        0 if bias is None else bias.shape[1] // 2,  # max_distance
        plan.scale,
        plan.dropout_threshold,
        plan.window_left,
        plan.window_right,
        head_count,
        head_size,
        max(16, triton.next_power_of_2(head_size)),  # PADDED_SIZE
        head_size * (projection_count if queries is None else 1),  # Q_STRIDE
        head_size * projection_count,  # K_STRIDE
        tiling.size,
        num_stages=tiling.stage_count,
    )
