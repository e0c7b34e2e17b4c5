"""Conversion of one step's logits to constrained scores, in the order that transformers uses.

Shapes: R hypotheses, V vocabulary, L tokens so far, including the start token.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_ext.generation.settings import DecodingSettings


class LogitsProcessor:
    """Applies the penalties and constraints of `settings`, without synchronizing the device.

    Args:
        settings: The decoding settings.
        unassigned_ids: Logit indices that have no token. They are excluded from the softmax.
        device: The model's device.
    """

    def __init__(
        self, settings: DecodingSettings, unassigned_ids: Sequence[int], device: torch.device
    ) -> None:
        def to_tensor(ids: Sequence[int]) -> Tensor:
            return torch.tensor(ids, dtype=torch.int64, device=device)

        sequences = settings.banned_sequences
        self._settings = settings
        self._unassigned_ids = to_tensor(unassigned_ids)
        self._banned_ids = to_tensor([ids[0] for ids in sequences if len(ids) == 1])
        self._banned_suffixes = [(to_tensor(ids[:-1]), ids[-1]) for ids in sequences if ids[1:]]
        self._suppressed_ids = to_tensor(settings.suppressed_ids)
        self._begin_suppressed_ids = to_tensor(settings.begin_suppressed_ids)

    def compute_scores(self, logits_RV: Tensor, history_RL: Tensor) -> Tensor:
        """Return fp32 log-probabilities, with -inf for forbidden tokens. Overwrites `logits_RV`."""
        settings = self._settings
        step = history_RL.shape[1] - 1
        logits_RV.index_fill_(1, self._unassigned_ids, -torch.inf)
        # transformers penalizes log-probabilities in beam search, and raw logits otherwise.
        if settings.beam_size == 1:
            logits_RV = self._penalize_repetitions(logits_RV, history_RL)
        scores_RV = logits_RV.log_softmax(1, torch.float32)
        if settings.beam_size > 1:
            scores_RV = self._penalize_repetitions(scores_RV, history_RL)
        _mask_repeated_ngrams(scores_RV, history_RL, settings.no_repeat_ngram_size)
        _mask_tokens(scores_RV, self._banned_ids)
        for prefix, last_id in self._banned_suffixes:
            if len(prefix) <= history_RL.shape[1]:
                has_prefix_R = (history_RL[:, -len(prefix) :] == prefix).all(1)
                scores_RV[:, last_id].masked_fill_(has_prefix_R, -torch.inf)
        if step < settings.min_new_tokens:
            scores_RV[:, settings.end_id].fill_(-torch.inf)
        if step == 0:
            _force_token(scores_RV, settings.forced_first_id)
        if step == settings.max_new_tokens - 1:
            _force_token(scores_RV, settings.forced_last_id)
        _mask_tokens(scores_RV, self._suppressed_ids)
        if step == (0 if settings.forced_first_id is None else 1):
            _mask_tokens(scores_RV, self._begin_suppressed_ids)
        return scores_RV.log_softmax(1) if settings.renormalize_logits else scores_RV

    def _penalize_repetitions(self, scores_RV: Tensor, history_RL: Tensor) -> Tensor:
        penalty = self._settings.repetition_penalty
        if penalty == 1:
            return scores_RV
        scores_RV = scores_RV.float()
        scores_RL = scores_RV.gather(1, history_RL)
        penalized_RL = torch.where(scores_RL < 0, scores_RL * penalty, scores_RL / penalty)
        return scores_RV.scatter_(1, history_RL, penalized_RL)


def _mask_repeated_ngrams(scores_RV: Tensor, history_RL: Tensor, ngram_size: int) -> None:
    """Set to -inf each token that would repeat an n-gram of `history_RL`."""
    length = history_RL.shape[1]
    if 0 < ngram_size <= length:
        ngrams = history_RL.unfold(1, ngram_size, 1)
        is_repeat = (ngrams[..., :-1] == history_RL[:, None, length - ngram_size + 1 :]).all(2)
        scores_RV.scatter_add_(1, ngrams[..., -1], torch.where(is_repeat, -torch.inf, 0.0))


def _mask_tokens(scores_RV: Tensor, token_ids: Tensor) -> None:
    if len(token_ids):
        scores_RV.index_fill_(1, token_ids, -torch.inf)


def _force_token(scores_RV: Tensor, token_id: int | None) -> None:
    if token_id is not None:
        scores_RV.fill_(-torch.inf)[:, token_id].zero_()
