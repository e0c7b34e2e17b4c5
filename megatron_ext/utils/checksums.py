"""Per-block CRC-32 checksums, so that a reader verifies only the parts of a file that it reads."""

import hashlib
import zlib
from pathlib import Path

import numpy as np

BLOCK_BYTES = 1 << 14  # Small, so that verifying a sample reads little more than the sample.
CHECKSUM_BYTES = 4
_FINGERPRINT_BLOCK_COUNT = 4096


class ChecksumError(Exception):
    """A block of a file does not match its checksum."""


class CheckedBytes:
    """The content of a file, whose blocks are verified on first use.

    Args:
        content: The file's bytes.
        checksums: The result of `compute_checksums`, or None if none are stored.
    """

    def __init__(self, content: memoryview, checksums: memoryview | None) -> None:
        self.content = content
        self.has_checksums = checksums is not None
        self._checksums = np.frombuffer(checksums or b"", "<u4")
        self._is_unverified = bytearray(b"\1") * len(self._checksums)

    def verify_bytes(self, start: int = 0, stop: int | None = None) -> None:
        """Raise `ChecksumError` if a block that overlaps `content[start:stop]` is corrupt."""
        stop_block = count_blocks(len(self.content) if stop is None else stop)
        block = start // BLOCK_BYTES
        while (block := self._is_unverified.find(1, block, stop_block)) >= 0:
            if self._compute_checksum(block) != self._checksums.item(block):
                raise ChecksumError(
                    f"checksum mismatch in the {BLOCK_BYTES:,} bytes from offset "
                    f"{block * BLOCK_BYTES:,}"
                )
            self._is_unverified[block] = 0

    def compute_fingerprint(self) -> str:
        """Hash the size, and the checksums of all blocks or of evenly spaced blocks."""
        block_count = count_blocks(len(self.content))
        sample_count = min(block_count, _FINGERPRINT_BLOCK_COUNT)
        blocks = np.arange(sample_count) * (block_count - 1) // max(sample_count - 1, 1)
        if self.has_checksums:
            checksums = self._checksums[blocks]
        else:
            checksums = np.fromiter(map(self._compute_checksum, blocks.tolist()), "<u4")
        return f"{len(self.content)}-{hashlib.sha256(checksums.tobytes()).hexdigest()}"

    def _compute_checksum(self, block: int) -> int:
        return zlib.crc32(self.content[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES])


def compute_checksums(path: Path) -> bytearray:
    """Return the CRC-32 of each block of `path`, as little-endian uint32 values."""
    checksums = bytearray()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            checksums += zlib.crc32(block).to_bytes(CHECKSUM_BYTES, "little")
    return checksums


def count_blocks(byte_count: int) -> int:
    """Return the number of blocks that hold `byte_count` bytes."""
    return -(-byte_count // BLOCK_BYTES)
