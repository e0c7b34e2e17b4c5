"""Creation and start-up validation of the training, validation and test sample streams."""

from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

from megatron_ext.base.data_config import DataConfig
from megatron_ext.data.indexed.corpus import PreparedData
from megatron_ext.data.indexed.splits import SPLIT_NAMES, Split
from megatron_ext.data.pretraining.masking import Masker, MaskSchedule
from megatron_ext.data.pretraining.spans import SpanStream
from megatron_ext.data.samples import Samples
from megatron_ext.data.shuffling import mix_seeds
from megatron_ext.tokenization.unknown_tokens import check_unknown_tokens
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

SplitStreams = tuple[Samples, Samples | None, Samples | None]

# The total number of passages that start-up validates, and the minimum number for each source.
_PROBE_COUNT = 128
_MIN_SOURCE_PROBE_COUNT = 16


class SpanSamples(Samples, Protocol):
    """A sample stream that builds each sample from one span."""

    spans: SpanStream
    masker: Any  # a Masker, or None for an objective without a masked-LM loss


def create_split_streams(
    data: PreparedData,
    config: DataConfig,
    seed: int,
    create_stream: Callable[[Split, int, MaskSchedule], SpanSamples],
    disable_pairs_flag: str | None,
) -> SplitStreams:
    """Create and validate the stream of each split that `data` has, and log its size.

    Args:
        data: The corpus.
        config: Supplies the mask rates.
        seed: The run's seed.
        create_stream: Creates a stream from a split, its seed and its mask rates.
        disable_pairs_flag: The flag that disables sentence pairs, for error messages. None if
            the samples are not pairs.

    Raises:
        UserError: A source yields no samples, no masked tokens, or mostly unknown tokens.
    """

    def create_checked_stream(split_index: int, split: Split) -> Samples:
        mask_schedule = MaskSchedule.from_config(config, is_training=split_index == 0)
        samples = create_stream(split, mix_seeds(mix_seeds(0, seed), split_index), mask_schedule)
        split_name = SPLIT_NAMES[split_index]
        _check_source_sizes(split_name, split, samples.spans, disable_pairs_flag)
        for source_index, source in enumerate(split):
            passages = _read_passages(samples.spans, source_index, data.tokenizer.vocab_size)
            source_name = f"{source.name} ({split_name})"
            # A held-out split may be a single document, which is not representative.
            if split_index == 0 or len(passages) >= _MIN_SOURCE_PROBE_COUNT:
                check_unknown_tokens(passages, data.tokenizer, source_name)
            if samples.masker:
                samples.masker = _adapt_masker(samples.masker, passages, source_name)
        return samples

    training, validation, test = data.splits
    return (
        create_checked_stream(0, training),
        create_checked_stream(1, validation) if validation else None,
        create_checked_stream(2, test) if test else None,
    )


def _read_passages(spans: SpanStream, source_index: int, vocab_size: int) -> list[NDArray[Any]]:
    """Return the tokens of the first spans in one source's shuffled order."""
    count = max(_MIN_SOURCE_PROBE_COUNT, _PROBE_COUNT // len(spans.epoch_sizes))
    passages = []
    for index in range(min(count, spans.epoch_sizes[source_index])):
        span = spans.get_source_span(source_index, index)
        passages.append(span.corpus.read_tokens(span.start, span.stop))
        span.corpus.check_ids(passages[-1], vocab_size)
    return passages


def _adapt_masker(masker: Masker, passages: list[NDArray[Any]], source_name: str) -> Masker:
    """Return `masker`, with word splitting if the words in `passages` exceed its budget."""
    if not any(map(masker.compute_budget, passages)):
        raise UserError(
            f"No token of {source_name} would be masked, so the masked-LM loss would be 0. "
            "--mask-prob must be above 0, and the data must contain more than special tokens."
        )
    if not masker.needs_word_splitting(passages):
        return masker
    logger.info(
        f"{source_name}: words too long for --mask-prob's budget are masked token by token."
    )
    return masker.with_word_splitting()


def _check_source_sizes(
    split_name: str, split: Split, spans: SpanStream, disable_pairs_flag: str | None
) -> None:
    """Log the size of each source, and raise `UserError` if one yields no samples."""
    for source, epoch_size, skipped_count in zip(
        split, spans.epoch_sizes, spans.skipped_document_counts, strict=True
    ):
        document_count = sum(documents.stop - documents.first for documents in source.ranges)
        summary = f"{source.name}, {split_name}: {document_count:,} document(s)"
        if not epoch_size and disable_pairs_flag:
            split_hint = "" if split_name == "training" else " Alternatively, change --split."
            raise UserError(
                f"{summary}, none with the two sentences that a sentence pair needs. Put complete "
                "documents in the records and preprocess with --split-sentences, add "
                "--sentence-per-line for text with one sentence on each line, or train with "
                f"{disable_pairs_flag}.{split_hint}"
            )
        if not epoch_size:
            raise UserError(f"{summary}, all empty. Check the data, or change --split.")
        reason = "fewer than two sentences" if disable_pairs_flag else "no tokens"
        details = f"; skipped {skipped_count:,} with {reason}" if skipped_count else ""
        logger.info(f"{summary}, {epoch_size:,} samples per epoch{details}")
