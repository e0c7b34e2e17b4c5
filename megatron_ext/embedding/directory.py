"""Detection of missing blocks and of conflicting jobs in an output directory.

A job writes its identity to the job file, and commits a block only while that file is unchanged.
Jobs that compute the same vectors have the same identity, so they may run concurrently.
"""

import json
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from megatron_ext.embedding.blocks import (
    format_block_name,
    is_intact,
    list_block_paths,
    read_metadata,
    write_index,
)
from megatron_ext.embedding.corpus import Corpus
from megatron_ext.embedding.hdf5 import CorruptFileError
from megatron_ext.embedding.schema import (
    INDEX_FILE_NAME,
    JOB_FILE_NAME,
    BlockMetadata,
    IndexMetadata,
    JobIdentity,
    JobOrigin,
    SettingKey,
)
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import atomic_write
from megatron_ext.utils.log import ANY_RANK, get_logger
from megatron_ext.utils.storage import compute_digest

logger = get_logger(__name__)

# The temporary files of `atomic_write`. Group 1 is the final file name.
_TEMPORARY_FILE_PATTERN = re.compile(
    rf"\.(\d+-\d+\.hdf5|{INDEX_FILE_NAME}|{JOB_FILE_NAME})\.[0-9a-f]{{32}}\.partial"
)
# Estimates for the free-space check.
_BLOCK_OVERHEAD_BYTES = 2**14
_BYTES_PER_ID = 80
_MAX_LISTED_DIFFERENCES = 6


@dataclass(frozen=True, kw_only=True)
class EmbeddingJob:
    """The expected content of an output directory. Rank 0 computes it and broadcasts it.

    Attributes:
        directory: The output directory.
        settings: The model and embedder settings that define the vectors, keyed by `SettingKey`.
        dimension: The embedding dimension.
        input_sizes: The row count of each input.
        records_digests: The records digest of each block keyed by its row range, in row order.
    """

    directory: Path
    settings: dict[str, Any]
    dimension: int
    input_sizes: list[int]
    records_digests: dict[range, str]

    @property
    def row_count(self) -> int:
        return sum(self.input_sizes)

    @property
    def identity(self) -> JobIdentity:
        corpus_digest = compute_digest(*self.records_digests.values())
        return JobIdentity(settings=self.settings, corpus_digest=corpus_digest)

    def get_block_path(self, rows: range) -> Path:
        return self.directory / format_block_name(rows, self.row_count)


def prepare_directory(job: EmbeddingJob, corpus: Corpus, rebuild: bool) -> list[range]:
    """Assign the output directory to `job`, and return the rows of the blocks to compute.

    Args:
        job: The expected content of the directory.
        corpus: The texts, which are read only for blocks whose records digest differs.
        rebuild: Whether to delete blocks of another model, setting or corpus instead of raising.

    Raises:
        UserError: The directory conflicts with `job` or lacks free space. No file has changed.
    """
    job.directory.mkdir(parents=True, exist_ok=True)
    index_path = job.directory / INDEX_FILE_NAME
    job_path = job.directory / JOB_FILE_NAME
    was_complete = index_path.exists()
    blocks, corrupt_paths = _scan_directory(job)
    conflicts = _find_conflicts(job, corpus, blocks)
    stored_identity = _read_job_identity(job.directory)
    if conflicts and not rebuild:
        first_path = min(conflicts)
        _raise_conflict(f"{first_path} was computed {conflicts[first_path]}")
    if (
        stored_identity
        and stored_identity.settings != job.settings
        and _list_temporary_files(job.directory)
        and not rebuild
    ):
        differences = _describe_differences(stored_identity.settings, job.settings)
        _raise_conflict(
            f"A job that is running or was killed writes to {job.directory} {differences}"
        )

    # After a corpus has grown, its former last block is valid but too short to be reused.
    reusable_paths = {
        block.rows: path
        for path, block in blocks.items()
        if path not in conflicts and block.rows in job.records_digests
    }
    stale_paths = blocks.keys() - reusable_paths.values()
    missing_blocks = [rows for rows in job.records_digests if rows not in reusable_paths]
    _check_free_space(job, missing_blocks, corpus.has_ids, stale_paths)
    if was_complete and (missing_blocks or stale_paths or stored_identity != job.identity):
        index_path.unlink(missing_ok=True)
    if stored_identity != job.identity:
        with tolerate_concurrent_writer(job_path), atomic_write(job_path) as file:
            file.write(json.dumps(job.identity.to_json()).encode())
    for path in stale_paths:
        path.unlink(missing_ok=True)
    for path in corrupt_paths:
        _move_corrupt_file(path)
    for rows, path in reusable_paths.items():
        with suppress(FileNotFoundError):  # a concurrent identical job may have renamed it
            path.rename(job.get_block_path(rows))  # names have more digits in a larger corpus
    _remove_temporary_files(job, pending_blocks=missing_blocks)
    return missing_blocks


