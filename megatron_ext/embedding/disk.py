"""Embedding a corpus into a directory of HDF5 blocks, on any number of ranks."""

import json
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import torch

from megatron_ext.base.embedding_config import BlockConfig
from megatron_ext.embedding.blocks import write_block_metadata, write_ids
from megatron_ext.embedding.corpus import Corpus, CorpusInput, Entry, Text
from megatron_ext.embedding.directory import (
    EmbeddingJob,
    check_job_identity,
    finalize_directory,
    prepare_directory,
    tolerate_concurrent_writer,
    verify_block,
)
from megatron_ext.embedding.embedder import BertEmbedder, EmbeddedSlice
from megatron_ext.embedding.hdf5 import CorruptFileError, create_hdf5
from megatron_ext.embedding.inputs import TextDataset
from megatron_ext.embedding.schema import (
    IDS_DATASET,
    INDEX_FILE_NAME,
    VECTORS_DATASET,
    BlockMetadata,
    JobOrigin,
    SettingKey,
)
from megatron_ext.tokenization.unknown_tokens import (
    StrideSampler,
    check_unknown_text,
    check_unknown_tokens,
)
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.progress import track_progress

logger = get_logger(__name__)

_MAX_PENDING_WRITES = 4  # slices; enough to keep computing while a block is flushed to disk


