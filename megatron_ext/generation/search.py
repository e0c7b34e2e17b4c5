"""Batched beam search. Greedy decoding and sampling use a beam size of 1.

Shapes: B sources still in the batch, W hypotheses per source, V vocabulary, L tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_ext.generation import sampling
from megatron_ext.generation.logits_processor import LogitsProcessor
from megatron_ext.generation.settings import DecodingSettings

_PADDING_ID = -1
_GPU_CHECK_INTERVAL = 8  # steps between checks for finished sources, which synchronize the GPU


class Hypothesis(NamedTuple):
    """A generated sequence and its length-normalized log-probability."""

    ids: list[int]  # without the start and end tokens
    score: float  # -inf if no hypothesis has a finite score


class BeamUpdate(NamedTuple):
    """The decoder's input for the next step. It is empty once every source is done."""

    tokens_BW: Tensor
    parents_BW: Tensor  # the index of the hypothesis that each token extends
    kept_indices_B: Tensor  # each source's batch index at the previous step


@dataclass
class _SearchState:
    """The state of the sources that are still in the batch."""

    original_indices_B: Tensor  # each source's index in the initial batch
    history_BWL: Tensor  # token ids, including the start token
    log_probs_BW: Tensor  # log-probabilities of the unfinished hypotheses, in descending order
    finished_scores_BW: Tensor  # the best scores of finished hypotheses, in descending order
    best_ids_BL: Tensor  # token ids of the finished hypothesis with the best score
    is_done_B: Tensor


