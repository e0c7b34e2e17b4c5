"""Encoder-decoder pretraining objectives. Each divides a passage into a source and targets."""

import bisect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from random import Random

from megatron_ext.base.settings import Settings
from megatron_ext.data.pretraining.blanks import (
    compute_corruption_sizes,
    sample_corrupted_spans,
    sample_sentence_blanks,
    sample_short_blanks,
)
from megatron_ext.data.pretraining.masking import MaskSchedule
from megatron_ext.data.pretraining.spans import Span
from megatron_ext.data.shuffling import sample_integer, shuffle_items
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

_DEFAULT_SENTINEL_COUNT = 100
_PALM_TARGET_FRACTION = 0.2

Fragment = int | range  # a special token's id, or positions in `IndexedCorpus.tokens`


@dataclass
class SamplePlan:
    """The structure of a sample, from which its length is computed without reading any token."""

    source: list[Fragment]
    # The decoder receives the start token before each target, and predicts the end token after it.
    targets: list[list[Fragment]]
    second_segment_index: int | None = None  # the first fragment of `source` with token type 1
    is_swapped: bool = False  # the sentence-order label
    mask_positions: list[int] = field(default_factory=list)  # each target's source position

    @property
    def length(self) -> int:
        """The number of encoder and decoder tokens."""
        decoder_length = sum(count_fragment_tokens(target) + 1 for target in self.targets)
        return count_fragment_tokens(self.source) + decoder_length


def count_fragment_tokens(fragments: list[Fragment]) -> int:
    """Return the total number of tokens in `fragments`."""
    return sum(len(fragment) if isinstance(fragment, range) else 1 for fragment in fragments)


def get_decoder_boundary_ids(tokenizer: Tokenizer) -> tuple[int | None, int | None]:
    """Return a target's start and end ids: [CLS] and [SEP] as in PLUG, or T5's <pad> and </s>."""
    if tokenizer.sep_id is None:
        return tokenizer.pad_id, tokenizer.eos_id
    return tokenizer.cls_id, tokenizer.sep_id


class Objective(ABC):
    """The base class of the objectives.

    Attributes:
        tokenizer: The constructor's tokenizer, plus any special tokens that the objective needs.
        start_id: The decoder's first input token id for each target.
        end_id: The token id that terminates the source and each target.
        max_passage_length: The maximum length of the span that `plan_sample` accepts.
    """

    max_passage_length: int

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, mask_schedule: MaskSchedule
    ) -> None:
        assert settings.objective and settings.batch.decoder_seq_length
        self.config = settings.objective
        self.tokenizer = tokenizer
        self._max_target_length = settings.batch.decoder_seq_length
        if None in get_decoder_boundary_ids(tokenizer):
            self._ensure_role_token("cls_token", "[CLS]")
            self._ensure_role_token("sep_token", "[SEP]")
        start_id, end_id = get_decoder_boundary_ids(self.tokenizer)
        assert start_id is not None and end_id is not None
        model_start_id = self.config.decoder_start_token_id
        self.start_id = start_id if model_start_id is None else model_start_id
        self.end_id = end_id
        self._source_prefix = [start_id] if start_id == self.tokenizer.cls_id else []
        # The source length without `_source_prefix` and the end token.
        self._max_text_length = settings.batch.seq_length - len(self._source_prefix) - 1

    @abstractmethod
    def plan_sample(self, span: Span, mask_prob: float, rng: Random) -> SamplePlan:
        """Divide the passage `span` into a source and targets, at the rate `mask_prob`."""

    def _ensure_role_token(self, role: str, default_token: str) -> int:
        """Return the id of the token for `role`, adding `default_token` if `role` is unset."""
        self.tokenizer = self.tokenizer.with_special_tokens([], {role: default_token})
        return self._ensure_special_tokens([self.tokenizer.roles[role]])[0]

    def _ensure_special_tokens(self, tokens: list[str]) -> list[int]:
        """Return the ids of `tokens`, adding any that are missing from the tokenizer."""
        self.tokenizer = self.tokenizer.with_special_tokens(tokens)
        added_tokens = self.tokenizer.backend.get_added_tokens_decoder()
        ids = {token.content: token_id for token_id, token in added_tokens.items()}
        return [ids[token] for token in tokens]

    def _replace_blanks(
        self, passage: range, blanks: list[range], replacement_ids: list[int]
    ) -> list[Fragment]:
        """Return the source: `passage` with blank i replaced by `replacement_ids[i]`."""
        fragments: list[Fragment] = [*self._source_prefix]
        position = 0
        for blank, replacement_id in zip(blanks, replacement_ids, strict=False):
            fragments += [passage[position : blank.start], replacement_id]
            position = blank.stop
        return [*fragments, passage[position:], self.end_id]


