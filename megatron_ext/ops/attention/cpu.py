"""Packed attention on CPUs, in memory that is linear in the sample length.

Shapes: B samples, H heads, Q queries, S keys, K head size.
"""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.ops.attention import tiles
from megatron_ext.ops.attention.cpu_training import TiledAttention, split_by_sample
from megatron_ext.ops.attention.tiles import Tile, list_tiles
from megatron_ext.ops.matmul import get_gemm_dtype
from megatron_ext.ops.segments import AttentionPlan, split_heads


def compute_cpu_attention(
    packed: Tensor, queries: Tensor | None, bias: Tensor | None, plan: AttentionPlan
) -> Tensor:
    """Compute `attention` on a CPU. `ops.attention.tiles` describes the layouts of `bias`."""
    if plan.dropout_threshold:
        return TiledAttention.apply(packed, queries, bias, plan)
    if not torch.is_grad_enabled():
        return _compute_inference_attention(packed, queries, bias, plan)
    if _needs_mask(bias, plan) and plan.keys.lengths.max(initial=0) > tiles.MAX_UNTILED_LENGTH:
        return TiledAttention.apply(packed, queries, bias, plan)  # torch would save the mask
    query_count = plan.queries.lengths.max(initial=0)
    key_count = plan.keys.lengths.max(initial=0)
    mask = _create_mask(Tile(slice(0, query_count), slice(0, key_count)), bias, plan, packed)
    samples = split_by_sample(split_heads(packed, queries), plan)
    return torch.cat([_attend_within_sample(q, k, v, mask, plan) for q, k, v in samples])


def _attend_within_sample(
    q_HQK: Tensor, k_HSK: Tensor, v_HSK: Tensor, mask: Tensor | None, plan: AttentionPlan
) -> Tensor:
    """Return one sample's [Q, H, K] context vectors. `mask` covers the longest sample."""
    query_count = q_HQK.shape[1]
    key_count = k_HSK.shape[1]
    if not (query_count and key_count):
        return q_HQK.transpose(0, 1) * 0
    if mask is not None:
        mask = mask[:, :, :query_count, :key_count]
    context_BHQK = _run_flash_kernel(q_HQK[None], k_HSK[None], v_HSK[None], mask, plan)
    return context_BHQK.squeeze(0).transpose(0, 1)  # indexing would copy in the backward pass


def _needs_mask(bias: Tensor | None, plan: AttentionPlan) -> bool:
    """Return whether torch's kernel needs a mask tensor. It has a flag for causal attention."""
    return bias is not None or plan.window_left is not None or bool(plan.window_right)


def _create_mask(
    tile: Tile, bias: Tensor | None, plan: AttentionPlan, packed: Tensor
) -> Tensor | None:
    """Return the additive [1, H or 1, Q, S] mask of `tile`, or None if the kernel needs none."""
    if not _needs_mask(bias, plan) or 0 in tile.shape:
        return None
    score_bias = tile.create_score_bias(bias, plan, get_gemm_dtype(packed))
    assert score_bias is not None
    return score_bias[None]


def _run_flash_kernel(
    q_BHQK: Tensor, k_BHSK: Tensor, v_BHSK: Tensor, mask: Tensor | None, plan: AttentionPlan
) -> Tensor:
    """Run torch's flash kernel, which saves no attention weights and has no dropout."""
    dtype = get_gemm_dtype(q_BHQK)
    return F.scaled_dot_product_attention(
        q_BHQK.to(dtype),
        k_BHSK.to(dtype),
        v_BHSK.to(dtype),
        mask,
        is_causal=mask is None and plan.window_right == 0,
        scale=plan.scale,
    ).to(q_BHQK.dtype)


def _compute_inference_attention(
    packed: Tensor, queries: Tensor | None, bias: Tensor | None, plan: AttentionPlan
) -> Tensor:
    """Compute consecutive samples of equal length as one batch.

    No sample is padded, so its result does not depend on the other samples.
    """
    q, k, v = split_heads(packed, queries)
    output = q.new_empty(q.shape)
    if plan.window_left is not None:  # tiles skip the keys outside the window
        max_untiled_length = 2 * (tiles.QUERIES_PER_TILE + plan.window_left)
    else:
        max_untiled_length = tiles.MAX_UNTILED_LENGTH if _needs_mask(bias, plan) else len(k)
    lengths = zip(plan.queries.lengths.tolist(), plan.keys.lengths.tolist(), strict=True)
    query_start = 0
    key_start = 0
    for (query_count, key_count), samples in groupby(lengths):
        sample_count = len(list(samples))
        if not key_count:
            output[query_start : query_start + sample_count * query_count] = 0
        for tile in list_tiles(query_count, key_count, plan, max_untiled_length):
            query_range = (query_start, sample_count, query_count, tile.queries)
            key_range = (key_start, sample_count, key_count, tile.keys)
            context_BHQK = _run_flash_kernel(
                _view_batch(q, *query_range),
                _view_batch(k, *key_range),
                _view_batch(v, *key_range),
                _create_mask(tile, bias, plan, packed),
                plan,
            )
            _view_batch(output, *query_range).copy_(context_BHQK)
        query_start += sample_count * query_count
        key_start += sample_count * key_count
    return output


def _view_batch(
    heads: Tensor, first_row: int, sample_count: int, length: int, positions: slice
) -> Tensor:
    """View `positions` of consecutive samples in [rows, H, K] `heads` as [B, H, positions, K]."""
    row_stride, head_stride, feature_stride = heads.stride()
    return heads.as_strided(
        (sample_count, heads.shape[1], positions.stop - positions.start, heads.shape[2]),
        (length * row_stride, head_stride, row_stride, feature_stride),
        heads.storage_offset() + (first_row + positions.start) * row_stride,
    )
