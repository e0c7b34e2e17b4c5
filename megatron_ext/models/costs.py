"""Estimated multiplications per token, used to balance blocks across pipeline stages."""

import itertools

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.parallel.stages import Stage, partition_costs

# The typical fraction of tokens that the masked-LM loss scores.
MASKED_FRACTION = 0.15


def count_block_multiplications(config: ModelConfig) -> tuple[int, int]:
    """Return the multiplications per token of a block's QKV and of its other linear layers."""
    hidden_size = config.hidden_size
    projection_size = config.num_attention_heads * config.head_size
    mlp_columns = (3 if config.gated_mlp else 2) * config.mlp_size
    return 3 * hidden_size * projection_size, hidden_size * (projection_size + mlp_columns)


def count_head_multiplications(config: ModelConfig) -> float:
    """Return the masked-LM head's multiplications per token, averaged over all tokens."""
    if config.no_lm_head:
        return 0.0
    return MASKED_FRACTION * config.hidden_size * (config.hidden_size + config.vocab_size)


def estimate_lookup_cost(config: ModelConfig) -> float:
    """Return the word embedding's per-token cost, which is due to its dense gradient."""
    return 0.01 * config.hidden_size * config.vocab_size


def partition_encoder_decoder(
    config: ModelConfig, stage: Stage, target_length_ratio: float, output_size: int
) -> list[range]:
    """Return each stage's block indices. Decoder indices follow the encoder indices.

    Args:
        config: The model's architecture.
        stage: Any stage of the pipeline.
        target_length_ratio: Decoder tokens per encoder token.
        output_size: The number of logits that the head computes for each decoder token.
    """
    depth = config.num_layers
    qkv_cost, other_cost = count_block_multiplications(config)
    block_cost = float(qkv_cost + other_cost)
    # Keys and values are projected for source tokens; queries and outputs for target tokens.
    cross_attention_cost = (qkv_cost * 2 / 3) * (1 + target_length_ratio)
    decoder_block_cost = target_length_ratio * block_cost + cross_attention_cost
    costs = [block_cost] * depth + [decoder_block_cost] * config.decoder_num_layers
    costs[0] += estimate_lookup_cost(config)
    costs[depth] += estimate_lookup_cost(config)
    output_cost = target_length_ratio * config.hidden_size * output_size
    costs[-1] += count_head_multiplications(config) + output_cost
    split_rank = stage.layout.pipeline_model_parallel_split_rank
    if split_rank is None:
        return stage.partition_layers(costs)
    partitions = [
        *partition_costs(costs[:depth], split_rank),
        *partition_costs(costs[depth:], stage.count - split_rank),
    ]
    boundaries = itertools.accumulate(map(len, partitions), initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(boundaries)]
