"""Packing token windows into batches, with their pooling indices computed on the host."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.data.packing import Packer
from megatron_ext.embedding.windows import Windower, Windows
from megatron_ext.ops.segments import Segments

# Tokens per batch. A CPU batch should fit in the CPU caches. A GPU batch should run for longer than
# the host's launch time for the next batch.
TOKEN_BUDGETS = {"cpu": 2048, "cuda": 65536}
# A CUDA grid dimension holds at most 65,535 segments, including the padding segments.
_MAX_WINDOWS_PER_BATCH = 16384
_DEFAULT_PACKER = Packer(multiple=32)


@dataclass(frozen=True)
class Bags:
    """Groups of rows, each reduced to one row by `embedding_bag`. An empty group gives zeros."""

    rows: Tensor  # row indices of all groups, concatenated
    offsets: Tensor  # [groups], each group's start in `rows`
    weights: Tensor | None  # one per element of `rows`, for a weighted sum; None for the maximum

    @classmethod
    def from_sizes(cls, rows: np.ndarray, sizes: np.ndarray, weights: np.ndarray | None) -> Bags:
        """Build the groups from their concatenated `rows` and the row count of each."""
        return cls(
            rows=torch.from_numpy(rows),
            offsets=torch.from_numpy(sizes.cumsum() - sizes),
            weights=None if weights is None else torch.from_numpy(weights.astype(np.float32)),
        )

    def reduce(self, values: Tensor) -> Tensor:
        """Reduce `values` [rows, D] to [groups, D]."""
        mode = "max" if self.weights is None else "sum"
        return F.embedding_bag(
            self.rows, values, self.offsets, mode=mode, per_sample_weights=self.weights
        )


@dataclass(frozen=True)
class WindowBatch:
    """The packed windows of one forward pass."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    segments: Segments  # one per window, followed by the padding segments
    pooling_bags: list[Bags]  # one per pooling mode; each reduces rows to windows


@dataclass(frozen=True)
class BatchPlan:
    """The batches that embed a list of texts."""

    batches: list[WindowBatch]
    text_bags: Bags  # reduces the windows of all batches to texts, in input order
    overlong_count: int  # texts longer than the sequence length


class Batcher:
    """Sorts windows by length and packs them into batches within the device's token budget.

    Args:
        windower: The `Windower` that tokenizes the texts into windows.
        device: The device that runs the model.
        micro_batch_size: Maximum number of windows in a batch, or None for no limit.
    """

    def __init__(
        self, windower: Windower, device: torch.device, micro_batch_size: int | None
    ) -> None:
        self._windower = windower
        self._max_windows = min(micro_batch_size or _MAX_WINDOWS_PER_BATCH, _MAX_WINDOWS_PER_BATCH)
        self._token_budget = max(TOKEN_BUDGETS[device.type], windower.vector_config.seq_length)

    def plan_batches(self, windows: Windows, is_padded: bool) -> BatchPlan:
        """Partition `windows` into batches.

        Args:
            windows: The tokenized texts.
            is_padded: Whether the model pads every window of a batch to the maximum length.
        """
        order = np.argsort(-windows.lengths, kind="stable")
        lengths = windows.lengths[order]
        token_offsets = (windows.lengths.cumsum() - windows.lengths)[order]
        cumulative_lengths = lengths.cumsum()
        boundaries = [0]
        while (first := boundaries[-1]) < len(order):
            if is_padded:
                window_count = self._token_budget // max(lengths[first], 1)
            else:
                token_limit = cumulative_lengths[first] - lengths[first] + self._token_budget
                window_count = cumulative_lengths.searchsorted(token_limit, "right") - first
            boundaries.append(min(first + min(int(window_count), self._max_windows), len(order)))
        # oneDNN caches a compiled kernel per row count, so keep the set of row counts small. Only
        # the last batch has an arbitrary count, and after many full batches its padding is cheap.
        has_many_batches = cumulative_lengths[-1] > 8 * self._token_budget
        last_packer = Packer(multiple=512) if has_many_batches else _DEFAULT_PACKER
        batches = [
            self._pack_batch(
                windows.tokens,
                token_offsets[start:stop],
                lengths[start:stop],
                last_packer if stop == boundaries[-1] else _DEFAULT_PACKER,
            )
            for start, stop in pairwise(boundaries)
        ]
        text_bags = Bags.from_sizes(order.argsort(), windows.window_counts, windows.weights)
        return BatchPlan(batches, text_bags, windows.overlong_count)

    def _pack_batch(
        self, tokens: np.ndarray, token_offsets: np.ndarray, lengths: np.ndarray, packer: Packer
    ) -> WindowBatch:
        positions = concatenate_ranges(lengths)
        padding_count = packer.get_padded_length(len(positions)) - len(positions)
        # Split the padding into segments no longer than the windows, to bound its attention cost.
        max_length = max(int(lengths[0]), 1)
        padding_lengths = np.diff([*range(0, padding_count, max_length), padding_count])
        modes = self._windower.vector_config.pooling
        return WindowBatch(
            tokens=packer.per_token([tokens[token_offsets.repeat(lengths) + positions]]),
            positions=packer.per_token([positions]),
            segments=Segments.from_lengths(np.append(lengths, padding_lengths.astype(np.int64))),
            pooling_bags=[self._create_bags(mode, lengths) for mode in modes],
        )

    def _create_bags(self, mode: str, lengths: np.ndarray) -> Bags:
        windower = self._windower
        if mode != "retro":
            return create_pooling_bags(mode, lengths, windower.unpooled_token_count)
        leading_count = max(windower.unpooled_token_count, len(windower.prefix_ids))
        return create_pooling_bags("mean", lengths, leading_count, len(windower.suffix_ids))


def create_pooling_bags(
    mode: str, lengths: np.ndarray, leading_count: int | np.ndarray = 0, trailing_count: int = 0
) -> Bags:
    """Return the groups that pool packed sequences to one row each.

    Args:
        mode: A pooling mode of sentence-transformers.
        lengths: Token count of each sequence.
        leading_count: Tokens to exclude at the start of each sequence.
        trailing_count: Tokens to exclude at the end of each sequence.
    """
    starts = np.full_like(lengths, leading_count)
    stops = lengths - trailing_count
    if mode == "cls":
        stops = np.minimum(starts + 1, lengths)
    elif mode == "lasttoken":
        starts = np.maximum(starts, lengths - 1)
    sizes = np.maximum(stops - starts, 0)
    positions = starts.repeat(sizes) + concatenate_ranges(sizes)
    rows = (lengths.cumsum() - lengths).repeat(sizes) + positions
    if mode == "max":
        return Bags.from_sizes(rows, sizes, None)
    if mode == "weightedmean":
        weight_sums = sizes * (starts + 1 + stops) / 2
        return Bags.from_sizes(rows, sizes, (positions + 1) / weight_sums.repeat(sizes))
    divisors = np.sqrt(sizes) if mode == "mean_sqrt_len_tokens" else sizes
    return Bags.from_sizes(rows, sizes, 1 / divisors.repeat(sizes))


def concatenate_ranges(sizes: np.ndarray) -> np.ndarray:
    """Concatenate `arange(size)` for each size: the sizes [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
