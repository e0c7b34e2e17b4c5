"""Stateless shuffling and blending, for constant-time access to any sample of a run.

These functions define the sample order, so a change to their results breaks exact resumption.
"""

from collections.abc import Sequence
from random import Random

import numpy as np

_UINT64_MASK = (1 << 64) - 1
_BLEND_PERIOD = 1 << 16


def mix_seeds(seed: int, value: int) -> int:
    """Return a 64-bit hash of two integers, computed with SplitMix64's finalizer."""
    bits = (seed + (value + 1) * 0x9E3779B97F4A7C15) & _UINT64_MASK
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _UINT64_MASK
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _UINT64_MASK
    return bits ^ bits >> 31


def sample_integer(rng: Random, stop: int) -> int:
    """Return a uniformly distributed integer in `range(stop)`."""
    # Python guarantees the same sequence across versions for `random`, but not for `randrange`.
    return int(rng.random() * stop)


def shuffle_items[T](items: list[T], rng: Random) -> list[T]:
    """Return a shuffled copy of `items`, in the same order on every Python version."""
    return sorted(items, key=lambda _: rng.random())


def permute_index(index: int, size: int, seed: int) -> int:
    """Return the image of `index` under the permutation of `range(size)` that `seed` selects.

    A Feistel network permutes the range up to the next power of two. The network is reapplied
    while the result is `size` or more (cycle walking).
    """
    bit_count = (size - 1).bit_length()
    low_bit_count = bit_count // 2
    low_mask = (1 << low_bit_count) - 1
    high_mask = (1 << bit_count - low_bit_count) - 1
    while True:
        high = index >> low_bit_count
        low = index & low_mask
        for round_key in (seed, seed + 2):
            high ^= mix_seeds(round_key, low) & high_mask
            low ^= mix_seeds(round_key + 1, high) & low_mask
        index = high << low_bit_count | low
        if index < size:
            return index


class Blend:
    """Interleaves infinite streams so that every index range samples them by `weights`."""

    def __init__(self, weights: Sequence[float]) -> None:
        self._counts = [max(1, round(_BLEND_PERIOD * weight / sum(weights))) for weight in weights]
        item_indices = np.concatenate([np.arange(count) for count in self._counts])
        stream_indices = np.repeat(np.arange(len(weights)), self._counts)
        relative_positions = (item_indices + 0.5) / np.array(self._counts)[stream_indices]
        order = np.argsort(relative_positions, kind="stable")
        self._stream_indices = stream_indices[order]
        self._item_indices = item_indices[order]

    def __getitem__(self, index: int) -> tuple[int, int]:
        """Return the stream that supplies item `index`, and the item's index in that stream."""
        period, offset = divmod(index, len(self._stream_indices))
        stream_index = self._stream_indices.item(offset)
        return stream_index, period * self._counts[stream_index] + self._item_indices.item(offset)