class BeamSearch:
    """Searches for the best hypothesis of each source in one batch, as transformers does.

    Args:
        settings: The decoding settings.
        logits_processor: Applies the penalties and constraints of `settings`.
        source_numbers: The number that seeds each source's sampling.
        device: The model's device.

    Attributes:
        results: The best hypothesis of each source, set when the source leaves the batch.
    """

    def __init__(
        self,
        settings: DecodingSettings,
        logits_processor: LogitsProcessor,
        source_numbers: Sequence[int],
        device: torch.device,
    ) -> None:
        source_count = len(source_numbers)
        shape = (source_count, settings.beam_size)
        max_new_tokens = settings.max_new_tokens
        self.results = [Hypothesis([], -torch.inf)] * source_count
        self._settings = settings
        self._logits_processor = logits_processor
        self._length = 0  # generated tokens
        self._state = _SearchState(
            original_indices_B=torch.arange(source_count, device=device),
            history_BWL=torch.full((*shape, 1), settings.start_id, device=device),
            log_probs_BW=torch.full(shape, -torch.inf, device=device),
            finished_scores_BW=torch.full(shape, -torch.inf, device=device),
            best_ids_BL=torch.full((source_count, max_new_tokens), _PADDING_ID, device=device),
            is_done_B=torch.zeros(source_count, dtype=torch.bool, device=device),
        )
        # All hypotheses start out identical, so only the first is extended at the first step.
        self._state.log_probs_BW[:, 0].zero_()
        if settings.do_sample:
            offsets = sampling.compute_noise_offsets(settings.seed, source_numbers, max_new_tokens)
            self._noise_offsets = offsets.to(device)

    def extend_hypotheses(self, logits: Tensor) -> BeamUpdate:
        """Extend every hypothesis by one token. `logits` [B x W, V] is overwritten."""
        state = self._state
        settings = self._settings
        beam_size = settings.beam_size
        scores = self._logits_processor.compute_scores(logits, state.history_BWL.flatten(0, 1))
        if settings.do_sample:
            offsets_B = self._noise_offsets[state.original_indices_B, self._length]
            sampling.mask_all_but_sampled_token(scores, offsets_B, settings)
        self._length += 1
        finished_BW = state.log_probs_BW + scores[:, settings.end_id].view(-1, beam_size)
        scores[:, settings.end_id].fill_(-torch.inf)  # a finished hypothesis is never extended
        top_scores, top_tokens = (
            part.unflatten(0, (-1, beam_size)) for part in sampling.find_top_k(scores, beam_size)
        )
        candidate_log_probs = (state.log_probs_BW[..., None] + top_scores).flatten(1)
        state.log_probs_BW, candidates_BW = candidate_log_probs.topk(beam_size)
        tokens_BW = top_tokens.flatten(1).gather(1, candidates_BW)
        parents_BW = candidates_BW // top_tokens.shape[2]

        # A hypothesis finishes only if its end token ranks among the top `beam_size` candidates.
        all_log_probs = torch.cat([state.log_probs_BW, finished_BW], dim=1)
        threshold_B1 = all_log_probs.topk(beam_size).values[:, -1:]
        self._add_finished(finished_BW.masked_fill_(finished_BW < threshold_B1, -torch.inf))
        parent_history = state.history_BWL.take_along_dim(parents_BW[..., None], dim=1)
        state.history_BWL = torch.cat([parent_history, tokens_BW[..., None]], dim=2)
        if self._length == settings.max_new_tokens:
            self._add_finished(state.log_probs_BW)
            state.is_done_B.fill_(True)
        else:
            state.is_done_B |= ~self._can_improve()
        kept_B = self._remove_done_sources()
        return BeamUpdate(tokens_BW[kept_B], parents_BW[kept_B], kept_B)

    def _compute_length_divisor(self, length: int) -> float:
        base = (5 + length) / 6 if self._settings.uses_gnmt_penalty else length
        return base**self._settings.length_penalty

    def _add_finished(self, log_probs_BW: Tensor) -> None:
        """Finish the hypotheses of the current history whose `log_probs_BW` is not -inf."""
        state = self._state
        scores_BW = log_probs_BW / self._compute_length_divisor(self._length)
        # On a GPU, a done source stays in the batch for several steps; its result must not change.
        scores_BW.masked_fill_(state.is_done_B[:, None] | scores_BW.isnan(), -torch.inf)
        score_B, index_B = scores_BW.max(1)
        is_better_B = score_B > state.finished_scores_BW[:, 0]
        ids_BL = state.history_BWL.take_along_dim(index_B[:, None, None], dim=1)[:, 0, 1:]
        best_ids_BL = state.best_ids_BL[:, : ids_BL.shape[1]]
        best_ids_BL.copy_(ids_BL.where(is_better_B[:, None], best_ids_BL))
        all_scores = torch.cat([state.finished_scores_BW, scores_BW], dim=1)
        state.finished_scores_BW = all_scores.topk(self._settings.beam_size).values

    def _can_improve(self) -> Tensor:
        """Return a boolean mask [B] of the sources whose search continues."""
        state = self._state
        settings = self._settings
        top_log_prob_B = state.log_probs_BW[:, 0]
        divisor = self._compute_length_divisor(self._length)
        max_divisor = max(divisor, self._compute_length_divisor(settings.max_new_tokens))
        # Stopping criteria of transformers. The worst score is -inf until a full beam finishes.
        worst_score_B = state.finished_scores_BW[:, -1]
        if settings.early_stopping == "never":
            continues_B = top_log_prob_B / max_divisor > worst_score_B
        elif settings.early_stopping:
            continues_B = worst_score_B == -torch.inf
        else:
            continues_B = top_log_prob_B / divisor > worst_score_B
        # Only the best hypothesis is returned, so also stop once no length can score higher.
        return continues_B & (top_log_prob_B / max_divisor > state.finished_scores_BW[:, 0])

    def _remove_done_sources(self) -> Tensor:
        """Store the results of done sources, and return the batch indices of the others."""
        state = self._state
        source_count = len(state.is_done_B)
        is_cuda = state.is_done_B.is_cuda
        indices_B = torch.arange(source_count, device=state.is_done_B.device)
        is_last_step = self._length == self._settings.max_new_tokens
        if is_cuda and self._length % _GPU_CHECK_INTERVAL and not is_last_step:
            return indices_B
        done_count = int(state.is_done_B.sum())
        # Each new batch size needs a new CUDA graph, so shrink a GPU batch in large decrements.
        if done_count <= (source_count // 4 if is_cuda else 0):
            return indices_B
        columns = (state.original_indices_B, state.best_ids_BL, state.finished_scores_BW[:, 0])
        done_rows = zip(*(column[state.is_done_B].tolist() for column in columns), strict=True)
        for index, ids, score in done_rows:
            self.results[index] = Hypothesis([i for i in ids if i != _PADDING_ID], score)
        # Fill the vacated indices with the last sources, so that few KV caches are copied.
        kept_count = source_count - done_count
        moved_indices = indices_B[kept_count:][~state.is_done_B[kept_count:]]
        kept_B = indices_B[:kept_count]
        kept_B[state.is_done_B[:kept_count]] = moved_indices
        self._state = _SearchState(**{name: value[kept_B] for name, value in vars(state).items()})
        return kept_B
