"""Detection of validation and test data that also occurs in the training data."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.indexed.dataset import DocumentRange, IndexedCorpus
from megatron_ext.data.samples import Sample
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# The maximum corpus size for comparing documents by content. Start-up validates the token ids of
# a corpus up to this size in full.
MAX_COMPARED_TOKENS = 1 << 26
_FINGERPRINT_TOKENS = 4096  # tokens hashed at each end of a .bin file
_HASH_MULTIPLIER = 1_000_003


def count_overlapping_documents(
    training: Sequence[DocumentRange], held_out: Sequence[Sequence[DocumentRange]]
) -> list[int]:
    """Return, for each split in `held_out`, how many of its documents are in `training`.

    Above `MAX_COMPARED_TOKENS`, only documents from the same file or a copy of it are detected.
    """
    all_ranges = [*training, *(documents for split in held_out for documents in split)]
    token_count = sum(
        documents.corpus.get_sentence_start(documents.corpus.first_sentences[documents.stop])
        - documents.corpus.get_sentence_start(documents.corpus.first_sentences[documents.first])
        for documents in all_ranges
    )
    if token_count > MAX_COMPARED_TOKENS or not any(held_out):
        return [_count_by_position(training, split) if split else 0 for split in held_out]
    hashes = [_hash_documents(documents) for documents in training]
    return [_count_by_content(training, hashes, split) if split else 0 for split in held_out]


def report_overlapping_rows(
    training: Iterable[Hashable], validation: Sequence[Hashable], validation_name: object
) -> None:
    """Warn if a fine-tuning input in `validation` also occurs in `training`.

    Args:
        training: The model input of each training row.
        validation: The model input of each validation row.
        validation_name: Identifies the validation data in the warning.
    """
    shared_rows = set(validation).intersection(training)
    if overlap_count := sum(row in shared_rows for row in validation):
        logger.warning(
            f"{validation_name} overlaps --train-data: the input of {overlap_count:,} of "
            f"its {len(validation):,} row(s) also occurs in the training data, which inflates "
            "the validation scores."
        )


def report_overlapping_samples(
    training: Iterable[Sample], validation: Sequence[Sample], validation_name: object
) -> None:
    """Call `report_overlapping_rows` with the tokens of each sample as its input."""

    def get_input(sample: Sample) -> bytes:
        return np.asarray(sample["tokens"], np.int32).tobytes()

    if validation:
        inputs = list(map(get_input, validation))
        report_overlapping_rows(map(get_input, training), inputs, validation_name)


def _count_by_content(
    training: Sequence[DocumentRange],
    training_hashes: list[NDArray[np.int64]],
    held_out: Sequence[DocumentRange],
) -> int:
    held_out_hashes = [_hash_documents(documents) for documents in held_out]
    sorted_hashes = np.sort(np.concatenate(held_out_hashes))
    is_shared = _is_member(sorted_hashes, np.sort(np.concatenate(training_hashes)))
    shared_hashes = sorted_hashes[is_shared]
    if not len(shared_hashes):
        return 0
    training_contents = set(_read_candidates(training, training_hashes, shared_hashes))
    candidates = _read_candidates(held_out, held_out_hashes, shared_hashes)
    return sum(content in training_contents for content in candidates)


def _is_member(values: NDArray[np.int64], sorted_values: NDArray[np.int64]) -> NDArray[np.bool_]:
    return sorted_values.take(sorted_values.searchsorted(values), mode="clip") == values


def _get_token_bounds(documents: DocumentRange) -> NDArray[np.int64]:
    corpus = documents.corpus
    return corpus.get_sentence_starts(
        np.asarray(corpus.first_sentences)[documents.first : documents.stop + 1]
    )


def _hash_documents(documents: DocumentRange) -> NDArray[np.int64]:
    """Hash each document's length and five of its tokens. An empty document hashes to 0."""
    bounds = _get_token_bounds(documents)
    tokens = documents.corpus.tokens
    hashes = np.diff(bounds)
    has_tokens = hashes > 0
    starts = bounds[:-1][has_tokens]
    lengths = hashes[has_tokens]
    values = lengths
    for quarter in range(5):
        values = values * _HASH_MULTIPLIER + tokens[starts + (lengths - 1) * quarter // 4]
    hashes[has_tokens] = values
    return hashes


def _read_candidates(
    ranges: Sequence[DocumentRange],
    hashes: list[NDArray[np.int64]],
    shared_hashes: NDArray[np.int64],
) -> Iterator[bytes]:
    """Yield the content of each non-empty document whose hash is in the sorted `shared_hashes`."""
    for documents, range_hashes in zip(ranges, hashes, strict=True):
        bounds = _get_token_bounds(documents)
        for index in np.flatnonzero(
            _is_member(range_hashes, shared_hashes) & (np.diff(bounds) > 0)
        ):
            tokens = documents.corpus.tokens[bounds[index] : bounds[index + 1]]
            yield tokens.astype(np.int32).tobytes()


def _count_by_position(training: Sequence[DocumentRange], held_out: Sequence[DocumentRange]) -> int:
    """Count `held_out` documents whose index is in `training`, for the same file or a copy."""
    trained_ranges = defaultdict(set)
    for documents in training:
        trained_ranges[_fingerprint_corpus(documents.corpus)].add((documents.first, documents.stop))
    overlap_count = 0
    for documents in held_out:
        position = documents.first
        for start, stop in sorted(trained_ranges[_fingerprint_corpus(documents.corpus)]):
            stop = min(stop, documents.stop)
            overlap_count += max(0, stop - max(start, position))
            position = max(position, stop)
    return overlap_count


def _fingerprint_corpus(corpus: IndexedCorpus) -> tuple[int, int, int]:
    ends = [corpus.tokens[:_FINGERPRINT_TOKENS], corpus.tokens[-_FINGERPRINT_TOKENS:]]
    return corpus.documents, len(corpus.tokens), hash(np.concatenate(ends).tobytes())
