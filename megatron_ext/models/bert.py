"""BERT: an encoder with a tied masked-LM head and a sentence-order head."""

from dataclasses import replace

import torch
from torch import Tensor

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.models.costs import (
    MASKED_FRACTION,
    count_block_multiplications,
    count_head_multiplications,
    estimate_lookup_cost,
    partition_encoder_decoder,
)
from megatron_ext.models.text_model import DecoderTokens, TextModel
from megatron_ext.parallel import Stage


class BertModel(TextModel):
    """One pipeline stage of BERT, or of any model that outputs a hidden state per input token.

    If `config.heads_read_decoder` is set, as in BART's classifiers, that state is the output of a
    decoder, whose input is the same tokens shifted right.

    Args:
        config: The model's architecture.
        stage: The pipeline stage. Default: the entire model on one rank.
        layers: The indices of the stage's blocks; may be empty. Default: a balanced partition.
            It must be None if the model runs a decoder.
    """

    def __init__(
        self, config: ModelConfig, stage: Stage | None = None, layers: range | None = None
    ) -> None:
        stage = stage or Stage()
        layers_by_stage = None
        if config.heads_read_decoder:
            if layers is not None:
                raise TypeError("`layers` does not apply to a model that runs a decoder.")
            layers_by_stage = partition_encoder_decoder(config, stage, 1.0, output_size=0)
            layers = layers_by_stage[stage.index]
        elif layers is None:
            layers = _select_stage_layers(config, stage)
        super().__init__(config, stage, layers, layers_by_stage)
        self.stream_count = 2 if config.heads_read_decoder else 1

    def forward(self, batch: BertBatch, received: Tensor | None = None) -> Tensor:
        """Return this stage's output. `received` is the previous stage's output.

        The last stage returns [rows, hidden] on every tensor rank: a row for each token, or for
        each index of `batch.kept`. `batch.first_rows` and `batch.masked_rows` index both forms.
        """
        if self.config.heads_read_decoder:
            return self._run_with_decoder(batch, received)
        output = self.encode(batch, received)
        if not self.stage.is_last:
            return output
        return self.stage.tensor.gather_from_sequence_parallel_region(output)

    def losses(self, hidden: Tensor, batch: BertBatch) -> dict[str, Tensor]:
        """Return each loss, summed over its targets, from the last stage's output."""
        return self.compute_encoder_losses(hidden, batch)

    def input_rows(self, batch: BertBatch) -> int:
        if self.config.heads_read_decoder:
            return batch.rows * (1 + (self.stage.index > self.decoder_start))
        follows_last_block = self.encoder.layers.start == self.config.num_layers
        return len(batch.kept.indices) if batch.kept and follows_last_block else batch.rows

    def shift_tokens_right(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the decoder's input: each sample's start token, then all but its last token."""
        assert self.config.decoder_start_id is not None
        return tokens.roll(1).masked_fill_(positions == 0, self.config.decoder_start_id)

    def _run_with_decoder(self, batch: BertBatch, received: Tensor | None) -> Tensor:
        tokens = self.shift_tokens_right(batch.tokens, batch.positions)
        target = DecoderTokens(tokens, batch.positions, batch.segments)
        outputs = self.run_stacks(replace(batch, kept=None), target, received)
        if not self.stage.is_last:
            return torch.cat(outputs)
        decoded = self.stage.tensor.gather_from_sequence_parallel_region(outputs[1])
        return decoded.index_select(0, batch.kept.indices) if batch.kept else decoded


def _select_stage_layers(config: ModelConfig, stage: Stage) -> range:
    qkv_cost, other_cost = count_block_multiplications(config)
    costs = [float(qkv_cost + other_cost)] * config.num_layers
    # After its QKV projection, the last block computes only the rows that the losses read.
    costs[-1] = qkv_cost + MASKED_FRACTION * other_cost + count_head_multiplications(config)
    costs[0] += estimate_lookup_cost(config)
    return stage.partition_layers(costs)[stage.index]
