"""Incremental decoding through one pipeline stage's decoder blocks, with a KV cache.

Shapes: B sources, W hypotheses per source, T = B x W rows, S source tokens, H heads on this rank,
K head size.

The hypotheses of a source share one KV cache, to which each step appends W entries. An attention
mask restricts each hypothesis to its ancestors' entries, so reordering the beam copies no keys.
"""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.generation.replay import get_graph_replayer
from megatron_ext.generation.search import BeamUpdate
from megatron_ext.models import GlmModel
from megatron_ext.models.block import Block, BlockInput
from megatron_ext.ops.attention.dense import compute_dense_attention
from megatron_ext.ops.segments import Segments

# On a GPU, lengths are padded to this multiple, which aligns masks and needs fewer CUDA graphs.
_GPU_LENGTH_MULTIPLE = 16


class StageDecoder:
    """Holds one batch's KV caches for one stage, and runs the stage one step at a time.

    Args:
        model: The stage.
        encoder_output: The encoder's packed hidden states.
        source_segments: One segment per source in `encoder_output`, and none for its padding.
        beam_size: Hypotheses per source.
        max_new_tokens: Maximum number of steps.
    """

    def __init__(
        self,
        model: GlmModel,
        encoder_output: Tensor,
        source_segments: Segments,
        beam_size: int,
        max_new_tokens: int,
    ) -> None:
        self.model = model
        self._source_segments = source_segments
        self._beam_size = beam_size
        self._length = 0
        self._length_multiple = _GPU_LENGTH_MULTIPLE if encoder_output.is_cuda else 1
        self._max_length = self._pad_length(max_new_tokens)
        self._graph_key = object()  # identifies the CUDA graphs of this decoder
        device = encoder_output.device
        source_positions = torch.arange(self._pad_length(source_segments.max_seqlen), device=device)
        rows_BS = source_segments.cu_seqlens[:-1, None] + source_positions
        is_padding_BS = rows_BS >= source_segments.cu_seqlens[1:, None]
        self._cross_mask = encoder_output.new_zeros(rows_BS.shape)
        self._cross_mask.masked_fill_(is_padding_BS, -torch.inf)
        rows_BS.masked_fill_(is_padding_BS, 0)
        # Keys and values by block, each [B, 2, H, entries, K].
        self._cross_caches: dict[nn.Module, Tensor] = {}
        self._self_caches: dict[nn.Module, Tensor] = {}
        for block in model.decoder.blocks.values():
            kv_BSH2K = cast(Block, block).project_encoder_output(encoder_output)[rows_BS]
            self._cross_caches[block] = kv_BSH2K.permute(0, 3, 2, 1, 4).contiguous()
            self._self_caches[block] = torch.empty_like(self._cross_caches[block][:, :, :, :0])
        # [B, W, entries]: 0 where a self-attention cache entry is an ancestor, and -inf elsewhere.
        self._ancestor_mask = encoder_output.new_empty(len(source_segments.lengths), beam_size, 0)
        self._diagonal_mask = encoder_output.new_ones(beam_size).diag().log()
        # The relative position bias of each cache entry at the last step. Earlier steps use a
        # suffix of it.
        bias = model.decoder.compute_position_bias(
            torch.arange(1 - self._max_length, self._length_multiple, device=device)
        )
        self._position_bias = (
            None
            if bias is None
            else bias.to(encoder_output).repeat_interleave(beam_size, 1)[:, None]
        )

    def decode_step(self, update: BeamUpdate, hidden: Tensor | None) -> Tensor:
        """Return this stage's hidden states [T, hidden size] for the next position.

        Args:
            update: The tokens that the search selected, and their parent hypotheses.
            hidden: The previous stage's output, or None on the first decoder stage.
        """
        if len(update.kept_indices_B) < len(self._ancestor_mask):
            self._select_sources(update.kept_indices_B)
        beam_size = self._beam_size
        position = self._length
        self._length += 1
        first_entry = position * beam_size
        visible_count = self._pad_length(self._length) * beam_size
        if visible_count > self._ancestor_mask.shape[2]:
            new_length = min(max(2 * position, _GPU_LENGTH_MULTIPLE), self._max_length)
            self._grow_caches(new_length * beam_size - first_entry)
        self._ancestor_mask = self._ancestor_mask.take_along_dim(update.parents_BW[..., None], 1)
        self._ancestor_mask[:, :, first_entry : first_entry + beam_size] = self._diagonal_mask
        mask = self._ancestor_mask[:, None, :, :visible_count]
        if self._position_bias is not None:
            bias_offset = (self._max_length - self._length) * beam_size
            mask = mask + self._position_bias[..., bias_offset : bias_offset + visible_count]
        tokens = update.tokens_BW.flatten()
        entries = torch.arange(first_entry, first_entry + beam_size, device=tokens.device)
        positions = torch.full_like(tokens, position)
        if hidden is None:
            hidden = self.model.embed_decoder_tokens(tokens, positions)
        inputs = (hidden, positions, entries, mask.contiguous())
        if hidden.is_cuda and self.model.stage.count * self.model.stage.tensor.size == 1:
            replayer = get_graph_replayer(hidden.device)
            return replayer.run_graphed((self._graph_key, mask.shape), self._run_blocks, *inputs)
        return self._run_blocks(*inputs)

    def _run_blocks(
        self, hidden: Tensor, positions: Tensor, entries: Tensor, mask: Tensor
    ) -> Tensor:
        cross_mask = self._cross_mask[:, None, None]
        cache = _StepCache(self._self_caches, entries, mask, self._cross_caches, cross_mask)
        inputs = BlockInput(self._source_segments, positions, cache=cache)
        return self.model.decoder(hidden, inputs, None)

    def _pad_length(self, length: int) -> int:
        return length + -length % self._length_multiple

    def _grow_caches(self, added_entries: int) -> None:
        self._ancestor_mask = F.pad(self._ancestor_mask, (0, added_entries), value=-torch.inf)
        for block, cache in self._self_caches.items():
            self._self_caches[block] = F.pad(cache, (0, 0, 0, added_entries))

    def _select_sources(self, indices_B: Tensor) -> None:
        """Keep the sources at `indices_B`, copying only the caches whose index changes."""
        self._ancestor_mask = self._ancestor_mask[indices_B]
        self._cross_mask = self._cross_mask[indices_B]
        destinations = (indices_B >= len(indices_B)).nonzero()[:, 0]
        for caches in (self._self_caches, self._cross_caches):
            for block, cache in caches.items():
                cache.index_copy_(0, destinations, cache[indices_B[destinations]])
                caches[block] = cache[: len(indices_B)]


@dataclass(frozen=True)
class _StepCache:
    """Implements the blocks' `Cache` protocol for one step."""

    self_caches: dict[nn.Module, Tensor]
    entries: Tensor  # [W], the cache indices for this step's keys and values
    self_mask: Tensor
    cross_caches: dict[nn.Module, Tensor]
    cross_mask: Tensor

    def attend_to_past(self, block: Block, qkv_TH3K: Tensor) -> Tensor:
        cache = self.self_caches[block]
        kv_BWH2K = qkv_TH3K[:, :, 1:].unflatten(0, (len(cache), -1))
        cache.index_copy_(3, self.entries, kv_BWH2K.permute(0, 3, 2, 1, 4))
        scale = block.config.attention_scale
        return compute_dense_attention(qkv_TH3K[:, :, 0], cache, self.self_mask, scale)

    def attend_to_source(self, block: Block, q_THK: Tensor) -> Tensor:
        scale = block.config.attention_scale
        return compute_dense_attention(q_THK, self.cross_caches[block], self.cross_mask, scale)
