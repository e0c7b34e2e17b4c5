"""Forward and backward kernels of cross entropy over logits of shape [rows, columns].

Columns from index `class_count` on are padding, and are ignored.
"""

import torch
from torch import Tensor

from megatron_ext.ops.fusion import compile_on_gpu


@compile_on_gpu
def compute_log_sum_exp(logits: Tensor, class_count: int) -> Tensor:
    """Return the fp32 log-sum-exp of the first `class_count` columns of each row."""
    return _mask_padding(logits, class_count).logsumexp(1)


@compile_on_gpu
def compute_cross_entropy_gradient(
    logits: Tensor,
    class_count: int,
    log_sum_exp: Tensor,
    targets: Tensor,
    target_probability: float,
    smoothing_probability: float,
    scales: Tensor,
) -> Tensor:
    """Return the gradient of the logits: `(softmax - label distribution) * scales`.

    Args:
        logits: This rank's columns of the logits.
        class_count: The number of columns that are not padding.
        log_sum_exp: Each row's log-sum-exp over the full vocabulary.
        targets: Each row's target column. It is out of range if another rank holds the target.
        target_probability: The probability added at the target column.
        smoothing_probability: The probability that label smoothing adds at every column.
        scales: The gradient of each row's loss.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    label_distribution = (
        torch.where(columns == targets[:, None], target_probability, 0.0) + smoothing_probability
    )
    grad = ((logits - log_sum_exp[:, None]).exp() - label_distribution) * scales[:, None]
    return torch.where(columns < class_count, grad, 0).to(logits.dtype)


def compute_softmax(logits: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return the fp32 softmax and log-sum-exp of each row's first `class_count` columns.

    On a CPU, exponentials cost more than memory traffic, so the backward pass reuses the softmax.
    """
    if class_count < logits.shape[1]:
        logits = _mask_padding(logits, class_count)
    probabilities = logits.softmax(1, dtype=torch.float32)
    return probabilities, logits.amax(1).float() - probabilities.amax(1).log()


def compute_gradient_from_softmax(
    probabilities: Tensor,
    class_count: int,
    shard_probabilities: Tensor,
    targets: Tensor,
    target_probability: float,
    smoothing_probability: float,
    scales: Tensor,
) -> Tensor:
    """Compute `compute_cross_entropy_gradient` from the output of `compute_softmax`.

    `shard_probabilities` is each row's total probability of this rank's columns.
    """
    grad = probabilities * (shard_probabilities * scales)[:, None]
    if smoothing_probability:
        grad[:, :class_count].sub_(scales[:, None], alpha=smoothing_probability)
    is_local = (targets >= 0) & (targets < class_count)
    target_grads = is_local * scales * -target_probability
    return grad.scatter_add_(1, (targets * is_local)[:, None], target_grads[:, None])


def _mask_padding(logits: Tensor, class_count: int) -> Tensor:
    columns = torch.arange(logits.shape[1], device=logits.device)
    return torch.where(columns < class_count, logits.float(), -torch.inf)
