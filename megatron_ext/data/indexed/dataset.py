"""Megatron's indexed dataset format.

The `.bin` holds the token ids. The `.idx` holds `_HEADER` and then three unaligned arrays:
the length of each sentence (int32), its byte offset in the `.bin` (int64), and the index of the
first sentence of each document followed by the sentence count (int64).
"""

import bisect
import errno
import mmap
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.indexed.checksums import attach_checksums
from megatron_ext.utils.checksums import ChecksumError
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.storage import append_suffix, compute_digest

# Magic number, version, dtype code, sentence count, document count + 1.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\x00\x00"
_VERSION = 1
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_BLOCK_SIZE = 1 << 18  # entries per block, so that memory use is independent of corpus size
_CHECKED_BLOCK_COUNT = 256
_MAX_EAGERLY_VERIFIED_BYTES = 1 << 24  # A larger .bin is verified as samples read it.
# By default each memory map holds a file descriptor, so `ulimit -n 1024` would allow 500 prefixes.
_MMAP_OPTIONS: dict[str, Any] = {"trackfd": False} if sys.version_info >= (3, 13) else {}
_ADVICE_BY_ERRNO = {
    errno.ENOENT: "A prefix needs both its .bin and its .idx",
    errno.EMFILE: "Raise the open-file limit with `ulimit -n`",
    errno.ENOMEM: "Each prefix requires three memory maps: raise vm.max_map_count or `ulimit -v`",
}


def choose_token_dtype(vocab_size: int) -> np.dtype[Any]:
    """Return the dtype in which Megatron-LM stores the ids of a vocabulary of `vocab_size`."""
    return np.dtype("uint16" if vocab_size < 65500 else "int32")


