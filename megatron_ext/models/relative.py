"""T5's relative position bias: a learned attention score for each head and distance bucket."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.parallel import TensorGroup
from megatron_ext.parallel.shards import to_local


class RelativePositionBias(nn.Module):
    """A [buckets, heads] embedding, sharded by head.

    Args:
        config: The model's architecture.
        group: The tensor-parallel group.
        bidirectional: Whether half of the buckets are for keys that follow the query.
    """

    def __init__(self, config: ModelConfig, group: TensorGroup, bidirectional: bool) -> None:
        super().__init__()
        self.bidirectional = bidirectional
        self.max_distance = config.relative_attention_max_distance
        shape = (config.relative_attention_num_buckets, config.num_attention_heads)
        self.weight = group.shard_parameter(torch.zeros(shape), dim=1)

    def forward(self, offsets: Tensor) -> Tensor:
        """Return the [heads on this rank, offsets] bias, for key minus query positions."""
        weight = to_local(self.weight)
        bucket_count = len(weight) // (2 if self.bidirectional else 1)
        distances = offsets.abs() if self.bidirectional else (-offsets).clamp_min(0)
        # Half of the buckets hold one distance each. The rest grow geometrically to `max_distance`.
        exact_count = bucket_count // 2
        log_ratios = (distances.clamp_min(exact_count).float() / exact_count).log()
        fractions = log_ratios / math.log(self.max_distance / exact_count)
        log_buckets = exact_count + (fractions * (bucket_count - exact_count)).long()
        buckets = torch.where(
            distances < exact_count, distances, log_buckets.clamp_max(bucket_count - 1)
        )
        buckets = buckets + bucket_count * (offsets > 0) * self.bidirectional
        return F.embedding(buckets, weight.float()).t()
