"""Counts the matmul FLOPs of a training step from the shapes of its micro-batches."""

import numpy as np
import torch
from numpy.typing import NDArray

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.data.glm_batch import GlmBatch
from megatron_ext.data.packing import PackedBatch
from megatron_ext.models.costs import count_block_multiplications

# Dense 16-bit tensor-core TFLOP/s, by a part of the device's name. The first match applies.
_PEAK_TFLOPS = {
    "GB200": 2500,
    "B200": 2250,
    "GH200": 989,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A40": 150,
    "A10": 125,
    "RTX 4090": 165,
    "V100 PCIE": 112,
    "V100": 125,
    "T4": 65,
}


def get_peak_tflops(device_name: str) -> float | None:
    """Return the peak 16-bit throughput of a GPU, or None for an unknown one or a partition."""
    words = f" {device_name.replace('-', ' ')} "
    matches = (peak for name, peak in _PEAK_TFLOPS.items() if f" {name} " in words)
    return None if " MIG " in words else next(matches, None)


def count_training_flops(config: ModelConfig, batch: PackedBatch, device: torch.device) -> int:
    """Return the FLOPs of the entire model's forward and backward pass on `batch`.

    Activation recomputation and the optimizer are not counted, and neither are custom heads.
    """
    linear_count, score_count = _count_encoder_multiplications(config, batch, device)
    if isinstance(batch, GlmBatch) or config.heads_read_decoder:
        decoder_linear_count, decoder_score_count = _count_decoder_multiplications(config, batch)
        linear_count += decoder_linear_count
        score_count += decoder_score_count
    linear_count += _count_head_multiplications(config, batch)
    # Attention has two matmuls forward and four backward. A flash kernel repeats one in backward.
    uses_flash_kernel = device.type == "cuda" or not config.get_dropout("attention_weights")
    attention_matmul_count = 7 if uses_flash_kernel else 6
    if config.disentangled_terms:  # each position term scores twice as many offsets as keys
        attention_matmul_count = 6 + 6 * len(config.disentangled_terms)
    projection_size = config.num_attention_heads * config.head_size
    return 2 * (3 * linear_count + attention_matmul_count * projection_size * score_count)


def _count_encoder_multiplications(
    config: ModelConfig, batch: PackedBatch, device: torch.device
) -> tuple[int, int]:
    """Return the multiplications of the linear layers, and the attention scores per head."""
    qkv_count, other_count = count_block_multiplications(config)
    lengths = batch.segments.lengths
    linear_count = batch.rows * (config.num_layers * (qkv_count + other_count))
    linear_count += batch.rows * (config.embedding_size or 0) * config.hidden_size
    score_counts = []
    for layer in range(config.num_layers):
        window = config.get_window(layer) if device.type == "cuda" else None  # a CPU only masks
        key_counts = lengths if window is None else np.minimum(lengths, 2 * window + 1)
        score_counts.append(_count_scores(lengths, key_counts))
    if isinstance(batch, BertBatch) and batch.kept and not config.heads_read_decoder:
        # After its QKV projection, the last block computes only the rows that the losses read.
        linear_count -= (batch.rows - len(batch.kept.indices)) * other_count
        has_bias = config.position_embedding_type == "relative" or config.adds_relative_bias
        has_window = config.get_window(config.num_layers - 1) is not None
        if not (has_bias or has_window or config.disentangled_terms):
            score_counts[-1] = _count_scores(batch.kept.segments.lengths, lengths)
    return linear_count, sum(score_counts)


def _count_decoder_multiplications(config: ModelConfig, batch: PackedBatch) -> tuple[int, int]:
    """Like `_count_encoder_multiplications`. A classifier's decoder reads the encoder's tokens."""
    target = batch.decoder_segments if isinstance(batch, GlmBatch) else batch.segments
    cross_count = 2 * config.hidden_size * config.num_attention_heads * config.head_size
    linear_count = target.row_count * (sum(count_block_multiplications(config)) + cross_count)
    linear_count += batch.rows * cross_count
    score_count = _count_scores(target.lengths, target.lengths + batch.segments.lengths)
    return config.decoder_num_layers * linear_count, config.decoder_num_layers * score_count


def _count_head_multiplications(config: ModelConfig, batch: PackedBatch) -> int:
    if not isinstance(batch, BertBatch):
        return 0
    hidden_size = config.hidden_size
    count = 0
    if not config.no_lm_head:
        count += len(batch.masked_rows) * config.word_size * (hidden_size + config.vocab_size)
    if config.labels or not config.bert_no_binary_head:
        count += len(batch.first_rows) * hidden_size * (hidden_size + (len(config.labels) or 2))
    if isinstance(batch, GlmBatch):
        count += len(batch.decoder_tokens) * hidden_size * config.vocab_size
    return count


def _count_scores(query_counts: NDArray[np.int64], key_counts: NDArray[np.int64]) -> int:
    return int(query_counts @ key_counts)