class Palm(Objective):
    """PALM (Bi et al.): the first 80% of a passage is the source, and the rest is the target."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, mask_schedule: MaskSchedule
    ) -> None:
        super().__init__(settings, tokenizer, mask_schedule)
        if "lm_loss" in self.config.loss_weights:
            self._ensure_role_token("mask_token", "[MASK]")
        self._has_order_loss = "sop_loss" in self.config.loss_weights
        if self._has_order_loss:
            self._max_text_length -= 1  # for the separator between the segments
        self.max_passage_length = min(
            self._max_text_length + self._max_target_length - 1,
            int(self._max_text_length / (1 - _PALM_TARGET_FRACTION)),
        )

    def plan_sample(self, span: Span, mask_prob: float, rng: Random) -> SamplePlan:
        boundaries = span.get_sentence_boundaries()
        is_boundary_near = span.start - boundaries[0] <= self.max_passage_length // 2
        start = boundaries[0] if is_boundary_near else span.start
        stop = min(span.stop, start + self.max_passage_length)
        target_length = max(1, round(_PALM_TARGET_FRACTION * (stop - start)))
        source_stop = max(stop - target_length, stop - self._max_target_length + 1)
        source_stop = min(source_stop, start + self._max_text_length)
        # End the source at a sentence boundary, unless that would remove over half of it.
        last_boundary = boundaries[bisect.bisect_right(boundaries, source_stop) - 1]
        if 2 * (last_boundary - start) >= source_stop - start:
            source_stop = last_boundary
        target_stop = min(stop, source_stop + self._max_target_length - 1)
        target: list[Fragment] = [range(source_stop, target_stop)]
        targets = [target] if self.config.decoder_loss_weight else []

        inner_boundaries = [boundary for boundary in boundaries if start < boundary < source_stop]
        # An incomplete sentence would leak the order label, so the label is omitted in that case.
        has_complete_sentences = start in boundaries and source_stop in boundaries
        if not (self._has_order_loss and inner_boundaries and has_complete_sentences):
            text = range(start, source_stop)
            return SamplePlan([*self._source_prefix, text, self.end_id], targets)
        middle = inner_boundaries[sample_integer(rng, len(inner_boundaries))]
        is_swapped = rng.random() < 0.5
        segments = [range(start, middle), range(middle, source_stop)]
        first, second = reversed(segments) if is_swapped else segments
        source: list[Fragment] = [*self._source_prefix, first, self.end_id, second, self.end_id]
        return SamplePlan(source, targets, len(self._source_prefix) + 2, is_swapped)


class BlankInfilling(Objective):
    """GLM (Du et al.): blanks are predicted in random order, identified by their mask positions."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, mask_schedule: MaskSchedule
    ) -> None:
        super().__init__(settings, tokenizer, mask_schedule)
        self._short_mask_id = self._ensure_role_token("mask_token", "[MASK]")
        mask_ids = self._ensure_special_tokens(["[sMASK]", "[gMASK]"])
        self._sentence_mask_id, self._suffix_mask_id = mask_ids
        self.max_passage_length = self._max_text_length

    def plan_sample(self, span: Span, mask_prob: float, rng: Random) -> SamplePlan:
        passage = range(span.start, span.stop)
        max_target_length = self._max_target_length
        short_weight, sentence_weight, suffix_weight = self.config.blank_mix
        value = rng.random() * (short_weight + sentence_weight + suffix_weight)
        if value < short_weight:
            mask_id = self._short_mask_id
            blanks = sample_short_blanks(
                len(passage), mask_prob, self.config.mean_span_length, max_target_length, rng
            )
        elif value < short_weight + sentence_weight:
            mask_id = self._sentence_mask_id
            boundaries = {
                min(max(boundary - span.start, 0), len(passage))
                for boundary in span.get_sentence_boundaries()
            }
            blanks = sample_sentence_blanks(sorted(boundaries), mask_prob, max_target_length, rng)
        else:
            mask_id = self._suffix_mask_id
            suffix_fraction = 0.5 + rng.random() / 2
            # Shorten the passage until its suffix fits the decoder.
            length = min(len(passage), int((max_target_length - 1) / suffix_fraction))
            passage = passage[sample_integer(rng, len(passage) - length + 1) :][:length]
            blanks = [range(length - max(1, round(suffix_fraction * length)), length)]
        mask_positions = []
        removed_count = 0
        for blank in blanks:
            mask_positions.append(len(self._source_prefix) + blank.start - removed_count)
            removed_count += len(blank) - 1
        order = shuffle_items(list(range(len(blanks))), rng)
        return SamplePlan(
            self._replace_blanks(passage, blanks, [mask_id] * len(blanks)),
            [[passage[blanks[index].start : blanks[index].stop]] for index in order],
            mask_positions=[mask_positions[index] for index in order],
        )


