"""The base class of the text models: embeddings, an encoder, an optional decoder, and MLM heads."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.models.block import BlockInput, EncoderOutput, create_norm
from megatron_ext.models.stack import Embeddings, Stack
from megatron_ext.models.stage_model import StageModel
from megatron_ext.ops.residual import add_and_norm
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel import (
    IGNORE_INDEX,
    ColumnParallelLinear,
    Stage,
    TensorGroup,
    VocabParallelEmbedding,
)

# Replicated modules inside a stack that every tensor rank applies to all rows.
_UNSPLIT_MODULES = (".embeddings.", ".relative_positions.", ".convolution.")


class DecoderTokens(NamedTuple):
    """The packed input of a decoder. Segment i attends to segment i of the encoder."""

    tokens: Tensor
    positions: Tensor
    segments: Segments
    span_positions: Tensor | None = None


class LmHead(nn.Module):
    """The dense layer and norm before the tied output layer. It also holds that layer's bias.

    Args:
        config: The model's architecture.
        group: The word embedding's tensor group, across which the bias is sharded. None omits
            the bias.
    """

    def __init__(self, config: ModelConfig, group: TensorGroup | None) -> None:
        super().__init__()
        self.activation = config.head_activation
        self.dense = ColumnParallelLinear(
            config.hidden_size, config.word_size, bias=not config.disable_bias_linear
        )
        self.norm = create_norm(config, config.word_size)
        self.bias = group.shard_parameter(torch.zeros(config.vocab_size), dim=0) if group else None

    def forward(self, hidden: Tensor) -> Tensor:
        return add_and_norm(self.dense(hidden, self.activation), None, self.norm)[1]


class DiscriminatorHead(nn.Module):
    """ELECTRA's pretraining head, which scores whether each token was replaced."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.dense = ColumnParallelLinear(config.hidden_size, config.hidden_size)
        self.output = ColumnParallelLinear(config.hidden_size, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        """Return a logit for each row."""
        return self.output(self.dense(hidden, self.activation)).squeeze(1)


class TextModel(StageModel):
    """The first stage has the embeddings, and the last stage has the heads.

    With a decoder, the blocks of both stacks are partitioned across stages as one sequence. A
    stage then sends one tensor: the encoder's rows, followed by the decoder's from the stage at
    which the decoder starts.

    Args:
        config: The model's architecture.
        stage: The pipeline stage.
        layers: The indices of this stage's blocks. Decoder indices follow the encoder indices.
        layers_by_stage: `layers` for every stage. None builds no decoder.

    Attributes:
        decoder_start: The index of the stage that holds the first decoder block.
    """

    def __init__(
        self,
        config: ModelConfig,
        stage: Stage,
        layers: range,
        layers_by_stage: list[range] | None = None,
    ) -> None:
        super().__init__(config, stage)
        depth = config.num_layers
        self._has_decoder = layers_by_stage is not None
        self.decoder_start = stage.count
        self._encoder_end = stage.count - 1  # the stage that holds the last encoder block
        if layers_by_stage:
            self.decoder_start = _find_stage(layers_by_stage, depth)
            self._encoder_end = _find_stage(layers_by_stage, depth - 1)
        starts_decoder = stage.index == self.decoder_start
        # The embeddings and heads are outside the sequence-parallel region.
        vocab_group = stage.tensor.without_sequence_parallelism()
        self.has_tied_output = not (
            config.labels or (config.no_lm_head and config.untie_embeddings_and_output_weights)
        )
        if stage.is_first or (stage.is_last and self.has_tied_output) or starts_decoder:
            self.words = VocabParallelEmbedding(config.vocab_size, config.word_size, vocab_group)
        if stage.is_first:
            self.embeddings = Embeddings(config)
        self.encoder = Stack(config, range(depth)[layers.start : layers.stop], stage)
        if stage.is_last and not config.no_lm_head:
            self.lm_head = LmHead(config, vocab_group)
        if stage.is_last and not config.bert_no_binary_head:
            self.pooler = ColumnParallelLinear(config.hidden_size, config.hidden_size)
            self.sentence_head = ColumnParallelLinear(config.hidden_size, 2)
        if not self._has_decoder:
            return
        if starts_decoder and not (stage.is_first or config.separate_decoder_embeddings):
            self.embeddings = Embeddings(config, with_types=False)
        if starts_decoder and config.span_positions:
            self.span_positions = VocabParallelEmbedding(
                config.max_position_embeddings, config.hidden_size
            )
        decoder_layers = range(max(layers.start - depth, 0), max(layers.stop - depth, 0))
        self.decoder = Stack(config, decoder_layers, stage, is_decoder=True)

    def encode(self, batch: BertBatch, hidden: Tensor | None = None) -> Tensor:
        """Run this stage's encoder blocks.

        Args:
            batch: The packed micro-batch.
            hidden: The previous stage's output. The first stage embeds `batch.tokens` instead.
        """
        seed = self.get_dropout_seed(batch)
        if self.stage.is_first:
            embedded = self.embeddings(self.words(batch.tokens), batch.positions, batch.types, seed)
            hidden = self.stage.tensor.scatter_to_sequence_parallel_region(embedded)
        inputs = BlockInput(batch.segments, batch.positions, kept=batch.kept)
        return self.encoder(hidden, inputs, seed)

    def embed_decoder_tokens(
        self,
        tokens: Tensor,
        positions: Tensor,
        span_positions: Tensor | None = None,
        seed: Tensor | None = None,
    ) -> Tensor:
        """Return the input of the first decoder block, with all rows on every tensor rank."""
        words = self.words(tokens)
        if self.config.span_positions:
            words = words + self.span_positions(span_positions)
        return (self.decoder.embeddings or self.embeddings)(words, positions, None, seed)

    def run_decoder(
        self, batch: BertBatch, target: DecoderTokens, encoded: Tensor, hidden: Tensor | None
    ) -> Tensor:
        """Run this stage's decoder blocks.

        Args:
            batch: The encoder's micro-batch.
            target: The decoder's input.
            encoded: The encoder's output.
            hidden: The previous stage's decoder output. None embeds `target`.
        """
        group = self.stage.tensor
        seed = self.get_dropout_seed(batch)
        if hidden is None:
            embedding_seed = None if seed is None else seed - 1  # see `models.dropout`
            hidden = group.scatter_to_sequence_parallel_region(
                self.embed_decoder_tokens(
                    target.tokens, target.positions, target.span_positions, embedding_seed
                )
            )
        # One copy serves all blocks, so the encoder's gradient is all-reduced only once.
        encoder_output = EncoderOutput(
            group.copy_to_tensor_parallel_region(encoded), batch.segments
        )
        inputs = BlockInput(target.segments, target.positions, encoder_output=encoder_output)
        return self.decoder(hidden, inputs, seed)

    def run_stacks(
        self, batch: BertBatch, target: DecoderTokens, received: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Return this stage's encoder output and, from `decoder_start` on, its decoder output."""
        group = self.stage.tensor
        decoder_hidden = None
        if received is not None and self.stage.index > self.decoder_start:
            shard_count = group.size if group.sequence_parallel else 1
            received, decoder_hidden = received.split(
                [batch.rows // shard_count, len(target.tokens) // shard_count]
            )
        encoded = self.encode(batch, received)
        if self.stage.index < self.decoder_start:
            return (encoded,)
        return encoded, self.run_decoder(batch, target, encoded, decoder_hidden)

    def compute_encoder_losses(self, hidden: Tensor, batch: BertBatch) -> dict[str, Tensor]:
        """Return the summed `lm_loss` and `sop_loss`, for the heads that the model has."""
        losses = {}
        if not self.config.no_lm_head:
            masked = self.lm_head(hidden.index_select(0, batch.masked_rows))
            token_losses = self.words.cross_entropy(masked, batch.masked_labels, self.lm_head.bias)
            losses["lm_loss"] = token_losses.sum()
        if not self.config.bert_no_binary_head:
            logits = self.compute_sentence_logits(hidden.index_select(0, batch.first_rows)).float()
            losses["sop_loss"] = F.cross_entropy(
                logits, batch.sentence_labels, ignore_index=IGNORE_INDEX, reduction="sum"
            )
        return losses

    def compute_lm_logits(self, hidden: Tensor) -> Tensor:
        """Return the masked-LM head's [rows, vocabulary] logits."""
        return self.words.compute_logits(self.lm_head(hidden), self.lm_head.bias)

    def compute_sentence_logits(self, first_tokens: Tensor) -> Tensor:
        """Return [samples, 2] sentence-order logits, from each sample's first hidden state."""
        return self.sentence_head(self.pooler(first_tokens).tanh())

    def get_dropout_seed(self, batch: BertBatch) -> Tensor | None:
        """Return `batch.seed`, a random seed if the batch has none, or None in eval mode."""
        if not self.training:
            return None
        return torch.randint(2**62, ()).to(batch.tokens) if batch.seed is None else batch.seed

    def ties(self) -> dict[str, set[int]]:
        stage_count = self.stage.count
        embedding_stages = {0, self.decoder_start} if self._has_decoder else {0}
        encoder_stages = set(range(self._encoder_end + 1))
        output_stages = {stage_count - 1} if self.has_tied_output else set()
        ties = {
            "words.weight": embedding_stages | output_stages,
            "encoder.relative_positions.weight": encoder_stages,
            "decoder.relative_positions.weight": set(range(self.decoder_start, stage_count)),
        }
        if not self.config.separate_decoder_embeddings:
            names = ("positions.weight", "norm.weight", "norm.bias")
            ties |= {f"embeddings.{name}": embedding_stages for name in names}
        if self.config.disentangled_norm:
            for name in ("weight", "bias"):
                ties[f"encoder.relative_positions.norm.{name}"] = encoder_stages
        return {name: stages for name, stages in ties.items() if len(stages) > 1}

    def sees_split_rows(self, name: str) -> bool:
        is_in_stack = name.startswith(("encoder.", "decoder."))
        return is_in_stack and not any(module in name for module in _UNSPLIT_MODULES)

    def init_std(self, name: str) -> float:
        config = self.config
        if not name.endswith(("_output.weight", "mlp_down.weight")):
            return config.init_method_std
        # As in Megatron, scale the layers that add to the residual stream by the depth.
        depth = config.decoder_num_layers if name.startswith("decoder.") else config.num_layers
        return config.init_method_std / math.sqrt(2 * depth)


def _find_stage(layers_by_stage: list[range], layer: int) -> int:
    return next(index for index, layers in enumerate(layers_by_stage) if layer in layers)
