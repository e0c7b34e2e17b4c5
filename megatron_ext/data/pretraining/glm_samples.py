"""Encoder-decoder pretraining samples, built from an objective's `SamplePlan` objects."""

from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.objective_config import ObjectiveConfig
from megatron_ext.base.settings import Settings
from megatron_ext.data.indexed.corpus import PreparedData
from megatron_ext.data.indexed.dataset import IndexedCorpus
from megatron_ext.data.indexed.splits import Split
from megatron_ext.data.pretraining.masking import Masker, MaskSchedule
from megatron_ext.data.pretraining.objectives import (
    Fragment,
    Objective,
    SamplePlan,
    count_fragment_tokens,
    create_objective,
)
from megatron_ext.data.pretraining.spans import SpanStream
from megatron_ext.data.pretraining.streams import SplitStreams, create_split_streams
from megatron_ext.data.samples import Sample
from megatron_ext.data.shuffling import mix_seeds
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# The fields of `ObjectiveConfig` that only some objectives read.
_OBJECTIVES_BY_SETTING = {
    "vocab_extra_ids": ("span-corruption",),
    "blank_mix": ("blank-infilling",),
    "mean_span_length": ("span-corruption", "blank-infilling"),
}


class GlmSamples:
    """A `Samples` stream of encoder inputs and decoder targets.

    Args:
        split: The weighted document ranges to sample from.
        seed: Determines the sample order, the targets and the masks.
        mask_schedule: The mask or corruption rate of each sample.
        objective: Divides each passage into a source and targets.
        masker: Masks the source for the masked-LM loss. None if that loss is disabled.
        short_seq_prob: The probability that a passage is shortened to a random length.
    """

    def __init__(
        self,
        split: Split,
        seed: int,
        mask_schedule: MaskSchedule,
        objective: Objective,
        masker: Masker | None,
        short_seq_prob: float,
    ) -> None:
        self._objective = objective
        self._seed = seed
        self._short_seq_prob = short_seq_prob
        self._mask_schedule = mask_schedule
        self.masker = masker
        min_sentences = 2 if "sop_loss" in objective.config.loss_weights else 1
        self.spans = SpanStream(
            split, objective.max_passage_length, min_sentences, mix_seeds(seed, -1)
        )

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.array([self._plan_sample(int(index))[0].length for index in indices], np.int64)

    def take(self, indices: NDArray[np.int64]) -> list[Sample]:
        return [self._build_sample(int(index)) for index in indices]

    def _plan_sample(self, index: int) -> tuple[SamplePlan, IndexedCorpus, Random]:
        span = self.spans[index]
        rng = Random(mix_seeds(self._seed, index))
        if rng.random() < self._short_seq_prob:
            span, _ = span.sample_subspan(self._objective.max_passage_length, rng)
        mask_prob = self._mask_schedule.get_mask_prob(index)
        return self._objective.plan_sample(span, mask_prob, rng), span.corpus, rng

    def _build_sample(self, index: int) -> Sample:
        plan, corpus, rng = self._plan_sample(index)
        objective = self._objective
        tokens = self._read_tokens(plan.source, corpus)
        sample: dict[str, Any] = {"tokens": tokens, "types": np.zeros_like(tokens)}
        if plan.second_segment_index is not None:
            sample["types"][count_fragment_tokens(plan.source[: plan.second_segment_index]) :] = 1
            sample["is_random"] = int(plan.is_swapped)
        if self.masker:
            masker = self.masker.with_mask_prob(self._mask_schedule.get_mask_prob(index))
            masked_positions, masked_labels = masker.mask_tokens(tokens, rng)
            sample |= {"masked_positions": masked_positions, "masked_labels": masked_labels}
        if not plan.targets:
            return sample

        target_lengths = [count_fragment_tokens(target) + 1 for target in plan.targets]
        target_starts = np.cumsum(target_lengths) - target_lengths
        fragments = [part for target in plan.targets for part in (*target, objective.end_id)]
        labels = self._read_tokens(fragments, corpus)
        inputs = np.roll(labels, 1)
        inputs[target_starts] = objective.start_id
        sample |= {"decoder_tokens": inputs, "decoder_labels": labels}
        if plan.mask_positions:
            offsets = np.repeat(target_starts, target_lengths)
            sample["decoder_positions"] = np.repeat(plan.mask_positions, target_lengths)
            sample["span_positions"] = np.arange(len(labels)) - offsets
        return sample

    def _read_tokens(self, fragments: list[Fragment], corpus: IndexedCorpus) -> NDArray[np.int64]:
        parts = [
            corpus.read_tokens(part.start, part.stop) if isinstance(part, range) else [part]
            for part in fragments
        ]
        tokens = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        corpus.check_ids(tokens, self._objective.tokenizer.vocab_size)
        return tokens


def create_glm_samples(
    data: PreparedData, tokenizer: Tokenizer, settings: Settings
) -> SplitStreams:
    """Return the training, validation and test streams, and log their sizes.

    Args:
        data: The corpus.
        tokenizer: The model's tokenizer, which may have more special tokens than the corpus's.
        settings: Supplies the objective, the sequence lengths, the masking options and the seed.
    """
    objective = create_objective(settings, tokenizer)
    _warn_of_unused_settings(objective.config)
    losses = objective.config.loss_weights
    final_mask_prob = MaskSchedule.from_config(settings.data).final
    masker = Masker(objective.tokenizer, final_mask_prob) if "lm_loss" in losses else None

    def create_stream(split: Split, seed: int, mask_schedule: MaskSchedule) -> GlmSamples:
        # The passage length of span corruption depends on the split's mask rates.
        split_objective = create_objective(settings, objective.tokenizer, mask_schedule)
        return GlmSamples(
            split, seed, mask_schedule, split_objective, masker, settings.data.short_seq_prob
        )

    disable_pairs_flag = "--sop-loss-weight 0" if "sop_loss" in losses else None
    return create_split_streams(
        data, settings.data, settings.batch.seed, create_stream, disable_pairs_flag
    )


def _warn_of_unused_settings(config: ObjectiveConfig) -> None:
    for name, objectives in _OBJECTIVES_BY_SETTING.items():
        value = getattr(config, name)
        if value and value != getattr(ObjectiveConfig, name) and config.objective not in objectives:
            logger.warning(
                f"{format_flag_name(name)} has no effect, since this run trains --objective "
                f"{config.objective}. It applies to --objective {' or '.join(objectives)}."
            )
