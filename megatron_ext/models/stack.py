"""A sequence of blocks, and the embeddings that precede it.

Shapes: T tokens, D hidden size.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.models import dropout
from megatron_ext.models.block import Block, BlockInput, create_norm
from megatron_ext.models.convolution import ConvolutionBlock
from megatron_ext.models.disentangled import RelativeEmbeddings, RelativeInputs
from megatron_ext.models.low_rank_blocks import BottleneckBlock, SvdBlock
from megatron_ext.models.relative import RelativePositionBias
from megatron_ext.ops.attention import create_position_bias
from megatron_ext.ops.residual import add_and_norm
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel import ColumnParallelLinear, Stage, VocabParallelEmbedding


class Embeddings(nn.Module):
    """Adds position and token-type embeddings to word embeddings, then applies norm and dropout.

    The word embedding is tied to the output layer, so the model holds it. If it is narrower than
    the hidden state, as in ELECTRA, a linear layer projects the result.

    Args:
        config: The model's architecture.
        with_types: Whether to create the token-type embedding, if the model has one.
    """

    def __init__(self, config: ModelConfig, with_types: bool = True) -> None:
        super().__init__()
        self.config = config
        self._dropout_probability = config.get_dropout("embeddings")
        size = config.word_size
        position_count = config.position_offset + config.max_position_embeddings
        is_learned = config.position_embedding_type == "learned_absolute"
        has_types = config.token_types and with_types
        self.positions = VocabParallelEmbedding(position_count, size) if is_learned else None
        self.types = VocabParallelEmbedding(config.token_types, size) if has_types else None
        self.norm = create_norm(config, size) if config.embedding_norm else None
        self.projection = (
            ColumnParallelLinear(size, config.hidden_size) if config.embedding_size else None
        )

    def forward(
        self, words_TD: Tensor, positions_T: Tensor, types_T: Tensor | None, seed: Tensor | None
    ) -> Tensor:
        x_TD = words_TD * self.config.word_size**0.5 if self.config.scale_embeddings else words_TD
        if self.positions:
            x_TD = x_TD + self.positions(positions_T + self.config.position_offset)
        if self.types and types_T is not None:
            # A model with one token type, such as RoBERTa, uses it for both texts of a pair.
            types_T = types_T.clamp_max(self.config.token_types - 1)
            x_TD = x_TD + F.embedding(types_T, self.types.weight)
        _, x_TD = add_and_norm(x_TD, None, self.norm)
        x_TD = dropout.apply_dropout(x_TD, self._dropout_probability, seed)
        return self.projection(x_TD) if self.projection else x_TD


class Stack(nn.Module):
    """One pipeline stage's blocks of an encoder or a decoder.

    Args:
        config: The model's architecture.
        layers: The blocks' indices in the encoder or decoder, which are also their keys in
            `blocks`. May be empty.
        stage: The pipeline stage.
        is_decoder: Whether the blocks are decoder blocks.
    """

    def __init__(
        self, config: ModelConfig, layers: range, stage: Stage, is_decoder: bool = False
    ) -> None:
        super().__init__()
        self.layers = layers
        self.group = stage.tensor
        self.last_layer = (config.decoder_num_layers if is_decoder else config.num_layers) - 1
        self._final_dropout = config.get_dropout("final_norm")
        offset = config.num_layers if is_decoder else 0
        self._model_layers = range(offset + layers.start, offset + layers.stop)

        layout = stage.layout
        recomputed_layers = layers
        if layout.recompute_granularity == "full" and layout.recompute_method == "block":
            recomputed_layers = layers[: layout.recompute_num_layers]
        self.blocks = nn.ModuleDict()
        for layer in layers:
            recompute = layout.recompute_granularity if layer in recomputed_layers else None
            block_class = get_block_class(config, offset + layer)
            self.blocks[str(layer)] = block_class(config, offset + layer, stage.tensor, recompute)
        self.relative_positions: RelativeEmbeddings | RelativePositionBias | None = None
        if layers and config.disentangled_terms and not is_decoder:
            self.relative_positions = RelativeEmbeddings(config, stage.tensor)
        elif layers and (config.position_embedding_type == "relative" or config.adds_relative_bias):
            self.relative_positions = RelativePositionBias(config, stage.tensor, not is_decoder)
        # The model applies these, since it holds the word embedding.
        has_embeddings = is_decoder and config.separate_decoder_embeddings and 0 in layers
        self.embeddings = Embeddings(config, with_types=False) if has_embeddings else None
        has_final_norm = self.last_layer in layers and not config.post_norm
        self.final_norm = create_norm(config) if has_final_norm else None

    def compute_position_bias(self, offsets: Tensor) -> Tensor | None:
        """Return the fp32 [heads on this rank, offsets] relative bias, if the model has one.

        Args:
            offsets: Key positions minus query positions.
        """
        return self.relative_positions(offsets) if self.relative_positions else None

    def create_position_bias(self, segments: Segments) -> Tensor | RelativeInputs | None:
        """Return the blocks' `BlockInput.position_bias`; None without relative positions."""
        if isinstance(self.relative_positions, RelativePositionBias):
            return create_position_bias(self.relative_positions, segments)
        return self.relative_positions(segments) if self.relative_positions else None

    def forward(self, x_TD: Tensor, inputs: BlockInput, seed: Tensor | None) -> Tensor:
        if self.relative_positions and not inputs.cache:
            inputs = replace(inputs, position_bias=self.create_position_bias(inputs.segments))
        seeds = None
        if seed is not None:
            seeds = dropout.derive_dropout_seeds(seed, self._model_layers, self.group)
        for index, layer in enumerate(self.layers):
            block_inputs = replace(
                inputs,
                seeds=None if seeds is None else seeds[index],
                kept=inputs.kept if layer == self.last_layer else None,
            )
            x_TD = self.blocks[str(layer)](x_TD, block_inputs)
        _, x_TD = add_and_norm(x_TD, None, self.final_norm)
        if self.final_norm is None or seeds is None or not self._final_dropout:
            return x_TD
        final_seed = dropout.derive_secondary_seed(seeds[-1, dropout.MLP_OUTPUT])
        return dropout.apply_dropout(x_TD, self._final_dropout, final_seed)


def get_block_class(config: ModelConfig, layer: int) -> type[Block]:
    """Return the class of the block with the zero-based index `layer`."""
    if config.cut and config.cut.layer == layer + 1:
        return SvdBlock if config.cut.method == "svd" else BottleneckBlock
    return ConvolutionBlock if config.convolution_size and layer == 0 else Block
