"""Variable-length attention over packed samples. No token attends to another sample."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.ops.attention import tiles
from megatron_ext.ops.attention.cpu import compute_cpu_attention
from megatron_ext.ops.dropout import get_dropout_threshold
from megatron_ext.ops.segments import AttentionPlan, Segments


@dataclass(frozen=True)
class Queries:
    """Queries that are separate from the keys. Query segment i attends to key segment i."""

    heads: Tensor  # [rows, heads, head size]
    segments: Segments


def attention(
    packed: Tensor,
    segments: Segments,
    queries: Queries | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> Tensor:
    """Compute attention within each packed sample.

    Args:
        packed: Query, key and value, [rows, heads, 3, head size]. With `queries`, only key and
            value, [rows, heads, 2, head size]. Its gradient is written in the same layout, which
            saves a copy.
        segments: The sample boundaries of `packed`.
        queries: Separate queries, as in cross-attention.
        causal: Whether to mask keys after the query's position.
        window: The number of keys that a query attends to on each side of its position.
        scale: The scaling factor of the scores. The default is `head size ** -0.5`.
        bias: A relative position bias from `create_position_bias`.
        dropout: The dropout probability of the attention weights.
        seed: The dropout seed, an int64 scalar on the device. None disables dropout.

    Returns:
        The context vectors, [query rows, heads, head size].
    """
    plan = AttentionPlan(
        queries=segments if queries is None else queries.segments,
        keys=segments,
        window_left=window,
        window_right=0 if causal else window,
        scale=packed.shape[-1] ** -0.5 if scale is None else scale,
        dropout_threshold=get_dropout_threshold(dropout, seed),
        seed=seed,
    )
    query_heads = None if queries is None else queries.heads
    if packed.is_cuda:
        from megatron_ext.ops.cuda.attention import FlashAttention

        with torch.cuda.device_of(packed):
            return FlashAttention.apply(packed, query_heads, bias, plan)
    return compute_cpu_attention(packed, query_heads, bias, plan)


def create_position_bias(compute_scores: Callable[[Tensor], Tensor], segments: Segments) -> Tensor:
    """Create a self-attention bias in the layout of the device's kernel, to share between blocks.

    Args:
        compute_scores: Maps relative positions (key minus query) to fp32 scores, [heads,
            positions].
        segments: The sample boundaries.
    """
    device = segments.cu_seqlens.device
    if device.type == "cuda":  # [heads, 2 * max_distance], padded to full tiles
        max_distance = -(-segments.max_seqlen // 128) * 128
        return compute_scores(torch.arange(-max_distance, max_distance, device=device)).contiguous()
    max_length = max(1, int(segments.lengths.max()))
    table = compute_scores(torch.arange(1 - max_length, max_length))
    is_long = max_length > tiles.MAX_UNTILED_LENGTH
    return table if is_long else tiles.expand_bias_table(table, max_length)
