"""Sequence packing: samples are concatenated, and padded only at the end of the micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from megatron_ext.ops.segments import Segments
from megatron_ext.ops.trees import map_tensors


@dataclass(kw_only=True)
class PackedBatch:
    """One micro-batch. A task adds its tensors in a subclass, or in `extras`."""

    segments: Segments
    counts: dict[str, int] = field(default_factory=dict)  # the number of targets of each loss
    weights: dict[str, float] = field(default_factory=dict)  # the weight of each loss, if not 1
    extras: dict[str, Tensor] = field(default_factory=dict)
    seed: Tensor | None = None  # the dropout seed, which the loader sets

    @property
    def rows(self) -> int:
        """The number of token rows, including padding."""
        return self.segments.row_count

    def to(self, device: torch.device) -> Self:
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return map_tensors(self, Tensor.pin_memory)


@dataclass(frozen=True)
class Packer:
    """Concatenates arrays and pads them to bucketed lengths, so that kernels see few shapes.

    Args:
        max_length: The maximum number of tokens in a sample.
        multiple: The required divisor of every padded length, since sequence parallelism shards
            the rows evenly.
        token_bucket_count: The number of length buckets between consecutive powers of two, for
            per-token arrays.
        target_bucket_count: The number of length buckets between consecutive powers of two, for
            per-target and per-sample arrays.
    """

    max_length: int = 1
    multiple: int = 1
    token_bucket_count: int = 32
    target_bucket_count: int = 32

    @classmethod
    def for_device(
        cls, device: torch.device, max_length: int, tensor_size: int = 1, is_short_run: bool = False
    ) -> Self:
        """Return a packer with the length alignment and bucket counts for the type of `device`.

        Args:
            device: The device that runs the model.
            max_length: The maximum number of tokens in a sample.
            tensor_size: The tensor-parallel size.
            is_short_run: Whether the run has too few steps to amortize many CUDA graph captures.
        """
        if device.type == "cuda":
            # Each combination of padded lengths needs its own CUDA graph.
            token_bucket_count = 8 if is_short_run else 32
            return cls(max_length, 16 * tensor_size, token_bucket_count, target_bucket_count=4)
        return cls(max_length, 2 * tensor_size)

    def get_padded_length(self, token_count: int) -> int:
        """Return the padded length of a per-token array of `token_count` entries."""
        return self._round_up(token_count, self.token_bucket_count)

    def get_max_rows(self, token_count: int, array_count: int) -> int:
        """Return an upper bound on the total length of `array_count` separately padded arrays.

        Args:
            token_count: The maximum number of tokens in all arrays together.
            array_count: The number of arrays, such as 2 for an encoder and a decoder.
        """
        # With an odd factor in `multiple`, a count just below a power of two may round up further.
        below_power_of_two = (1 << token_count.bit_length() - 1) - 1
        single_array_rows = max(
            self.get_padded_length(token_count), self.get_padded_length(below_power_of_two)
        )
        bucket_width = self._get_bucket_width(token_count, self.token_bucket_count)
        return single_array_rows + 2 * (array_count - 1) * bucket_width

    def per_token(self, parts: Sequence[ArrayLike], fill: float = 0) -> Tensor:
        """Concatenate `parts`, which have one entry per token, and pad the result with `fill`."""
        values = _concatenate_arrays(parts)
        return _pad_to_tensor(values, self.get_padded_length(len(values)), fill)

    def per_target(self, parts: Sequence[ArrayLike], fill: float = 0) -> Tensor:
        """Concatenate `parts`, which cover a subset of the tokens, and pad with `fill`."""
        values = _concatenate_arrays(parts)
        return _pad_to_tensor(values, self._round_up(len(values), self.target_bucket_count), fill)

    def per_sample(self, values: ArrayLike, fill: float = 0) -> Tensor:
        """Pad `values`, which have one entry per sample, with `fill` to the number of segments."""
        array = np.asarray(values) if np.size(values) else _concatenate_arrays([])
        return _pad_to_tensor(array, self._count_segments(values), fill)

    def create_segments(self, lengths: ArrayLike, row_count: int) -> Segments:
        """Return one segment per sample, a padding segment up to `row_count`, then empty segments.

        Args:
            lengths: The token count of each sample.
            row_count: The number of token rows, including padding.
        """
        lengths = np.asarray(lengths, dtype=np.int64)
        segment_lengths = np.zeros(self._count_segments(lengths), dtype=np.int64)
        segment_lengths[: len(lengths) + 1] = [*lengths, row_count - lengths.sum()]
        # Only the padding segment can exceed `max_length`. Doubling limits max_seqlen to a few
        # distinct values.
        doubling_count = (max(int(segment_lengths.max()) - 1, 0) // self.max_length).bit_length()
        return Segments.from_lengths(segment_lengths, self.max_length << doubling_count)

    def _count_segments(self, per_sample_values: ArrayLike) -> int:
        return self._round_up(np.shape(per_sample_values)[0] + 1, self.target_bucket_count)

    def _round_up(self, length: int, bucket_count: int) -> int:
        bucket_width = self._get_bucket_width(length, bucket_count)
        return max(1, -(-length // bucket_width)) * bucket_width

    def _get_bucket_width(self, length: int, bucket_count: int) -> int:
        next_power_of_two = 1 << length.bit_length()
        return self.multiple * max(1, next_power_of_two // (2 * bucket_count * self.multiple))


def _concatenate_arrays(arrays: Sequence[ArrayLike]) -> np.ndarray:
    return np.concatenate(arrays) if len(arrays) else np.zeros(0, dtype=np.int64)


def _pad_to_tensor(values: np.ndarray, length: int, fill: float) -> Tensor:
    """Return a float32 tensor if `values` or `fill` is floating-point, and otherwise int64."""
    is_float = isinstance(fill, float) or (values.size and values.dtype.kind == "f")
    padded = np.full((length, *values.shape[1:]), fill, dtype=np.float32 if is_float else np.int64)
    padded[: len(values)] = values
    return torch.from_numpy(padded)
