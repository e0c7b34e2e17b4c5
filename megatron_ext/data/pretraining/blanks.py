"""Sampling of blanks: the token ranges that are removed from a passage for the decoder to predict.

A blank is a range of positions in the passage. Each function returns sorted, disjoint blanks.
"""

import itertools
import math
from collections.abc import Sequence
from random import Random

from megatron_ext.data.shuffling import sample_integer, shuffle_items

_MAX_SHORT_BLANK_LENGTH = 39


def sample_short_blanks(
    length: int, mask_prob: float, mean_length: float, max_target_length: int, rng: Random
) -> list[range]:
    """Sample GLM's short blanks, whose lengths have a Poisson distribution.

    Args:
        length: The passage length.
        mask_prob: The fraction of the passage to cover.
        mean_length: The mean of the Poisson distribution.
        max_target_length: The limit on the blanks' total length, plus one token for each blank.
        rng: The sample's random generator.
    """
    blank_lengths: list[int] = []
    covered_count = 0
    budget = min(max_target_length, length + 1)  # Adjacent blanks also need a token between them.
    while covered_count < max(1, mask_prob * length):
        available_count = budget - covered_count - len(blank_lengths) - 1
        if available_count <= 0:
            break
        poisson_length = _sample_poisson(mean_length, rng)
        if blank_length := min(poisson_length, _MAX_SHORT_BLANK_LENGTH, available_count):
            blank_lengths.append(blank_length)
            covered_count += blank_length
    return _sample_positions(blank_lengths, length, rng)


def sample_sentence_blanks(
    boundaries: Sequence[int], mask_prob: float, max_target_length: int, rng: Random
) -> list[range]:
    """Sample complete sentences as blanks, or one truncated sentence if none fits.

    Args:
        boundaries: The sentence boundaries, from 0 to the passage length.
        mask_prob: The fraction of the passage to cover.
        max_target_length: The limit on the blanks' total length, plus one token for each blank.
        rng: The sample's random generator.
    """
    sentences = shuffle_items([range(*pair) for pair in itertools.pairwise(boundaries)], rng)
    blanks: list[range] = []
    covered_count = 0
    for sentence in sentences:
        fits_target = covered_count + len(blanks) + len(sentence) < max_target_length
        if covered_count < max(1, mask_prob * boundaries[-1]) and fits_target:
            blanks.append(sentence)
            covered_count += len(sentence)
    return sorted(blanks, key=lambda blank: blank.start) or [sentences[0][: max_target_length - 1]]


def compute_corruption_sizes(length: int, mask_prob: float, mean_length: float) -> tuple[int, int]:
    """Return the token count and span count that T5 removes from a passage of `length` tokens."""
    removed_count = min(max(1, round(mask_prob * length)), max(1, length - 1))
    span_count = min(max(1, round(removed_count / mean_length)), length - removed_count + 1)
    return removed_count, span_count


def sample_corrupted_spans(
    length: int, mask_prob: float, mean_length: float, rng: Random
) -> list[range]:
    """Sample T5's corrupted spans, with the totals that `compute_corruption_sizes` returns."""
    removed_count, span_count = compute_corruption_sizes(length, mask_prob, mean_length)
    extra_lengths = _sample_composition(removed_count - span_count, span_count, rng)
    return _sample_positions([1 + extra_length for extra_length in extra_lengths], length, rng)


def _sample_positions(blank_lengths: list[int], length: int, rng: Random) -> list[range]:
    """Sample uniformly among the arrangements in which no two blanks are adjacent."""
    free_count = length - sum(blank_lengths) - len(blank_lengths) + 1
    gaps = _sample_composition(free_count, len(blank_lengths) + 1, rng)
    blanks = []
    start = 0
    for blank_length, gap in zip(shuffle_items(blank_lengths, rng), gaps, strict=False):
        blanks.append(range(start + gap, start + gap + blank_length))
        start += gap + blank_length + 1
    return blanks


def _sample_composition(total: int, part_count: int, rng: Random) -> list[int]:
    """Sample uniformly among the lists of `part_count` non-negative integers with sum `total`."""
    slot_count = total + part_count - 1
    separators: set[int] = set()
    for max_slot in range(total, slot_count):  # Floyd's algorithm for sampling without replacement
        slot = sample_integer(rng, max_slot + 1)
        separators.add(max_slot if slot in separators else slot)
    bounds = [-1, *sorted(separators), slot_count]
    return [right - left - 1 for left, right in itertools.pairwise(bounds)]


def _sample_poisson(mean: float, rng: Random) -> int:
    """Sample from a Poisson distribution with `mean`, using Knuth's multiplication method."""
    threshold = math.exp(-mean)
    count = 0
    probability = rng.random()
    while probability > threshold:
        count += 1
        probability *= rng.random()
    return count