def verify_block(job: EmbeddingJob, rows: range) -> bool:
    """Return whether all of the block with `rows` is intact. If not, move it out of the way."""
    if is_intact(job.get_block_path(rows)):
        return True
    (job.directory / INDEX_FILE_NAME).unlink(missing_ok=True)
    _move_corrupt_file(job.get_block_path(rows))
    return False


def finalize_directory(job: EmbeddingJob, corpus: Corpus, origin: JobOrigin) -> list[BlockMetadata]:
    """Check every block, write the index file, and return the blocks' metadata in row order."""
    check_job_identity(job)
    blocks, _ = _scan_directory(job)
    # Another job may have committed a block just as this job replaced the job file.
    conflicts = _find_conflicts(job, corpus, blocks)
    block_paths = [job.get_block_path(rows) for rows in job.records_digests]
    for path in block_paths:
        if path not in blocks or path in conflicts:
            raise UserError(
                f"{path} is missing or was replaced. Check that all ranks see the same --output "
                "and that no other job uses it, then run the command again."
            )
    ordered_blocks = [blocks[path] for path in block_paths]
    index_path = job.directory / INDEX_FILE_NAME
    metadata = IndexMetadata.from_blocks(ordered_blocks, origin)
    stored = read_metadata(index_path) if is_intact(index_path) else None
    if not stored or IndexMetadata.from_json(stored) != metadata:
        overlong_count = sum(block.overlong_count for block in ordered_blocks)
        dtype = job.settings[SettingKey.OUTPUT_DTYPE]
        with tolerate_concurrent_writer(index_path):
            write_index(
                job.directory, metadata, overlong_count, job.dimension, dtype, corpus.has_ids
            )
    _remove_temporary_files(job)
    return ordered_blocks


def check_job_identity(job: EmbeddingJob) -> None:
    """Raise `UserError` if a different job has overwritten the job file."""
    if _read_job_identity(job.directory) != job.identity:
        raise UserError(
            f"Another job with a different model, setting or corpus now writes to {job.directory}. "
            "Use a separate --output for each job."
        )


@contextmanager
def tolerate_concurrent_writer(path: Path) -> Iterator[None]:
    """Suppress the error for a deleted temporary file of `path`, provided that `path` exists.

    A job removes all temporary files when it finishes, including those of a slower identical job.
    """
    try:
        yield
    except FileNotFoundError:
        if not path.exists():
            raise


def _move_corrupt_file(path: Path) -> None:
    """Rename instead of deleting: without readable metadata, it may be another program's file."""
    backup_path = path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:8]}")
    with suppress(FileNotFoundError):
        path.rename(backup_path)
        logger.info(
            f"{path} is corrupt and will be rewritten. Moved it to {backup_path.name}.",
            extra=ANY_RANK,
        )


def _scan_directory(job: EmbeddingJob) -> tuple[dict[Path, BlockMetadata], list[Path]]:
    """Return this package's blocks, and the corrupt files whose names match blocks of `job`."""
    index_path = job.directory / INDEX_FILE_NAME
    required_paths = {index_path, *map(job.get_block_path, job.records_digests)}
    blocks = {}
    corrupt_paths = []
    for path in [*list_block_paths(job.directory), index_path]:
        try:
            stored = read_metadata(path)
        except FileNotFoundError:
            continue
        except CorruptFileError:
            stored = None
            # If the corpus has grown, a block may still have its name with fewer digits.
            if (
                path in required_paths
                or range(*map(int, path.stem.split("-"))) in job.records_digests
            ):
                corrupt_paths.append(path)
                continue
        if stored is None and path in required_paths:
            raise UserError(
                f"{path} was written by another program. Move it, or choose another --output."
            )
        if stored is None:
            logger.info(f"Ignoring {path}: it is named like a block but has no block metadata.")
        elif path != index_path:
            blocks[path] = BlockMetadata.from_json(stored)
    return blocks, corrupt_paths


