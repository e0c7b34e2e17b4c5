"""`PREFIX.checksums`: `_HEADER`, then the block checksums of the `.bin` and of the `.idx`."""

import struct
from pathlib import Path
from typing import BinaryIO

from megatron_ext.utils.checksums import (
    CHECKSUM_BYTES,
    CheckedBytes,
    compute_checksums,
    count_blocks,
)
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Magic number, the size of the .bin, the size of the .idx. The manifest has the format version.
_HEADER = struct.Struct("<8sQQ")
_MAGIC = b"MEXTCRC1"


def attach_checksums(
    prefix: Path, data: memoryview, index: memoryview, stored: memoryview | None
) -> tuple[CheckedBytes, CheckedBytes]:
    """Pair the content of the `.bin` and the `.idx` of `prefix` with their checksums.

    Args:
        prefix: The path of the files, without the extension.
        data: The content of the `.bin`.
        index: The content of the `.idx`.
        stored: The content of the `.checksums`, or None if there is no such file.
    """
    if stored is not None:
        index_start = _HEADER.size + CHECKSUM_BYTES * count_blocks(len(data))
        expected_size = index_start + CHECKSUM_BYTES * count_blocks(len(index))
        expected_header = _HEADER.pack(_MAGIC, len(data), len(index))
        if len(stored) == expected_size and stored[: _HEADER.size] == expected_header:
            return (
                CheckedBytes(data, stored[_HEADER.size : index_start]),
                CheckedBytes(index, stored[index_start:]),
            )
        logger.warning(
            f"{prefix}.checksums is corrupt or belongs to other files, so {prefix}.bin is not "
            "verified. Delete it, or rerun preprocess-data."
        )
    return CheckedBytes(data, None), CheckedBytes(index, None)


def write_checksums(output: BinaryIO, data_path: Path, index_path: Path) -> None:
    """Write the `.checksums` of the `.bin` at `data_path` and the `.idx` at `index_path`."""
    output.write(_HEADER.pack(_MAGIC, data_path.stat().st_size, index_path.stat().st_size))
    output.write(compute_checksums(data_path))
    output.write(compute_checksums(index_path))
