"""Dropout masks derived from a seed, so that recomputation and resumed runs reproduce them."""

import math

import numpy as np
import torch
from torch import Tensor

RANDOM_VALUE_COUNT = 2**16  # each element uses 16 random bits


def get_dropout_threshold(probability: float, seed: Tensor | None) -> int:
    """Return the random value below which an element is dropped: 0 if `seed` is None."""
    return (
        0 if seed is None else min(round(probability * RANDOM_VALUE_COUNT), RANDOM_VALUE_COUNT - 1)
    )


def get_keep_scale(threshold: int) -> float:
    """Return the factor `1 / (1 - probability)` for the elements that `threshold` keeps."""
    return RANDOM_VALUE_COUNT / (RANDOM_VALUE_COUNT - threshold)


def create_bit_generator(seed: Tensor | None) -> np.random.BitGenerator:
    """Create the CPU random number generator for `seed`, which must not be None."""
    assert seed is not None
    return np.random.SFC64(int(seed))


def draw_keep_mask(
    generator: np.random.BitGenerator, shape: tuple[int, ...], threshold: int
) -> Tensor:
    """Sample a CPU dropout mask that is 1 where the random value is at least `threshold`.

    The mask is uint8, because torch multiplies by uint8 much faster than by bool.
    """
    element_count = math.prod(shape)
    random_values = generator.random_raw(-(-element_count // 4)).view(np.uint16)[:element_count]
    return torch.from_numpy((random_values >= threshold).view(np.uint8)).view(shape)
