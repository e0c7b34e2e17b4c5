"""DeBERTa's disentangled attention (He et al. 2021).

The score of query i and key j has up to three terms: content with content, the query's content
with the embedding of i - j ("c2p"), and the key's content with the same embedding ("p2c"). The
position terms depend on the tokens, so no fused attention kernel applies. Samples of similar
length are padded to one length, and computed as a dense batch.

Shapes: T tokens, B samples in a group, L their padded length, H heads on this rank, K head size,
D hidden size, R relative embeddings, O offsets from -M to M, where M is the largest L.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.models import dropout
from megatron_ext.ops.copies import to_device
from megatron_ext.ops.matmul import get_gemm_dtype
from megatron_ext.ops.residual import add_and_norm
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel import ColumnParallelLinear, TensorGroup

_LENGTH_MULTIPLE = 8
_LENGTHS_PER_DOUBLING = 4  # the number of padded lengths between consecutive powers of two
_MAX_GROUP_SCORES = 2**18  # per head; bounds the temporary memory of inference
_GROUP_SEED_STEP = 1 << 20  # between the offsets of a block's seeds and of a tensor rank's


@dataclass(frozen=True)
class LengthGroup:
    """Samples that have the same padded length."""

    rows_BL: Tensor  # indices into the packed tokens
    is_padding_BL: Tensor


@dataclass(frozen=True)
class RelativeInputs:
    """The inputs of disentangled attention that all blocks of a stack share."""

    embeddings_RD: Tensor
    embedding_indices_O: Tensor  # the embedding of each query position minus key position
    groups: list[LengthGroup]
    padded_rows_T: Tensor  # each token's index among the concatenated rows of `groups`


class RelativeEmbeddings(nn.Module):
    """The embedding of each bucket of relative positions. It is replicated on all tensor ranks."""

    def __init__(self, config: ModelConfig, group: TensorGroup) -> None:
        super().__init__()
        self.config = config
        self.group = group.without_sequence_parallelism()
        self.span = config.disentangled_buckets or config.disentangled_max_distance
        self.weight = nn.Parameter(torch.zeros(2 * self.span, config.hidden_size))
        self.norm = (
            nn.LayerNorm(config.hidden_size, config.norm_epsilon)
            if config.disentangled_norm
            else None
        )

    def forward(self, segments: Segments) -> RelativeInputs:
        device = segments.cu_seqlens.device
        groups, padded_rows_T = to_device(_group_by_length(segments.lengths), device)
        max_length = max(group.rows_BL.shape[1] for group in groups)
        buckets_O = self._compute_buckets(torch.arange(-max_length, max_length + 1, device=device))
        _, embeddings_RD = add_and_norm(self.weight, None, self.norm)
        return RelativeInputs(
            self.group.copy_to_tensor_parallel_region(embeddings_RD),
            (buckets_O + self.span).clamp(0, 2 * self.span - 1),
            groups,
            padded_rows_T,
        )

    def _compute_buckets(self, offsets: Tensor) -> Tensor:
        """Return signed buckets: one per distance up to half of the span, then logarithmic."""
        if not self.config.disentangled_buckets:
            return offsets
        exact_count = self.span // 2
        distances = offsets.abs()
        # Both logarithms are in fp32, since their rounding decides the bucket at a boundary.
        max_ratio = (self.config.disentangled_max_distance - 1) / exact_count
        max_log_ratio = torch.full((), max_ratio, dtype=torch.float32, device=offsets.device).log()
        fractions = (distances.clamp_min(exact_count) / exact_count).log() / max_log_ratio
        log_buckets = exact_count + (fractions * (exact_count - 1)).ceil().long()
        return torch.where(distances <= exact_count, offsets, log_buckets * offsets.sign())


class DisentangledAttention(nn.Module):
    """One block's attention. It holds the position projections, unless they are those of QKV."""

    def __init__(self, config: ModelConfig, group: TensorGroup) -> None:
        super().__init__()
        self.config = config
        terms = config.disentangled_terms
        self._scale = (config.head_size * (1 + len(terms))) ** -0.5
        sizes = (config.hidden_size, config.num_attention_heads * config.head_size)
        separate_terms = () if config.disentangled_shares_qkv else terms
        self.key = ColumnParallelLinear(*sizes, group) if "c2p" in separate_terms else None
        self.query = ColumnParallelLinear(*sizes, group) if "p2c" in separate_terms else None

    def forward(
        self,
        qkv_TH3K: Tensor,
        qkv_layer: ColumnParallelLinear,
        inputs: RelativeInputs,
        seed: Tensor | None,
        embedding_seed: Tensor | None,
    ) -> Tensor:
        """Return the context vectors, [T, H x K].

        Args:
            qkv_TH3K: The tokens' queries, keys and values.
            qkv_layer: The layer that computed them.
            inputs: The result of `RelativeEmbeddings`.
            seed: The dropout seed of the attention weights, or None.
            embedding_seed: The dropout seed of the relative embeddings, or None.
        """
        queries_HOK, keys_HOK = self._project_embeddings(qkv_layer, inputs, embedding_seed)
        operands_TH3K = qkv_TH3K.to(get_gemm_dtype(qkv_TH3K))
        contexts = [
            self._attend_within_group(
                operands_TH3K,
                group,
                queries_HOK,
                keys_HOK,
                None if seed is None else seed + index * _GROUP_SEED_STEP,
            )
            for index, group in enumerate(inputs.groups)
        ]
        return torch.cat(contexts).index_select(0, inputs.padded_rows_T).to(qkv_TH3K.dtype)

    def drop_attention_weights(self, weights_HBLL: Tensor, seed: Tensor | None) -> Tensor:
        """Apply the attention dropout. The row size is fixed, so a GPU compiles one kernel."""
        rows = weights_HBLL.view(-1, _LENGTH_MULTIPLE**2)
        probability = self.config.get_dropout("attention_weights")
        return dropout.apply_dropout(rows, probability, seed).view_as(weights_HBLL)

    def _project_embeddings(
        self, qkv_layer: ColumnParallelLinear, inputs: RelativeInputs, seed: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the scaled position queries by i - j, and the position keys by j - i."""
        config = self.config
        indices_O = inputs.embedding_indices_O
        embeddings = dropout.apply_dropout(inputs.embeddings_RD, config.hidden_dropout, seed)
        selects_first = len(indices_O) < len(embeddings)  # project the fewer rows
        if selects_first:
            embeddings = F.embedding(indices_O, embeddings)

        def project(layer: ColumnParallelLinear, part_count: int) -> Tensor:
            rows = layer.apply_to_replicated(embeddings).to(get_gemm_dtype(embeddings))
            rows = rows if selects_first else F.embedding(indices_O, rows)
            return rows.unflatten(1, (-1, part_count, config.head_size)).permute(2, 1, 0, 3)

        if config.disentangled_shares_qkv:
            shared_queries, shared_keys, _ = project(qkv_layer, 3)
            queries = shared_queries if "p2c" in config.disentangled_terms else None
            keys = shared_keys if "c2p" in config.disentangled_terms else None
        else:
            queries = project(self.query, 1)[0] if self.query else None
            keys = project(self.key, 1)[0] if self.key else None
        return (
            None if queries is None else queries * self._scale,
            None if keys is None else keys.flip(1),
        )

    def _attend_within_group(
        self,
        qkv_TH3K: Tensor,
        group: LengthGroup,
        queries_HOK: Tensor | None,
        keys_HOK: Tensor | None,
        seed: Tensor | None,
    ) -> Tensor:
        """Return the context vectors of a group, [B x L, H x K]."""
        qkv_BLH3K = qkv_TH3K.index_select(0, group.rows_BL.flatten()).unflatten(
            0, group.rows_BL.shape
        )
        q_HBLK, k_HBLK, v_HBLK = qkv_BLH3K.permute(3, 2, 0, 1, 4).contiguous()
        q_HBLK = q_HBLK * self._scale
        scores_HBLL = q_HBLK @ k_HBLK.mT
        if keys_HOK is not None:
            scores_HBLL = scores_HBLL + _score_offsets(q_HBLK, keys_HOK)
        if queries_HOK is not None:
            scores_HBLL = scores_HBLL + _score_offsets(k_HBLK, queries_HOK).mT
        scores_HBLL = scores_HBLL.masked_fill_(group.is_padding_BL[:, None], -torch.inf)
        weights_HBLL = self.drop_attention_weights(scores_HBLL.softmax(-1), seed)
        return (weights_HBLL @ v_HBLK).permute(1, 2, 0, 3).flatten(2).flatten(0, 1)


def _score_offsets(x_HBLK: Tensor, table_HOK: Tensor) -> Tensor:
    """Return [H, B, L, L], where element (i, j) is `x[i]` times the table's entry for j - i.

    Row i is shifted by reading the product with a row stride that is smaller by one. A gather
    would do the same, but its backward pass is nondeterministic on a GPU.
    """
    head_count, sample_count, length, _ = x_HBLK.shape
    table = table_HOK.narrow(1, table_HOK.shape[1] // 2 - (length - 1), 2 * length)
    products = (x_HBLK.flatten(1, 2) @ table.mT).view(head_count, sample_count, -1)
    shifted = products.narrow(2, length - 1, length * (2 * length - 1))
    return shifted.unflatten(2, (length, -1))[..., :length]


def _group_by_length(lengths: np.ndarray) -> tuple[list[LengthGroup], Tensor]:
    """Return the groups of the non-empty segments, and `RelativeInputs.padded_rows_T`."""
    starts = lengths.cumsum() - lengths
    segments_by_length: dict[int, list[int]] = {}
    for index, length in enumerate(lengths.tolist()):
        if length:
            step = max(_LENGTH_MULTIPLE, (1 << length.bit_length() - 1) // _LENGTHS_PER_DOUBLING)
            segments_by_length.setdefault(length + -length % step, []).append(index)
    groups = []
    padded_rows_T = np.empty(lengths.sum(), np.int64)
    row_count = 0
    for padded_length, segment_indices in segments_by_length.items():
        positions_L = np.arange(padded_length)
        group_size = max(1, _MAX_GROUP_SCORES // padded_length**2)
        for first in range(0, len(segment_indices), group_size):
            indices_B = segment_indices[first : first + group_size]
            is_padding_BL = positions_L >= lengths[indices_B, None]
            rows_BL = starts[indices_B, None] + positions_L * ~is_padding_BL
            padded_rows_T[rows_BL[~is_padding_BL]] = row_count + np.flatnonzero(~is_padding_BL)
            row_count += rows_BL.size
            groups.append(LengthGroup(torch.from_numpy(rows_BL), torch.from_numpy(is_padding_BL)))
    return groups, torch.from_numpy(padded_rows_T)