class DiskDataParallelBertEmbedder:
    """Writes embeddings to HDF5 blocks, and resumes from the blocks that already exist.

    The missing blocks are assigned round-robin to the data-parallel ranks, which synchronize
    again only after all blocks are written.

    Args:
        embedder: The embedder that computes the vectors.
        config: The storage settings, or an integer block size.
    """

    def __init__(self, embedder: BertEmbedder, config: BlockConfig | int | None = None) -> None:
        if isinstance(config, int):
            config = BlockConfig(block_size=config)
        self.embedder = embedder
        self.mesh = embedder.mesh
        self.config = config or BlockConfig()

    def embed_text_dataset(
        self, name: str, workdir: str | Path, text_dataset: Any, id_key: str | None = None
    ) -> None:
        """Embed a Python sequence. Every rank must call this with the same dataset.

        Args:
            name: The job's name in log messages.
            workdir: The output directory.
            text_dataset: A sequence of strings, or of dicts with a "text" key.
            id_key: The key of an id to store with each vector.
        """
        corpus = Corpus([TextDataset(text_dataset, id_key)], has_ids=bool(id_key))
        self.embed_corpus(name, Path(workdir), corpus)

    def embed_corpus(
        self,
        name: str,
        output_directory: Path,
        corpus: Corpus,
        inputs: dict[str, Any] | None = None,
    ) -> None:
        """Embed `corpus` into `output_directory`. Every rank must call this.

        Args:
            name: The job's name in log messages.
            output_directory: The output directory.
            corpus: The texts.
            inputs: A description of the input files to store. See `JobOrigin`.
        """
        start_time = time.monotonic()
        mesh = self.mesh
        job, missing_blocks = self._run_on_rank_zero(
            output_directory, lambda: self._plan_job(output_directory, corpus)
        )
        logger.info(
            f"{name}: {job.row_count:,} texts, {len(missing_blocks)} of "
            f"{len(job.records_digests)} block(s) to compute."
        )
        if 0 < len(missing_blocks) < mesh.data_size:
            logger.info(
                "Some data-parallel ranks have no block. Lower --block-size to use all of them."
            )
        with mesh.allow_long_work():
            self._embed_blocks(name, job, corpus, missing_blocks)
            # Reading every reused block takes time, so it does not delay the start of the job.
            if corrupt_blocks := self._find_corrupt_blocks(job, missing_blocks):
                self._embed_blocks(name, job, corpus, corrupt_blocks)
                missing_blocks += corrupt_blocks
        model_name = self.embedder.encoder.model_name
        if Path(model_name).exists():
            model_name = str(Path(model_name).resolve())
        origin = JobOrigin(model_name, inputs)
        overlong_count = self._run_on_rank_zero(
            output_directory,
            lambda: sum(block.overlong_count for block in finalize_directory(job, corpus, origin)),
        )
        if overlong_count:
            logger.info(self.embedder.describe_overlong_texts(overlong_count))
        text_count = sum(map(len, missing_blocks))
        seconds = time.monotonic() - start_time
        logger.info(
            f"Embedded {text_count:,} texts in {seconds:.1f} s ({text_count / seconds:,.0f} "
            f"texts/s). {output_directory / INDEX_FILE_NAME} holds all {job.row_count:,} x "
            f"{job.dimension} values."
        )

    def _plan_job(self, output_directory: Path, corpus: Corpus) -> tuple[EmbeddingJob, list[range]]:
        block_size = self.config.block_size
        sampler = StrideSampler[tuple[CorpusInput, Entry]]()
        input_sizes, digests = corpus.scan_records(block_size, sampler)
        self._check_vocabulary_coverage(sampler.items)
        all_rows = range(sum(input_sizes))
        blocks = [all_rows[start : start + block_size] for start in all_rows[::block_size]]
        settings = self.embedder.identity | {
            SettingKey.BLOCK_SIZE: block_size,
            SettingKey.OUTPUT_DTYPE: self.config.output_dtype,
        }
        job = EmbeddingJob(
            directory=output_directory,
            # The JSON round trip converts tuples to lists, for comparison with the stored settings.
            settings=json.loads(json.dumps(settings)),
            dimension=self.embedder.dimension,
            input_sizes=input_sizes,
            records_digests=dict(zip(blocks, digests, strict=True)),
        )
        return job, prepare_directory(job, corpus, self.config.rebuild)

    def _find_corrupt_blocks(self, job: EmbeddingJob, new_blocks: list[range]) -> list[range]:
        """Verify the blocks of earlier jobs, divided among all ranks."""
        mesh = self.mesh
        reused_blocks = sorted(job.records_digests.keys() - new_blocks, key=lambda rows: rows.start)
        with _report_output_errors(job.directory):
            local_blocks = reused_blocks[mesh.rank :: mesh.size]
            corrupt_blocks = [rows for rows in local_blocks if not verify_block(job, rows)]
        gathered = chain.from_iterable(mesh.gather_objects(corrupt_blocks))
        return mesh.broadcast_object(sorted(gathered, key=lambda rows: rows.start))

    def _check_vocabulary_coverage(self, entries: list[tuple[CorpusInput, Entry]]) -> None:
        texts: list[Text] = []
        for source, entry in entries:
            with suppress(UserError):  # A malformed record is reported when its block is embedded.
                texts.append(source.parse_entry(entry)[0])
        tokenizer = self.embedder.encoder.tokenizer
        strings = [text for text in texts if isinstance(text, str)]
        if self.embedder.vector_config.lower_case:
            strings = [text.lower() for text in strings]
        check_unknown_text(strings, tokenizer, "the input")
        check_unknown_tokens(
            [ids for ids in texts if isinstance(ids, list)], tokenizer, "the input"
        )

    def _embed_blocks(
        self, name: str, job: EmbeddingJob, corpus: Corpus, blocks: Sequence[range]
    ) -> None:
        """Embed this data-parallel rank's share of `blocks`."""
        blocks = blocks[self.mesh.data_rank :: self.mesh.data_size]
        dtype = getattr(torch, self.config.output_dtype)
        writer = self._write_blocks(job, corpus, blocks)
        slices = corpus.read_slices(blocks, job.input_sizes, self.mesh.device.type)
        pending_writes: deque[Future[None]] = deque()
        if self.mesh.data_size > 1:
            # Reporting the progress of all ranks would synchronize them.
            name += f" (rank 0 of {self.mesh.data_size})"
        with (
            track_progress(name, sum(map(len, blocks)), "texts") as advance_progress,
            closing(writer),
            ThreadPoolExecutor(1) as executor,
        ):
            if self.embedder.is_output_rank:
                next(writer)
            for embedded in self.embedder.embed_slices(slices, dtype, advance_progress):
                if self.embedder.is_output_rank:
                    pending_writes.append(executor.submit(writer.send, embedded))
                while pending_writes and (
                    pending_writes[0].done() or len(pending_writes) > _MAX_PENDING_WRITES
                ):
                    pending_writes.popleft().result()
            for write in pending_writes:
                write.result()

    def _write_blocks(
        self, job: EmbeddingJob, corpus: Corpus, blocks: Sequence[range]
    ) -> Generator[None, EmbeddedSlice]:
        """Write the slices that are passed to `send`, in row order.

        An exception ends the generator, so queued slices are not written after a failure.
        """
        for rows in blocks:
            path = job.get_block_path(rows)
            with (
                _report_output_errors(job.directory),
                tolerate_concurrent_writer(path),
                create_hdf5(path) as file,
            ):
                shape = (len(rows), job.dimension)
                file.create_dataset(VECTORS_DATASET, shape, self.config.output_dtype)
                if corpus.has_ids:
                    file.create_dataset(IDS_DATASET, (len(rows),), h5py.string_dtype())
                written_count = 0
                overlong_count = 0
                while written_count < len(rows):
                    embedded = yield
                    corpus_slice = embedded.corpus_slice
                    local_rows = slice(written_count, corpus_slice.stop - rows.start)
                    file[VECTORS_DATASET][local_rows] = embedded.get_vectors()
                    if corpus.has_ids:
                        write_ids(file, local_rows, corpus_slice.ids)
                    written_count = local_rows.stop
                    overlong_count += embedded.overlong_count
                if corpus_slice.records_digest != job.records_digests[rows]:
                    raise UserError("--input changed while it was read. Run the command again.")
                metadata = BlockMetadata(
                    rows=rows,
                    model_name=str(self.embedder.config.load),
                    settings=job.settings,
                    input_flags=corpus.input_flags,
                    records_digest=corpus_slice.records_digest,
                    texts_digest=corpus_slice.texts_digest,
                    overlong_count=overlong_count,
                )
                write_block_metadata(file, metadata)
                check_job_identity(job)
        yield

    def _run_on_rank_zero[T](self, output_directory: Path, function: Callable[[], T]) -> T:
        """Call `function` on rank 0; all ranks return its result or raise its `UserError`."""
        result: Any = None
        with self.mesh.allow_long_work():
            if self.mesh.rank == 0:
                try:
                    with _report_output_errors(output_directory):
                        result = function()
                except UserError as error:
                    result = error
        result = self.mesh.broadcast_object(result)
        if isinstance(result, UserError):
            raise result
        return result


@contextmanager
def _report_output_errors(output_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot use --output {output_directory}: {error}. Check the path and free disk space."
        ) from None
    except CorruptFileError as error:
        raise UserError(f"{error}. Run the command again.") from None
