"""Sample boundaries in a packed sequence of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Segments:
    """Segment boundaries. Every row belongs to exactly one segment, and segments may be empty."""

    lengths: np.ndarray  # [segments], on the host
    cu_seqlens: Tensor  # [segments + 1], int32, on the device
    max_seqlen: int  # an upper bound; each distinct value needs its own CUDA graph
    row_count: int  # the sum of `lengths`

    @classmethod
    def from_lengths(
        cls, lengths: Sequence[int] | np.ndarray, max_seqlen: int | None = None
    ) -> Self:
        """Create segments on the host.

        Args:
            lengths: The row count of each segment.
            max_seqlen: Upper bound on the segment length, increased to `max(lengths)` if smaller.
        """
        lengths = np.asarray(lengths, dtype=np.int64)
        cu_seqlens = torch.from_numpy(np.cumsum(np.append(0, lengths), dtype=np.int32))
        return cls(
            lengths,
            cu_seqlens,
            max(max_seqlen or 0, int(lengths.max(initial=1))),
            int(lengths.sum()),
        )


@dataclass(frozen=True)
class AttentionPlan:
    """The boundaries, window and dropout settings that the CPU and GPU attention kernels take."""

    queries: Segments
    keys: Segments
    window_left: int | None  # earlier keys that a query attends to; None for no limit
    window_right: int | None  # later keys that a query attends to; None for no limit
    scale: float
    dropout_threshold: int
    seed: Tensor | None


def split_heads(packed: Tensor, queries: Tensor | None) -> tuple[Tensor, ...]:
    """Return views of the queries, keys and values, each [rows, heads, head size]."""
    return packed.unbind(2) if queries is None else (queries, *packed.unbind(2))
