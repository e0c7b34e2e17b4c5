"""The mapping from a sample index to a span: a contiguous token range of one document.

A document of T tokens yields ceil(T / max_length) spans per epoch, on a grid whose offset changes
in each epoch. The count is constant, so span i is computed on demand and no sample index is stored.
"""

import bisect
import itertools
from random import Random
from typing import Any, NamedTuple

import numpy as np

from megatron_ext.data.indexed.dataset import DocumentRange, IndexedCorpus
from megatron_ext.data.indexed.splits import Split
from megatron_ext.data.shuffling import Blend, mix_seeds, permute_index, sample_integer

_GROUP_SIZE = 8  # documents per stored int64 span count, which costs one byte per document
_BLOCK_SIZE = _GROUP_SIZE << 15  # documents processed at once


class Span(NamedTuple):
    """The tokens `corpus.tokens[start:stop]`, which lie in the document with index `document`."""

    corpus: IndexedCorpus
    document: int
    start: int
    stop: int

    def sample_subspan(self, max_length: int, rng: Random) -> tuple[Span, int]:
        """Return a random subspan and its length limit, which is sampled from [2, `max_length`]."""
        length = 2 + sample_integer(rng, max_length - 1)
        start = self.start + sample_integer(rng, max(self.stop - self.start - length, 0) + 1)
        return self._replace(start=start, stop=min(start + length, self.stop)), length

    def get_sentence_boundaries(self) -> list[int]:
        """Return the start offset of each sentence overlapping the span, plus the final end offset.

        Offsets are indices into `corpus.tokens`.
        """
        corpus = self.corpus
        sentence_start, sentence_stop = corpus.first_sentences[self.document : self.document + 2]
        first_sentence = corpus.find_sentence(self.start, sentence_start, sentence_stop)
        last_sentence = corpus.find_sentence(self.stop - 1, first_sentence, sentence_stop)
        return [
            corpus.get_sentence_start(sentence)
            for sentence in range(first_sentence, last_sentence + 2)
        ]


class SpanStream:
    """An infinite stream of spans. Each source is shuffled per epoch, and sources are blended.

    Args:
        split: The weighted sources to blend.
        max_length: The maximum number of tokens in a span.
        min_sentences: The minimum sentence and token count. Shorter documents are skipped.
        seed: Determines the order and the grid offsets.

    Attributes:
        epoch_sizes: The number of spans per epoch, for each source.
        skipped_document_counts: The number of skipped documents, for each source.
    """

    def __init__(self, split: Split, max_length: int, min_sentences: int, seed: int) -> None:
        self._source_grids = [
            [_SpanGrid(documents, max_length, min_sentences) for documents in source.ranges]
            for source in split
        ]
        self._grid_offsets = [
            [0, *itertools.accumulate(grid.span_count for grid in grids)]
            for grids in self._source_grids
        ]
        self._source_seeds = [mix_seeds(seed, source_index) for source_index in range(len(split))]
        self._blend = Blend([source.weight for source in split])
        self.epoch_sizes = [offsets[-1] for offsets in self._grid_offsets]
        self.skipped_document_counts = [
            sum(grid.skipped_document_count for grid in grids) for grids in self._source_grids
        ]

    def __getitem__(self, index: int) -> Span:
        return self.get_source_span(*self._blend[index])

    def get_source_span(self, source_index: int, index: int) -> Span:
        """Return span `index` of one source's stream, before blending."""
        offsets = self._grid_offsets[source_index]
        epoch, index = divmod(index, offsets[-1])
        epoch_seed = mix_seeds(self._source_seeds[source_index], epoch)
        index = permute_index(index, offsets[-1], epoch_seed)
        grid_index = bisect.bisect_right(offsets, index) - 1
        grid = self._source_grids[source_index][grid_index]
        return grid.get_span(index - offsets[grid_index], epoch_seed)


class _SpanGrid:
    """The spans of one `DocumentRange`, in corpus order."""

    def __init__(self, documents: DocumentRange, max_length: int, min_sentences: int) -> None:
        self._corpus = documents.corpus
        self._first_document = documents.first
        self._max_length = max_length
        self._min_sentences = min_sentences
        self.skipped_document_count = 0
        bounds = np.asarray(self._corpus.first_sentences)[documents.first : documents.stop + 1]
        group_counts = [np.zeros(1, np.int64)]
        for start in range(0, len(bounds) - 1, _BLOCK_SIZE):
            block = bounds[start : start + _BLOCK_SIZE + 1]
            counts = self._count_spans(
                np.diff(block), np.diff(self._corpus.get_sentence_starts(block))
            )
            group_counts.append(np.add.reduceat(counts, np.arange(0, len(counts), _GROUP_SIZE)))
            self.skipped_document_count += int((counts == 0).sum())
        self._group_offsets = np.concatenate(group_counts).cumsum()
        self.span_count = int(self._group_offsets[-1])

    def get_span(self, index: int, epoch_seed: int) -> Span:
        corpus = self._corpus
        bounds = corpus.first_sentences
        group = int(self._group_offsets.searchsorted(index, "right")) - 1
        index -= self._group_offsets.item(group)
        document = self._first_document + group * _GROUP_SIZE
        document_start = corpus.get_sentence_start(bounds[document])
        while True:
            document_stop = corpus.get_sentence_start(bounds[document + 1])
            token_count = document_stop - document_start
            span_count = self._count_spans(bounds[document + 1] - bounds[document], token_count)
            if index < span_count:
                break
            document += 1
            document_start = document_stop
            index -= span_count
        max_shift = span_count * self._max_length - token_count
        # Seeded by the document's length, since its index changes with --num-parts.
        shift = mix_seeds(epoch_seed, token_count) % (max_shift + 1)
        start = document_start - shift + index * self._max_length
        stop = min(start + self._max_length, document_stop)
        return Span(corpus, document, max(start, document_start), stop)

    def _count_spans(self, sentence_count: Any, token_count: Any) -> Any:
        """Return a document's span count. Both arguments may be scalars or per-document arrays."""
        is_usable = (sentence_count >= self._min_sentences) & (token_count >= self._min_sentences)
        return -(-token_count // self._max_length) * is_usable