class SpanCorruption(Objective):
    """T5 (Raffel et al.): a sentinel replaces each span, and the target lists the spans."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, mask_schedule: MaskSchedule
    ) -> None:
        super().__init__(settings, tokenizer, mask_schedule)
        self.max_passage_length = 0
        max_span_count = 1
        while True:
            length = self.max_passage_length + 1
            # The source is longest at the lowest mask rate, and the target at the highest.
            sizes = [
                compute_corruption_sizes(length, mask_prob, self.config.mean_span_length)
                for mask_prob in sorted([mask_schedule.initial, mask_schedule.final])
            ]
            (min_removed_count, min_span_count), (removed_count, span_count) = sizes
            if (
                length - min_removed_count + min_span_count > self._max_text_length
                or removed_count + span_count >= self._max_target_length
            ):
                break
            self.max_passage_length = length
            if min_removed_count < removed_count:
                # At high rates the kept tokens limit the spans, so a lower rate may have more.
                span_count = max(1, round(removed_count / self.config.mean_span_length))
            max_span_count = max(max_span_count, span_count)
        sentinel_count = self.config.vocab_extra_ids
        if sentinel_count is None:
            sentinel_count = max(max_span_count, _DEFAULT_SENTINEL_COUNT)
        elif sentinel_count < max_span_count:
            raise UserError(
                f"--vocab-extra-ids {sentinel_count} is too few: at these sequence lengths, a "
                f"sample has up to {max_span_count} spans. Pass at least {max_span_count}, or "
                "omit the flag."
            )
        sentinels = [f"<extra_id_{index}>" for index in range(sentinel_count)]
        self._sentinel_ids = self._ensure_special_tokens(sentinels)

    def plan_sample(self, span: Span, mask_prob: float, rng: Random) -> SamplePlan:
        passage = range(span.start, span.stop)
        blanks = sample_corrupted_spans(len(passage), mask_prob, self.config.mean_span_length, rng)
        target: list[Fragment] = []
        for blank, sentinel_id in zip(blanks, self._sentinel_ids, strict=False):
            target += [sentinel_id, passage[blank.start : blank.stop]]
        return SamplePlan(self._replace_blanks(passage, blanks, self._sentinel_ids), [target])


def create_objective(
    settings: Settings, tokenizer: Tokenizer, mask_schedule: MaskSchedule | None = None
) -> Objective:
    """Return the objective that --objective selects. `settings.objective` must be set.

    The objective supports every rate of `mask_schedule`, by default that of the training split.
    """
    mask_schedule = mask_schedule or MaskSchedule.from_config(settings.data)
    assert settings.objective
    classes: dict[str, type[Objective]] = {
        "palm": Palm,
        "blank-infilling": BlankInfilling,
        "span-corruption": SpanCorruption,
    }
    return classes[settings.objective.objective](settings, tokenizer, mask_schedule)


def add_objective_tokens(tokenizer: Tokenizer, settings: Settings) -> Tokenizer:
    """Return `tokenizer` with the special tokens that the objective in `settings` needs, if any."""
    return create_objective(settings, tokenizer).tokenizer if settings.objective else tokenizer
