"""Partitioning sources into decoding batches."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_ext.models import GlmModel


class BatchLimits(NamedTuple):
    """The batch size beyond which throughput stops improving."""

    max_hypotheses: int
    max_source_tokens: int


BATCH_LIMITS = {"cpu": BatchLimits(640, 2**14), "cuda": BatchLimits(5120, 2**17)}
_CPU_MEMORY_BUDGET_BYTES = 2**32


def plan_batches(
    lengths: Sequence[int],
    model: GlmModel,
    beam_size: int,
    max_new_tokens: int,
    batch_size: int | None,
) -> list[list[int]]:
    """Partition source indices into batches by descending length, identically on all replica ranks.

    Args:
        lengths: Token count of each source.
        model: Any stage of the model on this rank.
        beam_size: Hypotheses per source.
        max_new_tokens: Maximum number of decoding steps.
        batch_size: Sources per batch, or None to derive it from the device's limits and memory.
    """
    weight = next(model.parameters())
    config = model.config
    limits = BATCH_LIMITS[weight.device.type]
    memory_budget = _CPU_MEMORY_BUDGET_BYTES
    if weight.is_cuda:
        # Half the memory, rounded down to a power of two: GPUs of one type differ slightly in size.
        total_memory = torch.cuda.get_device_properties(weight.device).total_memory
        memory_budget = 1 << (total_memory // 2).bit_length() - 1
    kv_elements = 2 * config.decoder_num_layers * config.num_attention_heads * config.head_size
    kv_bytes_per_token = kv_elements * weight.element_size() // model.stage.tensor.size
    remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batches = []
    while remaining:
        max_length = lengths[remaining[0]]
        # The KV cache if every hypothesis reaches `max_new_tokens`, and four fp32 logit copies.
        source_bytes = kv_bytes_per_token * (max_length + beam_size * max_new_tokens)
        source_bytes += 16 * beam_size * config.vocab_size
        max_sources = min(
            limits.max_hypotheses // beam_size,
            limits.max_source_tokens // max_length,
            memory_budget // source_bytes,
        )
        # Use equal batch sizes, so that the last batch is not nearly empty.
        batch_count = -(-len(remaining) // max(1, max_sources))
        size = batch_size or -(-len(remaining) // batch_count)
        batches.append(remaining[:size])
        remaining = remaining[size:]
    return batches
