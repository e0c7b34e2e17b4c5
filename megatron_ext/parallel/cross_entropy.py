"""Cross entropy over logits whose vocabulary dimension is sharded across tensor ranks."""

from typing import Any

import torch
from torch import Tensor

from megatron_ext.ops.softmax import (
    compute_cross_entropy_gradient,
    compute_gradient_from_softmax,
    compute_log_sum_exp,
    compute_softmax,
)
from megatron_ext.parallel.tensor_group import ONE_RANK, TensorGroup

IGNORE_INDEX = -100  # the target of a row that has no loss; any negative value works


def vocab_parallel_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    group: TensorGroup = ONE_RANK,
    label_smoothing: float = 0.0,
    vocab_size: int | None = None,
) -> Tensor:
    """Compute the cross entropy of each target without gathering the logits.

    Args:
        logits: This rank's shard of the logits, [..., local vocabulary size].
        targets: Token ids, [...]. A negative id is ignored.
        group: The tensor-parallel group that shards the vocabulary.
        label_smoothing: As in `F.cross_entropy`.
        vocab_size: The full vocabulary size. Required if the shards are uneven or end in padding
            columns.

    Returns:
        The fp32 loss of each target, identical on all ranks, and 0 for ignored targets.
    """
    vocab_size = vocab_size or logits.shape[-1] * group.size
    losses = _VocabParallelCrossEntropy.apply(
        logits.flatten(0, -2), targets.flatten(), group, label_smoothing, vocab_size
    )
    return losses.view(targets.shape)


class _VocabParallelCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        group: TensorGroup,
        smoothing: float,
        vocab_size: int,
    ) -> Tensor:
        vocab_range = group.get_local_range(vocab_size)
        has_target = targets >= 0
        local_targets = targets - vocab_range.start
        is_local = (local_targets >= 0) & (local_targets < len(vocab_range))
        target_logits = logits.gather(1, (local_targets * is_local)[:, None])[:, 0].float()
        # The loss is the log-sum-exp minus the expected logit under the label distribution.
        expected_logits = torch.where(is_local, target_logits, 0) * (1 - smoothing)
        if smoothing:
            expected_logits += logits[:, : len(vocab_range)].sum(1, dtype=torch.float32) * (
                smoothing / vocab_size
            )
        if logits.is_cpu:
            scores, local_log_sum_exp = compute_softmax(logits, len(vocab_range))
        else:
            scores = logits
            local_log_sum_exp = compute_log_sum_exp(logits, len(vocab_range))
        log_sum_exp = local_log_sum_exp
        if group.size > 1:
            gathered = group.run_collective(
                torch.stack([log_sum_exp, expected_logits])[None], "gather"
            )
            log_sum_exp = gathered[:, 0].logsumexp(0)
            expected_logits = gathered[:, 1].sum(0)
        # The statistic that extends this rank's `scores` to a softmax over the full vocabulary.
        normalizer = (local_log_sum_exp - log_sum_exp).exp() if logits.is_cpu else log_sum_exp
        ctx.save_for_backward(scores, normalizer, local_targets, has_target)
        ctx.class_count = len(vocab_range)
        ctx.target_probability = 1 - smoothing
        ctx.smoothing_probability = smoothing / vocab_size
        return torch.where(has_target, log_sum_exp - expected_logits, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        scores, normalizer, local_targets, has_target = ctx.saved_tensors
        compute_gradient = (
            compute_gradient_from_softmax if scores.is_cpu else compute_cross_entropy_gradient
        )
        grad_logits = compute_gradient(
            scores.detach(),
            ctx.class_count,
            normalizer,
            local_targets,
            ctx.target_probability,
            ctx.smoothing_probability,
            grad * has_target,
        )
        return grad_logits, None, None, None, None
