"""An encoder-decoder: a BERT encoder, and a causal decoder with cross-attention."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.glm_batch import GlmBatch
from megatron_ext.models.costs import partition_encoder_decoder
from megatron_ext.models.text_model import DecoderTokens, TextModel
from megatron_ext.parallel import Stage, TensorGroup, VocabParallelEmbedding


class GlmOutput(NamedTuple):
    """The [tokens, hidden] output of each stack, replicated across tensor ranks."""

    encoder: Tensor
    decoder: Tensor


class OutputBias(nn.Module):
    """BART's `final_logits_bias`. It is not trained, as in `transformers`."""

    def __init__(self, vocab_size: int, group: TensorGroup) -> None:
        super().__init__()
        self.bias = group.shard_parameter(torch.zeros(vocab_size), dim=0).requires_grad_(False)


class GlmModel(TextModel):
    """One pipeline stage of an encoder-decoder.

    Args:
        config: The model's architecture.
        stage: The pipeline stage. Default: the entire model on one rank.
        target_length_ratio: Target tokens per source token, for balancing the stages.
    """

    def __init__(
        self, config: ModelConfig, stage: Stage | None = None, target_length_ratio: float = 0.25
    ) -> None:
        stage = stage or Stage()
        layers_by_stage = partition_encoder_decoder(
            config, stage, target_length_ratio, config.vocab_size
        )
        super().__init__(config, stage, layers_by_stage[stage.index], layers_by_stage)
        vocab_group = stage.tensor.without_sequence_parallelism()
        if stage.is_last and config.untie_embeddings_and_output_weights:
            self.output = VocabParallelEmbedding(config.vocab_size, config.hidden_size, vocab_group)
        if stage.is_last and config.has_output_bias:
            self.output_bias = OutputBias(config.vocab_size, vocab_group)

    def forward(self, batch: GlmBatch, received: Tensor | None = None) -> Tensor | GlmOutput:
        """Return the next stage's input or, on the last stage, the outputs of both stacks."""
        outputs = self.run_stacks(batch, _get_decoder_tokens(batch), received)
        if self.stage.is_last:
            return GlmOutput(*map(self.stage.tensor.gather_from_sequence_parallel_region, outputs))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def decode(self, batch: GlmBatch, encoded: Tensor, hidden: Tensor | None = None) -> Tensor:
        """Run this stage's decoder blocks.

        Args:
            batch: The packed micro-batch.
            encoded: The encoder's output.
            hidden: The previous stage's decoder output. None embeds `batch.decoder_tokens`.
        """
        return self.run_decoder(batch, _get_decoder_tokens(batch), encoded, hidden)

    def logits(self, batch: GlmBatch, encoded: Tensor | None = None) -> Tensor:
        """Return [decoder rows, vocabulary] logits. The model must have one pipeline stage.

        Args:
            batch: The packed micro-batch.
            encoded: The result of `encode(batch)`, to avoid running the encoder again.
        """
        decoded = self.decode(batch, self.encode(batch) if encoded is None else encoded)
        return self.compute_output_logits(
            self.stage.tensor.gather_from_sequence_parallel_region(decoded)
        )

    def compute_output_logits(self, decoded: Tensor) -> Tensor:
        """Return [rows, vocabulary] logits on every tensor rank, from the decoder's output."""
        return self._get_output_layer().compute_logits(
            self._scale_decoder_output(decoded), self._get_output_bias()
        )

    def losses(
        self, output: GlmOutput, batch: GlmBatch, label_smoothing: float = 0.0
    ) -> dict[str, Tensor]:
        """Return the loss of each head, summed over its targets.

        Args:
            output: The last stage's output.
            batch: The packed micro-batch.
            label_smoothing: The label smoothing factor, applied to `decoder_loss` only.
        """
        token_losses = self._get_output_layer().cross_entropy(
            self._scale_decoder_output(output.decoder),
            batch.decoder_labels,
            self._get_output_bias(),
            smoothing=label_smoothing,
        )
        encoder_losses = self.compute_encoder_losses(output.encoder, batch)
        return encoder_losses | {"decoder_loss": token_losses.sum()}

    def input_rows(self, batch: GlmBatch) -> int:
        return batch.rows + len(batch.decoder_tokens) * (self.stage.index > self.decoder_start)

    def _get_output_layer(self) -> VocabParallelEmbedding:
        return self.output if self.config.untie_embeddings_and_output_weights else self.words

    def _get_output_bias(self) -> Tensor | None:
        return self.output_bias.bias if self.config.has_output_bias else None

    def _scale_decoder_output(self, decoded: Tensor) -> Tensor:
        return decoded * self.config.hidden_size**-0.5 if self.config.scale_logits else decoded


def _get_decoder_tokens(batch: GlmBatch) -> DecoderTokens:
    return DecoderTokens(
        batch.decoder_tokens, batch.decoder_positions, batch.decoder_segments, batch.span_positions
    )
