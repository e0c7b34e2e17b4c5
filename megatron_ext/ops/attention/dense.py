"""Attention of a few queries over padded keys, for incremental decoding.

Shapes: B source sequences, W hypotheses per source, H heads, S keys, K head size.
"""

from contextlib import nullcontext

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is excluded, because it builds an execution plan for every new shape.
_GPU_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def compute_dense_attention(
    q_THK: Tensor, kv_B2HSK: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Return the context vectors, [B x W, H x K].

    Args:
        q_THK: One query per hypothesis, T = B x W.
        kv_B2HSK: The keys and values. Those beyond the last dimension of `mask` are not read.
        mask: The additive attention mask, [B, H, W, S].
        scale: The scaling factor of the scores, or None for `K ** -0.5`.
    """
    q_BHWK = q_THK.unflatten(0, (len(kv_B2HSK), -1)).transpose(1, 2)
    keys, values = kv_B2HSK[:, :, :, : mask.shape[-1]].unbind(1)
    with sdpa_kernel(_GPU_KERNELS) if q_THK.is_cuda else nullcontext():
        context_BHWK = F.scaled_dot_product_attention(q_BHWK, keys, values, mask, scale=scale)
    return context_BHWK.transpose(1, 2).reshape(len(q_THK), -1)