def _find_conflicts(
    job: EmbeddingJob, corpus: Corpus, blocks: dict[Path, BlockMetadata]
) -> dict[Path, str]:
    """Return, by path, a description of each block whose vectors differ from those of `job`."""
    conflicts = {}
    unverified_blocks = {}
    for path, block in blocks.items():
        if block.settings != job.settings:
            differences = _describe_differences(block.settings, job.settings)
            conflicts[path] = f"from {block.model_name} {differences}"
        elif block.rows.stop > job.row_count:
            conflicts[path] = f"from a longer corpus than these {job.row_count:,} texts"
        elif block.records_digest != job.records_digests.get(block.rows):
            unverified_blocks[path] = block
    # The texts may still be equal: the records may be in another file format, or the block may be
    # the last one of a shorter corpus.
    row_ranges = {block.rows.start: block.rows for block in unverified_blocks.values()}
    slices = corpus.read_slices([rows for _, rows in sorted(row_ranges.items())], job.input_sizes)
    texts_digests = {corpus_slice.stop: corpus_slice.texts_digest for corpus_slice in slices}
    for path, block in unverified_blocks.items():
        if texts_digests.get(block.rows.stop) != block.texts_digest:
            conflicts[path] = (
                f"from other texts or ids than rows {block.rows.start} to {block.rows.stop - 1} "
                "of the current input"
            )
            if block.input_flags != corpus.input_flags:
                conflicts[path] += f" (with {block.input_flags!r}, now {corpus.input_flags!r})"
    return conflicts


def _describe_differences(old_settings: dict[str, Any], new_settings: dict[str, Any]) -> str:
    def flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
        return (
            settings | settings.get(SettingKey.ARCHITECTURE, {}) | {SettingKey.ARCHITECTURE: None}
        )

    old = flatten_settings(old_settings)
    new = flatten_settings(new_settings)
    differences = [
        f"{key} {old.get(key)!r} (now {new.get(key)!r})"
        for key in new | old
        if old.get(key) != new.get(key)
    ]
    suffix = " and more" if len(differences) > _MAX_LISTED_DIFFERENCES else ""
    return f"with {', '.join(differences[:_MAX_LISTED_DIFFERENCES])}{suffix}"


def _raise_conflict(reason: str) -> NoReturn:
    raise UserError(
        f"{reason}. Choose another --output, or add --rebuild to replace the blocks that differ."
    )


def _check_free_space(
    job: EmbeddingJob, missing_blocks: Sequence[range], has_ids: bool, stale_paths: set[Path]
) -> None:
    element_bytes = 2 if job.settings[SettingKey.OUTPUT_DTYPE] == "float16" else 4
    row_bytes = job.dimension * element_bytes + has_ids * _BYTES_PER_ID
    required_bytes = sum(len(rows) * row_bytes + _BLOCK_OVERHEAD_BYTES for rows in missing_blocks)
    free_bytes = shutil.disk_usage(job.directory).free
    for path in stale_paths:
        with suppress(FileNotFoundError):
            free_bytes += path.stat().st_size
    if required_bytes > free_bytes:
        raise UserError(
            f"--output {job.directory} has {free_bytes / 1e6:,.1f} MB of free disk space, but the "
            f"blocks require {required_bytes / 1e6:,.1f} MB. Free disk space, or halve their size "
            "with --output-dtype float16."
        )


def _read_job_identity(directory: Path) -> JobIdentity | None:
    try:
        return JobIdentity.from_json(json.loads((directory / JOB_FILE_NAME).read_bytes()))
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return None


def _list_temporary_files(directory: Path) -> dict[Path, str]:
    """Return the final name of each temporary file of an embedding job, keyed by its path."""
    return {
        path: match[1]
        for path in directory.iterdir()
        if (match := _TEMPORARY_FILE_PATTERN.fullmatch(path.name))
    }


def _remove_temporary_files(job: EmbeddingJob, pending_blocks: Sequence[range] = ()) -> None:
    """Remove temporary files, except those that a concurrent identical job may be writing."""
    pending_names = {job.get_block_path(rows).name for rows in pending_blocks}
    if pending_blocks:
        pending_names |= {JOB_FILE_NAME, INDEX_FILE_NAME}
    for path, name in _list_temporary_files(job.directory).items():
        if name not in pending_names:
            path.unlink(missing_ok=True)
