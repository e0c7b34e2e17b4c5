"""Selecting tokens from one step's scores. Shapes: R hypotheses, V vocabulary."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megatron_ext.generation.settings import DecodingSettings
from megatron_ext.utils.seeds import derive_seed

_TOP_K_BLOCK_SIZE = 128
_NOISE_OFFSET_COUNT = 2**20


def find_top_k(scores_RV: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the same values and indices as `topk`, several times faster for a large vocabulary.

    The top `k` scores lie in the `k` blocks with the largest maxima, or in the incomplete block.
    """
    vocab_size = scores_RV.shape[1]
    device = scores_RV.device
    aligned_size = vocab_size - vocab_size % _TOP_K_BLOCK_SIZE
    if aligned_size <= k * _TOP_K_BLOCK_SIZE:
        return scores_RV.topk(min(k, vocab_size))
    block_maxima = scores_RV[:, :aligned_size].unflatten(1, (-1, _TOP_K_BLOCK_SIZE)).amax(2)
    block_starts = block_maxima.topk(k).indices * _TOP_K_BLOCK_SIZE
    block_tokens = block_starts[..., None] + torch.arange(_TOP_K_BLOCK_SIZE, device=device)
    tail_tokens = torch.arange(aligned_size, vocab_size, device=device).expand(len(scores_RV), -1)
    candidates = torch.cat([block_tokens.flatten(1), tail_tokens], dim=1)
    values, indices = scores_RV.gather(1, candidates).topk(k)
    return values, candidates.gather(1, indices)


def compute_noise_offsets(seed: int, source_numbers: Sequence[int], step_count: int) -> Tensor:
    """Return noise buffer offsets [sources, steps], derived from `seed` and `source_numbers`."""
    generators = (
        np.random.default_rng(derive_seed(seed, "source", number)) for number in source_numbers
    )
    offsets = [generator.integers(_NOISE_OFFSET_COUNT, size=step_count) for generator in generators]
    return torch.from_numpy(np.stack(offsets))


def mask_all_but_sampled_token(
    scores_RV: Tensor, noise_offsets_R: Tensor, settings: DecodingSettings
) -> None:
    """Sample one token per row, and set every other score to -inf in place.

    Uses the Gumbel-max trick, which is far less sensitive to rounding than inverse CDF sampling.
    """
    vocab_size = scores_RV.shape[1]
    scaled_RV = scores_RV / settings.temperature
    if settings.top_k:
        threshold_R1 = find_top_k(scaled_RV, settings.top_k)[0][:, -1:]
        scaled_RV.masked_fill_(scaled_RV < threshold_R1, -torch.inf)
    if settings.top_p < 1:
        sorted_scores = find_top_k(scaled_RV, settings.top_k or vocab_size)[0]
        cumulative_probabilities = sorted_scores.softmax(1).cumsum(1)[:, :-1]
        last_index_R1 = (cumulative_probabilities < settings.top_p).sum(1, keepdim=True)
        scaled_RV.masked_fill_(scaled_RV < sorted_scores.gather(1, last_index_R1), -torch.inf)
    if settings.min_p:
        threshold_R1 = scaled_RV.amax(1, keepdim=True) + math.log(settings.min_p)
        scaled_RV.masked_fill_(scaled_RV < threshold_R1, -torch.inf)
    noise_RV = _get_gumbel_noise(settings.seed, vocab_size, scores_RV.device)[noise_offsets_R]
    tokens_R1 = (scaled_RV + noise_RV).argmax(1, keepdim=True)
    token_scores_R1 = scores_RV.gather(1, tokens_R1)
    scores_RV.fill_(-torch.inf).scatter_(1, tokens_R1, token_scores_R1)


@functools.lru_cache(maxsize=1)
def _get_gumbel_noise(seed: int, vocab_size: int, device: torch.device) -> Tensor:
    """Return Gumbel noise [offsets, vocab_size] as overlapping views of one buffer.

    Indexing launches one kernel per step; generating new noise would need one RNG call per source.
    """
    generator = np.random.default_rng(derive_seed(seed, "noise"))
    values = generator.gumbel(size=_NOISE_OFFSET_COUNT + vocab_size)
    return torch.from_numpy(values).float().to(device).unfold(0, vocab_size, 1)
