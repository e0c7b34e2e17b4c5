"""An encoder with the pooling and the output layers of a sentence-transformers model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.formats.sentence_transformers import OutputLayer, SentenceSettings
from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.embedding.batches import create_pooling_bags
from megatron_ext.embedding.output_head import OutputHead
from megatron_ext.models import BertModel
from megatron_ext.models.costs import count_block_multiplications, estimate_lookup_cost
from megatron_ext.parallel import Stage

_POOLING_WEIGHTS = "pooling_weights"  # a key of `PackedBatch.extras`: [rows, pooling modes]


class EmbedderModel(BertModel):
    """One pipeline stage of an embedder. `compute_vectors` takes the output of `forward`.

    Args:
        config: The encoder's architecture. Its heads are ignored.
        stage: The pipeline stage.
        pooling: The pooling modes, whose outputs are concatenated.
        output_layers: The trainable layers after pooling.
    """

    def __init__(
        self,
        config: ModelConfig,
        stage: Stage,
        pooling: Sequence[str],
        output_layers: Sequence[OutputLayer],
    ) -> None:
        config = replace(
            config.without_decoder(),
            num_tokentypes=config.token_types,
            no_lm_head=True,
            bert_no_binary_head=True,
        )
        costs = [float(sum(count_block_multiplications(config)))] * config.num_layers
        costs[0] += estimate_lookup_cost(config)
        super().__init__(config, stage, stage.partition_layers(costs)[stage.index])
        self._pooling = pooling
        if not stage.is_first and hasattr(self, "words"):  # there is no tied output layer
            del self.words
        if stage.is_last:
            pooled_dimension = config.hidden_size * len(pooling)
            self.output_layers = OutputHead(output_layers, pooled_dimension, is_trainable=True)

    def ties(self) -> dict[str, set[int]]:
        return {"encoder.relative_positions.weight": set(range(self.stage.count))}

    def compute_vectors(self, hidden: Tensor, batch: BertBatch) -> Tensor:
        """Return fp32 [segments, dimension]: a vector for each text, then padding rows."""
        if batch.kept:
            pooled = hidden.index_select(0, batch.first_rows).float()
        else:
            offsets = batch.segments.cu_seqlens.long()
            weights = batch.extras[_POOLING_WEIGHTS].float().split(1, dim=1)
            parts = [
                _pool_segments(hidden.float(), mode, mode_weights, offsets)
                for mode, mode_weights in zip(self._pooling, weights, strict=True)
            ]
            pooled = torch.cat(parts, 1)
        parameter = next(self.output_layers.parameters(), pooled)
        return self.output_layers(pooled.to(parameter.dtype)).float()


def pack_embedder_batch(
    sequences: Sequence[np.ndarray],
    packer: Packer,
    settings: SentenceSettings,
    unpooled_counts: np.ndarray,
) -> BertBatch:
    """Pack token sequences for an `EmbedderModel`.

    Args:
        sequences: The token ids of each text.
        packer: Determines the padded lengths.
        settings: Provides the pooling modes.
        unpooled_counts: The number of leading tokens of each text that pooling excludes.
    """
    pooling = settings.pooling
    reads_first_token = pooling == ("cls",) and settings.include_prompt
    samples = [{"tokens": tokens} for tokens in sequences]
    batch = pack_bert_batch(samples, packer, scored_rows_only=reads_first_token)
    if not reads_first_token:
        lengths = np.fromiter(map(len, sequences), np.int64)
        weights = torch.zeros(batch.rows, len(pooling))
        for column, mode in enumerate(pooling):
            bags = create_pooling_bags(mode, lengths, unpooled_counts)
            weights[bags.rows, column] = 1.0 if bags.weights is None else bags.weights
        batch.extras[_POOLING_WEIGHTS] = weights
    return batch


def _pool_segments(hidden: Tensor, mode: str, weights: Tensor, offsets: Tensor) -> Tensor:
    """Reduce each segment's rows, with static shapes so that a CUDA graph can replay it."""
    if mode != "max":
        return torch.segment_reduce(hidden * weights, "sum", offsets=offsets, unsafe=True)
    masked = hidden.masked_fill(weights == 0, -torch.inf)
    maxima = torch.segment_reduce(masked, "max", offsets=offsets, unsafe=True)
    return maxima.masked_fill(maxima == -torch.inf, 0)
