"""BERT's whole-word n-gram masking."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from megatron_ext.base.data_config import DataConfig
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.word_boundaries import WordBoundaries
from megatron_ext.utils.errors import UserError

# If whole-word masking reaches less than this fraction of the budget, long words must be split.
_MIN_BUDGET_FRACTION = 0.8


@dataclass(frozen=True)
class MaskSchedule:
    """A mask rate that moves linearly from `initial` to `final` over `sample_count` samples."""

    initial: float
    final: float
    sample_count: int = 0

    @classmethod
    def from_config(cls, config: DataConfig, is_training: bool = True) -> Self:
        """Return the schedule of the training split, or the constant one of a held-out split."""
        final = config.mask_prob if config.final_mask_prob is None else config.final_mask_prob
        initial = config.mask_prob if is_training else final
        return cls(initial, final, config.mask_prob_decay_samples or 0)

    def get_mask_prob(self, index: int) -> float:
        """Return the mask rate of the sample at `index` in its stream."""
        if index >= self.sample_count:
            return self.final
        return self.initial + (self.final - self.initial) * index / self.sample_count


class Masker:
    """Selects and corrupts the tokens of the masked-LM loss. Control tokens are never masked.

    Args:
        tokenizer: Supplies the mask token and the word boundaries.
        mask_prob: The fraction of text tokens to mask. The resulting token count is the sample's
            masking budget.
    """

    def __init__(self, tokenizer: Tokenizer, mask_prob: float) -> None:
        if tokenizer.mask_id is None:
            raise UserError("The tokenizer has no mask token. Use a BERT or RoBERTa tokenizer.")
        self._mask_id = tokenizer.mask_id
        self._vocab_size = tokenizer.vocab_size
        self._mask_prob = mask_prob
        self._find_word_boundaries = WordBoundaries(tokenizer)
        self._is_control = np.zeros(tokenizer.vocab_size, np.bool_)
        self._is_control[list(tokenizer.control_ids)] = True
        self._splits_long_words = False

    def needs_word_splitting(self, passages: Sequence[NDArray[Any]]) -> bool:
        """Return whether the words of `passages` are too long to fill the masking budget."""
        rng = Random(0)
        masked_count = sum(len(self.sample_positions(tokens, rng)) for tokens in passages)
        return masked_count < _MIN_BUDGET_FRACTION * sum(map(self.compute_budget, passages))

    def with_word_splitting(self) -> Masker:
        """Return a masker that treats each token of a word longer than the budget as a word."""
        masker = copy.copy(self)
        masker._splits_long_words = True
        return masker

    def with_mask_prob(self, mask_prob: float) -> Masker:
        """Return a masker with another mask rate."""
        if mask_prob == self._mask_prob:
            return self
        masker = copy.copy(self)
        masker._mask_prob = mask_prob
        return masker

    def compute_budget(self, tokens: NDArray[Any]) -> int:
        """Return how many of `tokens` to mask."""
        return self._scale_budget(len(tokens) - int(self._is_control[tokens].sum()))

    def sample_positions(self, tokens: NDArray[Any], rng: Random) -> list[int]:
        """Return the ascending positions to mask: n-grams of 1, 2 or 3 words, in ratio 6:3:2."""
        bounds = self._find_word_boundaries(tokens)
        sample_uniform = rng.random
        is_unavailable = bytearray(self._is_control[tokens].data)
        budget = self._scale_budget(is_unavailable.count(0))
        if self._splits_long_words:
            bounds = _split_long_words(bounds, budget)
        word_count = len(bounds) - 1
        candidates = list(range(word_count))
        positions: list[int] = []
        while budget and candidates:
            candidate_index = int(sample_uniform() * len(candidates))
            first_word = candidates[candidate_index]
            candidates[candidate_index] = candidates[-1]
            candidates.pop()
            value = sample_uniform() * 11
            stop_word = min(first_word + (1 if value < 6 else 2 if value < 9 else 3), word_count)
            start = bounds[first_word]
            while bounds[stop_word] - start > budget:
                stop_word -= 1
            stop = bounds[stop_word]
            if is_unavailable.find(1, start, stop) < 0:
                is_unavailable[start:stop] = b"\1" * (stop - start)
                positions += range(start, stop)
                budget -= stop - start
        return sorted(positions)

    def mask_tokens(
        self, tokens: NDArray[np.int64], rng: Random
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Corrupt `tokens` in place, and return the selected positions and their original ids.

        Of the selected tokens, 80% become the mask token, 10% become a random token, and 10% are
        unchanged.
        """
        positions = np.array(self.sample_positions(tokens, rng), np.int64)
        labels = tokens[positions]
        replacements = labels.tolist()
        for index in range(len(replacements)):
            value = rng.random()
            if value < 0.8:
                replacements[index] = self._mask_id
            elif value < 0.9:
                replacements[index] = int(rng.random() * self._vocab_size)
        tokens[positions] = replacements
        return positions, labels

    def _scale_budget(self, text_token_count: int) -> int:
        minimum = int(self._mask_prob > 0 and text_token_count > 0)
        return round(self._mask_prob * text_token_count) or minimum


def _split_long_words(bounds: list[int], max_length: int) -> list[int]:
    """Return word `bounds` with a boundary at each token of every word over `max_length`."""
    split_bounds: list[int] = []
    for start, stop in itertools.pairwise(bounds):
        split_bounds += range(start, stop) if stop - start > max_length else (start,)
    return [*split_bounds, bounds[-1]]
