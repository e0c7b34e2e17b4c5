"""CPU attention with dropout or a long mask, which torch's flash kernel does not handle.

Shapes: H heads, Q queries, S keys, K head size.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.ops.attention import tiles
from megatron_ext.ops.attention.tiles import Tile, list_tiles
from megatron_ext.ops.dropout import create_bit_generator, draw_keep_mask, get_keep_scale
from megatron_ext.ops.matmul import get_gemm_dtype
from megatron_ext.ops.segments import AttentionPlan, split_heads

# Heads are processed in groups of about this many scores per thread, which stay in the CPU caches.
_SCORES_PER_THREAD = 2**18


@dataclass(frozen=True)
class _Chunk:
    """A range of heads in one tile of a sample."""

    tile: Tile
    heads: slice
    is_entire_sample: bool  # skips slicing, which costs as much as a short sample's GEMMs

    def select_queries(self, tensor_HQK: Tensor) -> Tensor:
        return tensor_HQK if self.is_entire_sample else tensor_HQK[self.heads, self.tile.queries]

    def select_keys(self, tensor_HSK: Tensor) -> Tensor:
        return tensor_HSK if self.is_entire_sample else tensor_HSK[self.heads, self.tile.keys]


class TiledAttention(torch.autograd.Function):
    """Attention with optional dropout, in memory that is linear in the sample length.

    A short sample saves its weights and mask: five bytes per score, where autograd saves twelve.
    A long sample saves only the generator's state, and the backward pass recomputes each tile.
    """

    @staticmethod
    def forward(
        ctx: Any, packed: Tensor, queries: Tensor | None, bias: Tensor | None, plan: AttentionPlan
    ) -> Tensor:
        heads = _split_heads_for_gemm(packed, queries)
        output = heads[0].new_empty(heads[0].shape)
        generator = create_bit_generator(plan.seed) if plan.dropout_threshold else None
        score_bmm = _create_scaled_bmm(output, plan.scale)
        keep_bmm = _create_scaled_bmm(output, get_keep_scale(plan.dropout_threshold))
        saved: list[Tensor | None] = []
        ctx.sample_chunks = []
        ctx.generator_states = []
        for q, k, v, out in split_by_sample(heads, plan, output):
            chunks = _list_chunks(q, k, plan)
            is_long = k.shape[1] > tiles.MAX_UNTILED_LENGTH
            ctx.sample_chunks.append((chunks, is_long))
            if is_long and generator:
                ctx.generator_states.append(generator.state)
            if not chunks:
                out.zero_()
            weights_and_masks = _compute_weights(chunks, q, k, bias, plan, generator, score_bmm)
            for chunk, (weights_HQS, keep_HQS) in zip(chunks, weights_and_masks, strict=True):
                kept_HQS = _apply_mask(weights_HQS, keep_HQS)
                chunk.select_queries(out).copy_(keep_bmm(kept_HQS, chunk.select_keys(v)))
                if not is_long:
                    saved += [weights_HQS, keep_HQS]
        output = output.to(packed.dtype)
        ctx.save_for_backward(packed, queries, bias, output, *saved)
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        packed, queries, bias, output, *saved = ctx.saved_tensors
        plan = ctx.plan
        heads = _split_heads_for_gemm(packed, queries)
        grad = grad.to(heads[0].dtype)
        # A long sample's key gradients are sums over tiles, which need more than 16 bits.
        has_long_samples = any(is_long for _, is_long in ctx.sample_chunks)
        grad_dtype = torch.promote_types(packed.dtype, torch.float32) if has_long_samples else None
        grad_packed = packed.new_empty(packed.shape, dtype=grad_dtype)
        grad_queries = None if queries is None else queries.new_empty(queries.shape)
        grad_heads = split_heads(grad_packed, grad_queries)
        grad_bias = None if bias is None else torch.zeros_like(bias)
        # Softmax backward subtracts sum(weights * weight gradients), which equals this sum.
        mean_grad = (grad * output).sum(-1, keepdim=True)
        samples = zip(
            ctx.sample_chunks,
            split_by_sample(heads, plan, grad, mean_grad),
            split_by_sample(grad_heads, plan),
            strict=True,
        )
        score_bmm = _create_scaled_bmm(grad, plan.scale)
        keep_bmm = _create_scaled_bmm(grad, get_keep_scale(plan.dropout_threshold))
        saved_pairs = batched(saved, 2, strict=True)
        generator = create_bit_generator(plan.seed) if plan.dropout_threshold else None
        generator_states = iter(ctx.generator_states)
        for (chunks, is_long), (q, k, v, grad_out, mean), sample_grads in samples:
            grad_q, grad_k, grad_v = sample_grads
            if is_long or not chunks:
                for sample_grad in sample_grads:
                    sample_grad.zero_()
            if is_long and generator:
                generator.state = next(generator_states)
            weights_and_masks: Iterator[Any] = (
                _compute_weights(chunks, q, k, bias, plan, generator, score_bmm)
                if is_long
                else saved_pairs
            )
            store = Tensor.add_ if is_long else Tensor.copy_
            for chunk in chunks:
                weights_HQS, keep_HQS = next(weights_and_masks)
                kept_HQS = _apply_mask(weights_HQS, keep_HQS)
                grad_out_HQK = chunk.select_queries(grad_out)
                store(chunk.select_keys(grad_v), keep_bmm(kept_HQS.mT, grad_out_HQK))
                grad_scores_HQS = keep_bmm(grad_out_HQK, chunk.select_keys(v).mT).mul_(kept_HQS)
                grad_scores_HQS.addcmul_(weights_HQS, chunk.select_queries(mean), value=-1)
                if grad_bias is not None:
                    chunk.tile.accumulate_bias_gradient(grad_bias[chunk.heads], grad_scores_HQS)
                chunk.select_queries(grad_q).copy_(score_bmm(grad_scores_HQS, chunk.select_keys(k)))
                store(
                    chunk.select_keys(grad_k),
                    score_bmm(grad_scores_HQS.mT, chunk.select_queries(q)),
                )
        return grad_packed.to(packed.dtype), grad_queries, grad_bias, None


def split_by_sample(
    heads: tuple[Tensor, ...], plan: AttentionPlan, *query_tensors: Tensor
) -> Iterator[tuple[Tensor, ...]]:
    """Yield each sample's query, key, value and rows of `query_tensors`, with heads first.

    The empty segments that pad a batch are omitted, unless it has no other segment.
    """
    q, k, v = heads
    query_lengths = plan.queries.lengths.tolist()
    key_lengths = plan.keys.lengths.tolist()
    while len(key_lengths) > 1 and not (query_lengths[-1] or key_lengths[-1]):
        del query_lengths[-1], key_lengths[-1]
    tensors_and_lengths = [(q, query_lengths), (k, key_lengths), (v, key_lengths)]
    tensors_and_lengths += [(tensor, query_lengths) for tensor in query_tensors]
    return zip(
        *(tensor.transpose(0, 1).split(sizes, 1) for tensor, sizes in tensors_and_lengths),
        strict=True,
    )


def _split_heads_for_gemm(packed: Tensor, queries: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = (heads.to(get_gemm_dtype(heads)) for heads in split_heads(packed, queries))
    return q, k, v


def _create_scaled_bmm(like: Tensor, scale: float) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a `torch.bmm` that multiplies by `scale` inside the GEMM, without another pass."""
    return partial(torch.baddbmm, like.new_zeros(()), beta=0, alpha=scale)


