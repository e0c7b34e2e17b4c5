"""Output path validation and atomic file writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from megatron_ext.utils.errors import UserError


def check_json_lines_name(output: Path) -> None:
    """Raise `UserError` if the suffix of `output` implies a format other than JSON Lines."""
    if output.suffix.lower() in (".gz", ".zst", ".bz2", ".xz", ".csv", ".tsv", ".parquet"):
        raise UserError(f"--output {output} would hold plain JSON Lines. Use the suffix .jsonl.")


def check_not_input(
    output: Path, source: Path, source_description: str = "--input", output_flag: str = "--output"
) -> None:
    """Raise `UserError` if `output` is the same file as `source`."""
    if output.exists() and source.exists() and output.samefile(source):
        raise UserError(
            f"{output_flag} {output} would overwrite {source_description}. Choose another path."
        )


def flush_to_disk(path: Path) -> None:
    """Call `fsync` on a file or directory, so that its content survives a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` if the context exits without an error."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
        flush_to_disk(temporary_path)
        temporary_path.replace(path)
        flush_to_disk(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)
