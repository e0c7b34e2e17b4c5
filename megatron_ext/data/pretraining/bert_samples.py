"""BERT pretraining samples: masked sentence pairs with an order label, or masked text spans."""

from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatron_ext.base.data_config import DataConfig
from megatron_ext.data.indexed.corpus import PreparedData
from megatron_ext.data.indexed.dataset import IndexedCorpus
from megatron_ext.data.indexed.splits import Split
from megatron_ext.data.pretraining.masking import Masker, MaskSchedule
from megatron_ext.data.pretraining.spans import Span, SpanStream
from megatron_ext.data.pretraining.streams import SplitStreams, create_split_streams
from megatron_ext.data.samples import Sample
from megatron_ext.data.shuffling import mix_seeds, sample_integer
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

Segment = tuple[int, int]  # start and stop positions in `IndexedCorpus.tokens`


class _SamplePlan(NamedTuple):
    """A sample's token ranges, from which its length is computed without reading any token."""

    corpus: IndexedCorpus
    segments: list[Segment]
    is_swapped: bool
    rng: Random  # the sample's random generator, which masking continues to use

    @property
    def length(self) -> int:
        return 1 + sum(stop - start + 1 for start, stop in self.segments)


class BertSamples:
    """A `Samples` stream of `[CLS] A [SEP] B [SEP]`, or `[CLS] A [SEP]`, with masked tokens.

    Args:
        split: The weighted document ranges to sample from.
        seed: Determines the sample order, the segment boundaries and the masks.
        mask_schedule: The mask rate of each sample.
        tokenizer: Supplies the special token ids and the vocabulary size.
        masker: Selects and corrupts the tokens to predict.
        seq_length: The maximum sample length, including special tokens.
        short_seq_prob: The probability that a sample is shortened to a random length.
        sentence_order: Whether a sample has two segments, swapped with probability 0.5.
    """

    def __init__(
        self,
        split: Split,
        seed: int,
        mask_schedule: MaskSchedule,
        *,
        tokenizer: Tokenizer,
        masker: Masker,
        seq_length: int,
        short_seq_prob: float,
        sentence_order: bool,
    ) -> None:
        segment_count = 2 if sentence_order else 1
        self._max_text_length = seq_length - 1 - segment_count
        if self._max_text_length < 2:
            raise UserError(f"--seq-length {seq_length} must be at least {segment_count + 3}.")
        if tokenizer.cls_id is None or tokenizer.sep_id is None:
            raise UserError(
                "The tokenizer has no cls_token or no sep_token. Use a BERT or RoBERTa tokenizer."
            )
        self._cls_id = tokenizer.cls_id
        self._sep_id = tokenizer.sep_id
        self._vocab_size = tokenizer.vocab_size
        self._short_seq_prob = short_seq_prob
        self._sentence_order = sentence_order
        self._seed = seed
        self._mask_schedule = mask_schedule
        self.masker = masker
        self.spans = SpanStream(split, self._max_text_length, segment_count, mix_seeds(seed, -1))

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.array([self._plan_sample(int(index)).length for index in indices], np.int64)

    def take(self, indices: NDArray[np.int64]) -> list[Sample]:
        return [self._build_sample(int(index)) for index in indices]

    def _plan_sample(self, index: int) -> _SamplePlan:
        span = self.spans[index]
        rng = Random(mix_seeds(self._seed, index))
        target_length = self._max_text_length
        if rng.random() < self._short_seq_prob:
            span, target_length = span.sample_subspan(self._max_text_length, rng)
        if not self._sentence_order:
            return _SamplePlan(span.corpus, [(span.start, span.stop)], False, rng)
        first, second = _select_sentence_pair(span, target_length, self._max_text_length // 2, rng)
        is_swapped = rng.random() < 0.5
        pair = (second, first) if is_swapped else (first, second)
        return _SamplePlan(span.corpus, _truncate_pair(*pair, target_length, rng), is_swapped, rng)

    def _build_sample(self, index: int) -> Sample:
        plan = self._plan_sample(index)
        tokens = np.empty(plan.length, np.int64)
        types = np.zeros(len(tokens), np.int64)
        tokens[0] = self._cls_id
        position = 1
        for token_type, (start, stop) in enumerate(plan.segments):
            separator_position = position + stop - start
            tokens[position:separator_position] = plan.corpus.read_tokens(start, stop)
            tokens[separator_position] = self._sep_id
            types[position:] = token_type
            position = separator_position + 1
        plan.corpus.check_ids(tokens, self._vocab_size)
        masker = self.masker.with_mask_prob(self._mask_schedule.get_mask_prob(index))
        masked_positions, masked_labels = masker.mask_tokens(tokens, plan.rng)
        sample: dict[str, Any] = {
            "tokens": tokens,
            "types": types,
            "masked_positions": masked_positions,
            "masked_labels": masked_labels,
        }
        if self._sentence_order:
            sample["is_random"] = int(plan.is_swapped)
        return sample


def create_bert_samples(
    data: PreparedData, config: DataConfig, *, seq_length: int, seed: int, sentence_order: bool
) -> SplitStreams:
    """Return the training, validation and test streams, and log their sizes.

    Args:
        data: The corpus and its tokenizer.
        config: Supplies the mask rates and --short-seq-prob.
        seq_length: The maximum sample length, including special tokens.
        seed: The run's seed.
        sentence_order: Whether samples are sentence pairs with an order label.
    """
    create_stream = partial(
        BertSamples,
        tokenizer=data.tokenizer,
        masker=Masker(data.tokenizer, MaskSchedule.from_config(config).final),
        seq_length=seq_length,
        short_seq_prob=config.short_seq_prob,
        sentence_order=sentence_order,
    )
    disable_pairs_flag = "--bert-no-binary-head" if sentence_order else None
    return create_split_streams(data, config, seed, create_stream, disable_pairs_flag)


def _select_sentence_pair(
    span: Span, target_length: int, max_extension: int, rng: Random
) -> tuple[Segment, Segment]:
    """Select up to `target_length` tokens of sentences from `span`, and split them in two.

    Selection begins at the start of `span`, and the last sentence may exceed `target_length`. The
    split point is random, and is a sentence boundary where possible. The pair extends at most
    `max_extension` tokens beyond each end of `span`, so a very long sentence yields several
    samples.
    """
    corpus = span.corpus
    sentence_start, sentence_stop = corpus.first_sentences[span.document : span.document + 2]
    first_sentence = corpus.find_sentence(span.start, sentence_start, sentence_stop)
    start = max(corpus.get_sentence_start(first_sentence), span.start - max_extension)
    last_position = max(min(start + target_length, span.stop) - 1, span.start)
    last_sentence = corpus.find_sentence(last_position, first_sentence, sentence_stop)
    # A pair needs at least two sentences and two tokens.
    while (
        last_sentence == first_sentence
        or corpus.get_sentence_start(last_sentence + 1) - corpus.get_sentence_start(first_sentence)
        < 2
    ):
        if last_sentence + 1 < sentence_stop:
            last_sentence += 1
        else:
            first_sentence -= 1
    start = max(corpus.get_sentence_start(first_sentence), span.start - max_extension)
    stop = min(corpus.get_sentence_start(last_sentence + 1), span.stop + max_extension)
    middle = corpus.get_sentence_start(
        first_sentence + 1 + sample_integer(rng, last_sentence - first_sentence)
    )
    if not start < middle < stop:
        middle = start + 1 + sample_integer(rng, stop - start - 1)
    return (start, middle), (middle, stop)


def _truncate_pair(first: Segment, second: Segment, max_length: int, rng: Random) -> list[Segment]:
    """Remove tokens from the longer segment until the pair has at most `max_length` tokens.

    Each token is removed from the start or the end with equal probability. Otherwise the side with
    the incomplete sentence would leak the order label.
    """
    first_length = first[1] - first[0]
    second_length = second[1] - second[0]
    first_length = min(first_length, max(max_length - second_length, (max_length + 1) // 2))
    second_length = min(second_length, max_length - first_length)
    pair = []
    for (start, stop), length in ((first, first_length), (second, second_length)):
        start += rng.getrandbits(stop - start - length).bit_count()
        pair.append((start, start + length))
    return pair