def _list_chunks(q_HQK: Tensor, k_HSK: Tensor, plan: AttentionPlan) -> list[_Chunk]:
    head_count, query_count, _ = q_HQK.shape
    key_count = k_HSK.shape[1]
    chunks = []
    for tile in list_tiles(query_count, key_count, plan, tiles.MAX_UNTILED_LENGTH):
        group_size = torch.get_num_threads() * max(1, _SCORES_PER_THREAD // math.prod(tile.shape))
        is_entire_sample = group_size >= head_count and tile.shape == (query_count, key_count)
        chunks += [
            _Chunk(tile, slice(start, start + group_size), is_entire_sample)
            for start in range(0, head_count, group_size)
        ]
    return chunks


def _compute_weights(
    chunks: list[_Chunk],
    q_HQK: Tensor,
    k_HSK: Tensor,
    bias: Tensor | None,
    plan: AttentionPlan,
    generator: np.random.BitGenerator | None,
    score_bmm: Callable[[Tensor, Tensor], Tensor],
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield each chunk's attention weights, and its dropout mask if `generator` is set."""
    head_count = len(q_HQK)
    score_bias = None
    keep_HQS = None
    for chunk in chunks:
        # One mask covers all heads of a tile, so that it does not depend on the thread count.
        if chunk.heads.start == 0:
            score_bias = chunk.tile.create_score_bias(bias, plan, q_HQK.dtype)
            if generator:
                shape = head_count, *chunk.tile.shape
                keep_HQS = draw_keep_mask(generator, shape, plan.dropout_threshold)
        scores_HQS = score_bmm(chunk.select_queries(q_HQK), chunk.select_keys(k_HSK).mT)
        if score_bias is not None:
            scores_HQS += score_bias if len(score_bias) == 1 else score_bias[chunk.heads]
        yield scores_HQS.softmax(-1), None if keep_HQS is None else keep_HQS[chunk.heads]


def _apply_mask(weights_HQS: Tensor, keep_HQS: Tensor | None) -> Tensor:
    return weights_HQS if keep_HQS is None else weights_HQS * keep_HQS