class IndexedCorpus:
    """A memory-mapped `.bin` and `.idx` pair. A position is an index into `tokens`.

    Attributes:
        prefix: The path of both files, without the extension.
        tokens: All token ids, unverified. Samples must use `read_tokens`.
        sentence_lengths: The token count of each sentence.
        first_sentences: The index of the first sentence of each document, followed by the
            sentence count.
        documents: The number of documents.
        has_checksums: Whether `PREFIX.checksums` exists and describes these files.
    """

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        index = _map_file(append_suffix(prefix, ".idx"))
        data = _map_file(append_suffix(prefix, ".bin"))
        if len(index) < _HEADER.size:
            raise self._create_corruption_error(".idx", "is truncated")
        magic, version, dtype_code, sentence_count, bound_count = _HEADER.unpack_from(index)
        if magic != _MAGIC or version != _VERSION or dtype_code not in _DTYPES or bound_count == 0:
            problem = "is not a Megatron index of token ids in the mmap format"
            raise self._create_corruption_error(".idx", problem)
        offsets_start = _HEADER.size + 4 * sentence_count
        bounds_start = offsets_start + 8 * sentence_count
        index_size = bounds_start + 8 * bound_count
        # A multimodal dataset appends one byte per sentence.
        if len(index) not in (index_size, index_size + sentence_count):
            problem = f"has {len(index):,} bytes where {index_size:,} are expected"
            raise self._create_corruption_error(".idx", problem)
        # Unlike a NumPy array, an unaligned memoryview is searched without being copied.
        self.sentence_lengths = index[_HEADER.size : offsets_start].cast("i")
        self._byte_offsets = index[offsets_start:bounds_start].cast("q")
        self.first_sentences = index[bounds_start:index_size].cast("q")
        self.documents = bound_count - 1
        dtype = np.dtype(_DTYPES[dtype_code])
        self._item_size = dtype.itemsize
        data_size = 0
        if sentence_count:
            data_size = self._byte_offsets[-1] + self.sentence_lengths[-1] * self._item_size
        if len(data) != data_size or data_size % self._item_size:
            problem = f"has {len(data):,} bytes where its .idx expects {data_size:,}"
            raise self._create_corruption_error(".bin", problem)
        self.tokens = np.frombuffer(data, dtype)
        checksums_path = append_suffix(prefix, ".checksums")
        checksums = _map_file(checksums_path) if checksums_path.exists() else None
        self._data_file, self._index_file = attach_checksums(prefix, data, index, checksums)
        self.has_checksums = self._data_file.has_checksums

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedCorpus, (self.prefix,)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the content. Above 64 MB, it covers evenly spaced blocks of a file."""
        files = self._data_file, self._index_file
        return compute_digest([file.compute_fingerprint() for file in files])

    def read_tokens(self, start: int, stop: int) -> NDArray[Any]:
        """Return `tokens[start:stop]`, after verifying their checksums."""
        self._verify_bytes(".bin", start * self._item_size, stop * self._item_size)
        return self.tokens[start:stop]

    def verify_checksums(self, is_exhaustive: bool = False) -> None:
        """Verify the `.idx`, and the `.bin` if it is small or if `is_exhaustive`."""
        self._verify_bytes(".idx")
        if is_exhaustive or self.tokens.nbytes <= _MAX_EAGERLY_VERIFIED_BYTES:
            self._verify_bytes(".bin")

    def get_sentence_start(self, sentence: int) -> int:
        """Return the token offset of the sentence with index `sentence`.

        An index equal to the sentence count returns the total token count.
        """
        if sentence == len(self._byte_offsets):
            return len(self.tokens)
        return self._byte_offsets[sentence] // self._item_size

    def get_sentence_starts(self, sentences: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the token offset of each index in `sentences`.

        An index equal to the sentence count maps to the total token count.
        """
        positions = np.full(len(sentences), len(self.tokens))
        in_range = sentences < len(self._byte_offsets)
        positions[in_range] = np.asarray(self._byte_offsets)[sentences[in_range]] // self._item_size
        return positions

    def find_sentence(self, position: int, start: int, stop: int) -> int:
        """Return the index in `range(start, stop)` of the sentence that contains `position`."""
        return bisect.bisect_right(self._byte_offsets, position * self._item_size, start, stop) - 1

    def check_index(self) -> None:
        """Read the entire `.idx`, and raise `UserError` if it is corrupt or inconsistent."""
        self.verify_checksums()
        lengths = np.asarray(self.sentence_lengths)
        byte_offsets = np.asarray(self._byte_offsets)
        byte_count = 0
        for start in range(0, len(lengths), _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            sizes = lengths[block].astype(np.int64) * self._item_size
            ends = byte_count + sizes.cumsum()
            if sizes.min() < 0 or (ends - sizes != byte_offsets[block]).any():
                problem = "has offsets that disagree with its sentence lengths"
                raise self._create_corruption_error(".idx", problem)
            byte_count = int(ends[-1])
        bounds = np.asarray(self.first_sentences)
        is_unsorted = any(
            np.diff(bounds[start : start + _BLOCK_SIZE + 1]).min() < 0
            for start in range(0, self.documents, _BLOCK_SIZE)
        )
        if bounds[0] != 0 or bounds[-1] != len(lengths) or is_unsorted:
            raise self._create_corruption_error(".idx", "has document boundaries out of order")

    def check_vocabulary(self, vocab_size: int) -> None:
        """Apply `check_ids` to all of a small corpus, or to evenly spaced blocks of a large one."""
        stride = max(_BLOCK_SIZE, len(self.tokens) // _CHECKED_BLOCK_COUNT)
        for start in range(0, len(self.tokens), stride):
            try:
                self.check_ids(self.tokens[start : start + _BLOCK_SIZE], vocab_size)
            except UserError:
                self.read_tokens(start, start + _BLOCK_SIZE)  # Corruption may be the cause.
                raise

    def check_ids(self, ids: NDArray[Any], vocab_size: int) -> None:
        """Raise `UserError` if any of this corpus's token `ids` is outside [0, `vocab_size`)."""
        for token_id in (int(ids.max()), int(ids.min())):
            if not 0 <= token_id < vocab_size:
                raise UserError(
                    f"{self.prefix}.bin holds token id {token_id}, but the vocabulary has only "
                    f"{vocab_size} entries. Pass the tokenizer that preprocessed the data."
                )

    def _verify_bytes(self, extension: str, start: int = 0, stop: int | None = None) -> None:
        try:
            (self._data_file if extension == ".bin" else self._index_file).verify_bytes(start, stop)
        except ChecksumError as error:
            raise UserError(
                f"{self.prefix}{extension} is corrupt: {error}. Copy the data again, or delete "
                "this file and rerun the command that wrote it. If another program replaced it, "
                f"delete {self.prefix}.checksums."
            ) from None

    def _create_corruption_error(self, extension: str, problem: str) -> UserError:
        return UserError(f"{self.prefix}{extension} {problem}. Copy or preprocess the data again.")


@dataclass(frozen=True)
class DocumentRange:
    """The documents of `corpus` whose indices are in `range(first, stop)`."""

    corpus: IndexedCorpus
    first: int
    stop: int


def write_index(
    file: BinaryIO, dtype: np.dtype[Any], sentence_lengths_path: Path, document_sizes_path: Path
) -> None:
    """Write an `.idx` to `file`, in constant memory.

    Args:
        file: The binary output stream.
        dtype: The dtype of the token ids in the `.bin`.
        sentence_lengths_path: A file of int32 values: the token count of each sentence.
        document_sizes_path: A file of int32 values: the sentence count of each document.
    """
    dtype_code = next(code for code, name in _DTYPES.items() if name == dtype.name)
    sentence_count = sentence_lengths_path.stat().st_size // 4
    document_count = document_sizes_path.stat().st_size // 4
    file.write(_HEADER.pack(_MAGIC, _VERSION, dtype_code, sentence_count, document_count + 1))
    for block in _read_blocks(sentence_lengths_path):
        file.write(block.tobytes())
    _write_offsets(file, sentence_lengths_path, dtype.itemsize)
    _write_offsets(file, document_sizes_path, 1)
    file.write(struct.pack("<q", sentence_count))


def _write_offsets(file: BinaryIO, counts_path: Path, scale: int) -> None:
    """Write the exclusive prefix sums of the values in `counts_path`, multiplied by `scale`."""
    total = 0
    for block in _read_blocks(counts_path):
        ends = total + block.cumsum(dtype=np.int64)
        file.write(((ends - block) * scale).tobytes())
        total = int(ends[-1])


def _read_blocks(path: Path) -> Iterator[NDArray[np.int32]]:
    with path.open("rb") as file:
        while block := file.read(4 * _BLOCK_SIZE):
            yield np.frombuffer(block, np.int32)


def _map_file(path: Path) -> memoryview:
    try:
        with path.open("rb") as file:
            if path.stat().st_size == 0:
                return memoryview(b"")
            return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ, **_MMAP_OPTIONS))
    except OSError as error:
        advice = _ADVICE_BY_ERRNO.get(error.errno or 0, "Check the file and its permissions")
        raise UserError(f"Cannot open {path}: {error.strerror}. {advice}.") from None
