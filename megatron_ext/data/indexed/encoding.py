"""Sentence splitting and tokenization of record batches in a process pool."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatron_ext.data.indexed.dataset import choose_token_dtype
from megatron_ext.data.indexed.sentences import split_lines, split_sentences
from megatron_ext.data.indexed.stored_formats import InputCounts
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.word_cache import CachedEncoder
from megatron_ext.utils.errors import UserError

BATCH_TIMEOUT_SECONDS = 600  # A batch normally takes less than a second.
_MAX_PENDING_BATCHES_PER_WORKER = 3


class WorkerLostError(UserError):
    """A worker process died or stalled. The partial output is kept so that the job can resume."""


class RecordBatch(NamedTuple):
    """Consecutive records of one input file. The counts are cumulative for that file."""

    file_index: int
    record_count: int
    bytes_read: int
    malformed_record_count: int
    languages: list[str]  # the language code of each record
    rows: list[tuple[str, ...]]  # for each record, the text of each key


class EncodedBatch(NamedTuple):
    """The tokenized form of a `RecordBatch`."""

    # Three arrays for each key: token ids, tokens per sentence, and sentences per document.
    chunks: list[bytes]
    counts: InputCounts


@dataclass(frozen=True)
class BatchEncoder:
    """Splits records into sentences and tokenizes them. Empty documents are dropped."""

    tokenizer: Tokenizer
    key_count: int
    splits_sentences: bool
    end_ids: list[int]  # appended to each document
    sentence_per_line: bool = False

    def __call__(self, batch: RecordBatch) -> EncodedBatch:
        encoded = EncodedBatch([], InputCounts())
        for key_index in range(self.key_count):
            documents = [
                self._split_document(row[key_index], language)
                for row, language in zip(batch.rows, batch.languages, strict=True)
            ]
            self._append_documents(documents, encoded)
        return encoded

    def _split_document(self, text: str, language: str) -> list[str]:
        if self.sentence_per_line:
            lines = split_lines(text)
            return lines if self.splits_sentences else ["".join(lines)]
        return split_sentences(text, language) if self.splits_sentences else [text]

    @cached_property
    def _text_encoder(self) -> CachedEncoder:
        return CachedEncoder(self.tokenizer, choose_token_dtype(self.tokenizer.vocab_size).char)

    def _append_documents(self, documents: list[list[str]], encoded: EncodedBatch) -> None:
        dtype = choose_token_dtype(self.tokenizer.vocab_size)
        end_ids = np.array(self.end_ids, dtype).tobytes()
        documents = [[text for text in document if text.strip()] for document in documents]
        id_rows = iter(self._text_encoder.encode(list(itertools.chain.from_iterable(documents))))
        sentences = []
        document_sizes = []
        for document in documents:
            document_rows = [ids for ids in itertools.islice(id_rows, len(document)) if ids]
            if document_rows:
                document_rows[-1] += end_ids
                sentences += document_rows
                document_sizes.append(len(document_rows))
        encoded.chunks.append(b"".join(sentences))
        tokens = np.frombuffer(encoded.chunks[-1], dtype)
        sentence_sizes = np.fromiter(map(len, sentences), np.int32) // dtype.itemsize
        encoded.chunks.append(sentence_sizes.tobytes())
        encoded.chunks.append(np.array(document_sizes, np.int32).tobytes())
        unk_id = self.tokenizer.unk_id
        counts = InputCounts(
            document_count=len(document_sizes),
            empty_document_count=len(documents) - len(document_sizes),
            sentence_count=len(sentences),
            token_count=len(tokens),
            unknown_token_count=0 if unk_id is None else int((tokens == unk_id).sum()),
        )
        encoded.counts.add_document_counts(counts)


def encode_in_order(
    encoder: BatchEncoder, batches: Iterable[RecordBatch], worker_count: int | None
) -> Generator[tuple[RecordBatch, EncodedBatch]]:
    """Yield each batch with its encoding, in input order and in bounded memory.

    Args:
        encoder: The batch encoder that each worker process runs.
        batches: The input batches, which are prefetched up to a fixed limit for each worker.
        worker_count: The number of worker processes, or None for one per CPU core.

    Raises:
        WorkerLostError: A worker process died or stalled.
    """
    worker_count = worker_count or os.process_cpu_count() or 1
    # Any other start method would import the user's training script again in each worker.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (encoder,))
    pending: deque[tuple[RecordBatch, Future[EncodedBatch]]] = deque()
    try:
        for batch in batches:
            pending.append((batch, pool.submit(_encode_in_worker, batch)))
            if len(pending) > _MAX_PENDING_BATCHES_PER_WORKER * worker_count:
                oldest_batch, future = pending.popleft()
                yield oldest_batch, future.result(BATCH_TIMEOUT_SECONDS)
        for batch, future in pending:
            yield batch, future.result(BATCH_TIMEOUT_SECONDS)
    except BrokenProcessPool:
        raise WorkerLostError(
            "A tokenizer worker process died, possibly because it ran out of memory. "
            "Rerun the command to resume."
        ) from None
    except TimeoutError:
        pool.kill_workers()
        raise WorkerLostError(
            f"A tokenizer worker process returned no batch for {BATCH_TIMEOUT_SECONDS:,} s. Rerun "
            "the command to resume."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


_worker_encoder: BatchEncoder  # Set once per worker, to avoid pickling it for each batch.


def _initialize_worker(encoder: BatchEncoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent process exits."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _encode_in_worker(batch: RecordBatch) -> EncodedBatch:
    return _worker_encoder(batch)
