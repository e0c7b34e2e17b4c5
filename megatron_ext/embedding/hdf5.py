"""HDF5 files that are written atomically, and verified as they are read.

HDF5 ignores bytes after its end, so a file ends with the block checksums of its HDF5 content and
`_FOOTER`. They cover the structure as well as the values, since HDF5 can crash or hang on a corrupt
structure. No function takes a file lock, because some network file systems do not support locks.
"""

import io
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from megatron_ext.embedding.schema import FORMAT_VERSION, FORMAT_VERSION_ATTRIBUTE
from megatron_ext.utils.checksums import (
    CHECKSUM_BYTES,
    CheckedBytes,
    ChecksumError,
    compute_checksums,
    count_blocks,
)
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import atomic_write

_FOOTER = struct.Struct("<Q8s")  # the size of the HDF5 content, and a magic number
_MAGIC = b"MEXTCRC1"


class CorruptFileError(Exception):
    """A file is truncated, does not match its checksums, or is not valid HDF5."""


class _CheckedFile(io.FileIO):
    """A file whose reads raise `ChecksumError` instead of returning corrupt bytes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.checked_bytes = CheckedBytes(memoryview(b""), None)
        if self.seek(0, io.SEEK_END) < _FOOTER.size:
            return
        content = memoryview(mmap.mmap(self.fileno(), 0, prot=mmap.PROT_READ))
        size, magic = _FOOTER.unpack(content[-_FOOTER.size :])
        checksums = content[size : -_FOOTER.size]
        if magic == _MAGIC and len(checksums) == CHECKSUM_BYTES * count_blocks(size):
            self.checked_bytes = CheckedBytes(content[:size], checksums)

    def readinto(self, buffer: Any) -> int:
        self.checked_bytes.verify_bytes(self.tell(), self.tell() + len(buffer))
        return super().readinto(buffer)

    def close(self) -> None:
        self.checked_bytes = CheckedBytes(memoryview(b""), None)  # releases the memory map
        super().close()


@contextmanager
def open_hdf5(path: Path, verifies_all: bool = False) -> Iterator[h5py.File]:
    """Open `path` for reading.

    Args:
        path: The file.
        verifies_all: Whether to verify the entire file first, instead of only what is read.

    Raises:
        CorruptFileError: The file is corrupt, or an HDF5 error occurred inside the context.
        UserError: The file has a newer format.
    """
    # `locking=False` would fail for a file that this process already has open with locking.
    with _CheckedFile(path) as raw_file:
        try:
            if verifies_all:
                raw_file.checked_bytes.verify_bytes()
            with h5py.File(raw_file) as file:
                version = file.attrs.get(FORMAT_VERSION_ATTRIBUTE, 1)
                if version > FORMAT_VERSION:
                    raise UserError(
                        f"{path} has format {version}, but this version reads up to "
                        f"{FORMAT_VERSION}. Upgrade megatron-ext."
                    )
                if version > 1 and not raw_file.checked_bytes.has_checksums:
                    raise ChecksumError("its checksums are missing")
                yield file
        except (OSError, KeyError, RuntimeError, ValueError, ChecksumError) as error:
            raise CorruptFileError(f"{path} is corrupt ({error})") from None


class _DeferredErrorFile(io.FileIO):
    """Records a write error instead of raising it: HDF5 cannot close a file cleanly after one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data)
        try:
            while remaining:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self.error else super().truncate(size)


@contextmanager
def create_hdf5(path: Path) -> Iterator[h5py.File]:
    """Write an HDF5 file atomically: `path` appears only if the `with` block succeeds."""
    with atomic_write(path) as temporary, _DeferredErrorFile(temporary.name, "r+") as raw_file:
        try:
            with h5py.File(raw_file, "w") as file:
                file.attrs[FORMAT_VERSION_ATTRIBUTE] = FORMAT_VERSION
                yield file
        finally:
            if raw_file.error:
                raise raw_file.error
        size = temporary.seek(0, io.SEEK_END)
        temporary.write(compute_checksums(Path(temporary.name)) + _FOOTER.pack(size, _MAGIC))
