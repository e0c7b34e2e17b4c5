"""The seed of each dropout site, and dropout that is not fused with a residual sum.

Every mask is a function of the micro-batch's seed, so recomputation and resuming reproduce it.
The encoder's embeddings use that seed itself, the decoder's use `seed - 1`, and the blocks count
up from `seed + 1`.
"""

import math

import torch
from torch import Tensor

from megatron_ext.ops.residual import Branch, add_and_norm
from megatron_ext.parallel import TensorGroup

# The index of each site among a block's seeds.
_SEEDS_PER_BLOCK = 5
ATTENTION_WEIGHTS, CROSS_WEIGHTS, ATTENTION_OUTPUT, CROSS_OUTPUT, MLP_OUTPUT = range(
    _SEEDS_PER_BLOCK
)
# The first two sites act on attention heads, which are always sharded across tensor ranks.
_SHARDED_SITE_COUNT = 2
# Larger than any offset that `derive_dropout_seeds` adds.
_SECONDARY_SEED_OFFSET = 1 << 48
# The GPU kernel keeps an entire row in registers.
_MAX_ROW_SIZE = 4096


def derive_dropout_seeds(seed: Tensor, layers: range, group: TensorGroup) -> Tensor:
    """Return the [layers, sites] seeds of a range of blocks.

    Args:
        seed: The micro-batch's seed, an int64 scalar.
        layers: The block indices. Decoder indices follow the encoder indices.
        group: The tensor-parallel group.
    """
    indices = torch.arange(
        layers.start * _SEEDS_PER_BLOCK, layers.stop * _SEEDS_PER_BLOCK, device=seed.device
    )
    seeds = (seed + 1 + indices).view(-1, _SEEDS_PER_BLOCK)
    if group.rank:
        # Only sharded activations get a seed per rank. Ranks must drop the same elements of a
        # replicated activation, or their replicated weights diverge.
        site_count = _SEEDS_PER_BLOCK if group.sequence_parallel else _SHARDED_SITE_COUNT
        seeds[:, :site_count] += group.rank << 32
    return seeds


def derive_secondary_seed(seed: Tensor | None) -> Tensor | None:
    """Return an independent seed for an activation that is sharded like the site of `seed`.

    Family-specific dropout sites use secondary seeds, so the other sites' seeds stay unchanged.
    """
    return None if seed is None else seed + _SECONDARY_SEED_OFFSET


def apply_dropout(values: Tensor, probability: float, seed: Tensor | None) -> Tensor:
    """Apply dropout to a [rows, size] tensor. A `seed` of None disables it."""
    if seed is None or not probability:
        return values
    size = values.shape[1]
    rows = values if size <= _MAX_ROW_SIZE else values.reshape(-1, math.gcd(size, _MAX_ROW_SIZE))
    return add_and_norm(None, Branch(rows, None, probability, seed), None)[0].view_as(values)
