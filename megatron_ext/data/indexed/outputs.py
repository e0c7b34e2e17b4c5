"""The files of a preprocessed dataset: their names, and a resumable, atomic writer."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from megatron_ext.data.indexed.checksums import write_checksums
from megatron_ext.data.indexed.dataset import IndexedCorpus, choose_token_dtype, write_index
from megatron_ext.data.indexed.stored_formats import (
    MANIFEST_FORMAT,
    InputCounts,
    Manifest,
    PreprocessProgress,
)
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import atomic_write, flush_to_disk
from megatron_ext.utils.storage import append_suffix, hash_file

PartCounts = dict[str, set[int]]

_TEMPORARY_SUFFIXES = (".tokens", ".lengths", ".sizes")


def get_part_prefix(prefix: Path, part_index: int, part_count: int) -> Path:
    """Return the prefix of one part of a dataset. A single part uses `prefix` itself."""
    if part_count == 1:
        return prefix
    return append_suffix(prefix, f".part-{part_index:05}-of-{part_count:05}")


def list_part_counts(directory: Path) -> PartCounts:
    """Return the values of --num-parts that each prefix name in `directory` was written with."""
    counts: PartCounts = {}
    with suppress(OSError):
        for name in os.listdir(directory):
            if match := re.fullmatch(r"(.*)\.part-\d+-of-(\d+)\.idx", name):
                counts.setdefault(match[1], set()).add(int(match[2]))
    return counts


def find_parts(
    prefix: Path, list_counts: Callable[[Path], PartCounts] = list_part_counts
) -> list[Path]:
    """Return the prefixes of a dataset's parts in order, or [] if the dataset does not exist.

    Args:
        prefix: The dataset's prefix, without a part number.
        list_counts: Returns the part counts of a directory. Pass a memoized `list_part_counts`
            when resolving many prefixes, so that each directory is listed once.

    Raises:
        UserError: Parts are missing, or were written with different values of --num-parts.
    """
    counts = set(list_counts(prefix.parent).get(prefix.name, ()))
    if append_suffix(prefix, ".idx").exists() or append_suffix(prefix, ".bin").exists():
        counts.add(1)
    if len(counts) > 1:
        raise UserError(
            f"{prefix} has files from runs with --num-parts {sorted(counts)}. "
            "Remove the files of all but one run."
        )
    parts = [get_part_prefix(prefix, index, count) for count in counts for index in range(count)]
    missing_indices = [
        str(index) for index, part in enumerate(parts) if not append_suffix(part, ".idx").exists()
    ]
    if missing_indices and len(parts) > 1:
        raise UserError(
            f"{prefix} lacks {len(missing_indices)} of its {len(parts)} parts. "
            f"Run preprocess-data with --part-index {', '.join(missing_indices[:20])}."
        )
    return parts


def get_tokenizer_directory(prefix: Path) -> Path:
    """Return the directory in which preprocessing saves the tokenizer of `prefix`."""
    return append_suffix(prefix, ".tokenizer")


def read_manifest(prefix: Path) -> Manifest | None:
    """Return the manifest of `prefix`, or None if it is unreadable or its file sizes are stale.

    Raises:
        UserError: The dataset has a newer format.
    """
    try:
        stored = json.loads(append_suffix(prefix, ".manifest").read_bytes())
        if "format" in stored and stored["format"] > MANIFEST_FORMAT:
            raise UserError(
                f"{prefix}.manifest has format {stored['format']}, but this version reads up to "
                f"{MANIFEST_FORMAT}. Upgrade megatron-ext, or delete that file."
            )
        manifest = Manifest.from_json(stored)
        sizes = [append_suffix(prefix, suffix).stat().st_size for suffix in (".bin", ".idx")]
    except OSError, ValueError, KeyError, TypeError:
        return None
    return manifest if manifest.file_sizes == sizes else None


def is_up_to_date(prefix: Path, job_digest: str, tokenizer: Tokenizer, is_exhaustive: bool) -> bool:
    """Return whether `prefix` holds the intact output of the job with `job_digest`.

    Args:
        prefix: The dataset's prefix.
        job_digest: Identifies the inputs and settings.
        tokenizer: The job's tokenizer.
        is_exhaustive: Whether to verify every file in full, however large.
    """
    manifest = read_manifest(prefix)
    if not manifest or manifest.job_digest != job_digest:
        return False
    try:
        corpus = IndexedCorpus(prefix)
        corpus.verify_checksums(is_exhaustive)
        hashes = manifest.tokenizer_hashes if is_exhaustive else {}
        directory = get_tokenizer_directory(prefix)
        return (
            (corpus.has_checksums or manifest.format_version == 1)
            and manifest.tokenizer_fingerprint == tokenizer.fingerprint
            and all(hash_file(directory / name) == digest for name, digest in hashes.items())
        )
    except UserError, OSError, ValueError:
        return False


class IndexedDatasetWriter:
    """Writes indexed datasets through append-only temporary files, so that a job can resume.

    If the temporary files of the same job exist, they are truncated to the last saved progress.

    Args:
        prefixes: The output prefix of each key.
        job_digest: Identifies the inputs and settings. Progress of another job is discarded.
    """

    def __init__(self, prefixes: Sequence[Path], job_digest: str) -> None:
        self._prefixes = prefixes
        self._directory = prefixes[0].with_name(f".{prefixes[0].name}.draft")
        self._directory.mkdir(exist_ok=True)
        self._progress_path = self._directory / "progress.json"
        self._paths = [
            self._directory / f"{key_index}{suffix}"
            for key_index in range(len(prefixes))
            for suffix in _TEMPORARY_SUFFIXES
        ]
        self._checksums = [0] * len(self._paths)  # the running CRC-32 of each file
        self.progress = self._load_progress(job_digest)
        for path, size in zip(self._paths, self.progress.file_sizes, strict=True):
            with path.open("ab") as file:
                file.truncate(size)

    def append_batch(
        self, chunks: Sequence[bytes], file_index: int, record_count: int
    ) -> InputCounts:
        """Append a batch, and return the counts of its input file for the caller to update.

        Args:
            chunks: The batch's `EncodedBatch.chunks`.
            file_index: The index of the batch's input file.
            record_count: The number of processed records in that file, including this batch.
        """
        for index, (path, chunk) in enumerate(zip(self._paths, chunks, strict=True)):
            with path.open("ab") as file:
                file.write(chunk)
            self._checksums[index] = zlib.crc32(chunk, self._checksums[index])
        self.progress.file_index = file_index
        self.progress.record_count = record_count
        input_counts = self.progress.input_counts
        input_counts += [InputCounts() for _ in range(len(input_counts), file_index + 1)]
        return input_counts[file_index]

    def get_token_paths(self) -> list[Path]:
        """Return the temporary file of token ids for each prefix."""
        return self._paths[::3]

    def save_progress(self) -> None:
        """Flush the temporary files to disk, and save the current progress for resumption."""
        for path in self._paths:
            flush_to_disk(path)
        self.progress.file_sizes = [path.stat().st_size for path in self._paths]
        self.progress.checksums = self._checksums.copy()
        with atomic_write(self._progress_path) as file:
            file.write(json.dumps(self.progress.to_json()).encode())

    def finalize_files(self, tokenizer: Tokenizer) -> None:
        """Complete all outputs in the temporary directory, then move them to their prefixes."""
        self.save_progress()
        staged_prefixes = [self._directory / str(index) for index in range(len(self._prefixes))]
        for staged_prefix in staged_prefixes:
            self._stage_files(staged_prefix, tokenizer)
        for staged_prefix, prefix in zip(staged_prefixes, self._prefixes, strict=True):
            # The .idx is removed first and moved last, since it marks a complete dataset.
            append_suffix(prefix, ".idx").unlink(missing_ok=True)
            get_tokenizer_directory(prefix).mkdir(exist_ok=True)
            for path in get_tokenizer_directory(staged_prefix).glob("[!.]*"):
                shutil.move(path, get_tokenizer_directory(prefix) / path.name)
            append_suffix(staged_prefix, ".tokens").replace(append_suffix(prefix, ".bin"))
            for suffix in ".checksums", ".manifest", ".idx":
                append_suffix(staged_prefix, suffix).replace(append_suffix(prefix, suffix))
            flush_to_disk(prefix.parent)
        self.remove_temporary_files()

    def remove_temporary_files(self) -> None:
        shutil.rmtree(self._directory)

    def _stage_files(self, staged_prefix: Path, tokenizer: Tokenizer) -> None:
        """Write the index, checksums, tokenizer and manifest of one key's temporary files."""
        tokens_path, lengths_path, sizes_path, index_path = (
            append_suffix(staged_prefix, suffix) for suffix in (*_TEMPORARY_SUFFIXES, ".idx")
        )
        with atomic_write(index_path) as file:
            write_index(file, choose_token_dtype(tokenizer.vocab_size), lengths_path, sizes_path)
        with atomic_write(append_suffix(staged_prefix, ".checksums")) as file:
            write_checksums(file, tokens_path, index_path)
        tokenizer_directory = get_tokenizer_directory(staged_prefix)
        shutil.rmtree(tokenizer_directory, ignore_errors=True)
        tokenizer.save(tokenizer_directory)
        manifest = Manifest(
            self.progress.job_digest,
            tokenizer.fingerprint,
            file_sizes=[tokens_path.stat().st_size, index_path.stat().st_size],
            tokenizer_hashes={
                path.name: hash_file(path) for path in sorted(tokenizer_directory.iterdir())
            },
        )
        with atomic_write(append_suffix(staged_prefix, ".manifest")) as file:
            file.write(json.dumps(manifest.to_json()).encode())

    def _load_progress(self, job_digest: str) -> PreprocessProgress:
        """Return the job's saved progress if its files are intact, and otherwise a new one."""
        with suppress(FileNotFoundError, EOFError, ValueError, KeyError, TypeError, AttributeError):
            progress = PreprocessProgress.from_json(json.loads(self._progress_path.read_bytes()))
            if progress.job_digest == job_digest:
                checksums = list(
                    map(_compute_checksum, self._paths, progress.file_sizes, strict=True)
                )
                if progress.checksums in (None, checksums):
                    self._checksums = checksums
                    return progress
        self._progress_path.unlink(missing_ok=True)
        return PreprocessProgress(
            job_digest,
            file_index=0,
            record_count=0,
            input_counts=[],
            file_sizes=[0] * len(self._paths),
            checksums=self._checksums.copy(),
        )


def _compute_checksum(path: Path, size: int) -> int:
    """Return the CRC-32 of the first `size` bytes of `path`, or raise `EOFError`."""
    checksum = 0
    with path.open("rb") as file:
        while file.tell() < size:
            if not (block := file.read(min(size - file.tell(), 1 << 20))):
                raise EOFError(path)
            checksum = zlib.crc32(block, checksum)
    return checksum
