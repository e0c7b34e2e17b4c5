"""Tensors stored in files, possibly in chunks, of which any region can be read separately."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from megatron_ext.utils.errors import UnreadableFileError, UserError

Region = tuple[slice, ...]
Shape = tuple[int, ...]

_BLOCK_ELEMENT_COUNT = 2**20  # Elements copied at a time.
_MAX_MAPPED_BYTES = 2**24  # Bytes read before the files are mapped again.


@dataclass(frozen=True)
class TensorChunk:
    """A rectangular block of a stored tensor."""

    offset: Shape  # The index of its first element in the entire tensor.
    shape: Shape
    read_rows: Callable[[slice], Tensor]  # Takes row indices relative to the chunk.


@dataclass(frozen=True)
class LazyTensor:
    """A stored tensor whose chunks are read on demand. Elements outside `shape` are ignored."""

    shape: Shape
    dtype: torch.dtype
    chunks: Sequence[TensorChunk]

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> LazyTensor:
        """Wrap a tensor that is already in memory."""
        shape = tuple(tensor.shape)
        return cls(shape, tensor.dtype, [TensorChunk((0,) * len(shape), shape, tensor.__getitem__)])

    @classmethod
    def concatenate(cls, tensors: Sequence[LazyTensor], dim: int) -> LazyTensor:
        """Concatenate `tensors` along `dim`, without reading them."""
        chunks: list[TensorChunk] = []
        size = 0
        for tensor in tensors:
            chunks += tensor._shift_chunks(dim, size)
            size += tensor.shape[dim]
        return cls(_replace_item(tensors[0].shape, dim, size), tensors[0].dtype, chunks)

    def slice_rows(self, start: int, stop: int) -> LazyTensor:
        """Return the rows `start:stop`, without reading them."""
        shape = _replace_item(self.shape, 0, stop - start)
        return LazyTensor(shape, self.dtype, self._shift_chunks(0, -start))

    def read(self) -> Tensor:
        """Read the entire tensor into host memory."""
        tensor = torch.empty(self.shape, dtype=self.dtype)
        self.read_into(tensor, tuple(slice(0, size) for size in self.shape))
        return tensor

    def read_into(self, out: Tensor, region: Region) -> None:
        """Copy `region` of the tensor into `out`, which may have any device and dtype."""
        region_offset = [span.start for span in region]
        copied_count = 0
        for chunk in self.chunks:
            overlap = [
                range(max(span.start, start), min(span.stop, start + size))
                for span, start, size in zip(region, chunk.offset, chunk.shape, strict=True)
            ]
            if not all(overlap):
                continue
            for rows in split_row_range(overlap[0], chunk.shape):
                block = [rows, *overlap[1:]]
                chunk_rows, *chunk_columns = _to_relative_region(block, chunk.offset)
                values = chunk.read_rows(chunk_rows)[:, *chunk_columns]
                out[_to_relative_region(block, region_offset)].copy_(values)
                copied_count += values.numel()
        if copied_count != out.numel():
            raise UserError("The checkpoint lacks a shard of a tensor. Recopy all its files.")

    def _shift_chunks(self, dim: int, distance: int) -> list[TensorChunk]:
        return [
            replace(chunk, offset=_replace_item(chunk.offset, dim, chunk.offset[dim] + distance))
            for chunk in self.chunks
        ]


@dataclass(frozen=True)
class InterleavedTensor(LazyTensor):
    """A tensor whose rows are groups of `group_size` rows from each of `parts`, round-robin."""

    parts: Sequence[LazyTensor]
    group_size: int

    @classmethod
    def from_parts(cls, parts: Sequence[LazyTensor], group_size: int) -> InterleavedTensor:
        """Interleave `parts`, which have equal shapes."""
        shape = _replace_item(parts[0].shape, 0, sum(part.shape[0] for part in parts))
        return cls(shape, parts[0].dtype, (), parts, group_size)

    def read_into(self, out: Tensor, region: Region) -> None:
        # A data-parallel shard may start and end at any row, so read the enclosing periods.
        rows = region[0]
        period = self.group_size * len(self.parts)
        first_period = rows.start // period
        stop_period = -(-rows.stop // period)
        part_rows = slice(first_period * self.group_size, stop_period * self.group_size)
        shape = (len(self.parts), part_rows.stop - part_rows.start, *out.shape[1:])
        stacked = torch.empty(shape, dtype=out.dtype)
        for part, values in zip(self.parts, stacked, strict=True):
            part.read_into(values, (part_rows, *region[1:]))
        groups = stacked.unflatten(1, (stop_period - first_period, self.group_size))
        interleaved = groups.transpose(0, 1).flatten(0, 2)
        first_row = first_period * period
        out.copy_(interleaved[rows.start - first_row : rows.stop - first_row])


class MappedFiles:
    """Memory-mapped tensor files.

    Pages read through a mapping count toward the process's resident memory, so the files are
    mapped again after every `_MAX_MAPPED_BYTES`.

    Args:
        open_file: Maps a file, and returns a function that gets its tensors by key.
    """

    def __init__(self, open_file: Callable[[Path], Callable[[str], Tensor]]) -> None:
        self._open_file = open_file
        self._mappings: dict[Path, Callable[[str], Tensor]] = {}
        self._bytes_read = 0

    def open_tensor(self, path: Path, key: str) -> LazyTensor:
        """Return the tensor `key` of the file `path`, without reading its values."""
        tensor = self._map_tensor(path, key)
        shape = tuple(tensor.shape)
        chunk = TensorChunk((0,) * len(shape), shape, lambda rows: self.read_rows(path, key, rows))
        return LazyTensor(shape, tensor.dtype, [chunk])

    def read_rows(self, path: Path, key: str, rows: slice) -> Tensor:
        """Return a mapped view of `rows` of the tensor `key` in the file `path`."""
        values = self._map_tensor(path, key)[rows]
        self._bytes_read += values.nbytes
        if self._bytes_read > _MAX_MAPPED_BYTES:
            self._mappings = {}
            self._bytes_read = 0
        return values

    def _map_tensor(self, path: Path, key: str) -> Tensor:
        with report_read_errors(path):
            if path not in self._mappings:
                self._mappings[path] = self._open_file(path)
            return self._mappings[path](key)


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception to an `UnreadableFileError` that names `path`.

    Parsers raise exceptions of many types for a corrupt file, and seldom name the file.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise UnreadableFileError(
            f"Cannot read {path}: {reason}. Restore it from a backup."
        ) from None


def split_row_range(rows: range, shape: Shape) -> list[range]:
    """Split `rows` of a tensor of `shape` into blocks of about `_BLOCK_ELEMENT_COUNT` elements."""
    step = max(1, _BLOCK_ELEMENT_COUNT // max(1, math.prod(shape[1:])))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def fingerprint_weights(weights: Mapping[str, LazyTensor]) -> str:
    """Return a SHA-256 digest of each weight's name, shape and first rows."""
    digest = hashlib.sha256()
    for name, weight in sorted(weights.items()):
        row_count = min(weight.shape[0], 4 if weight.shape[1:] else 1024)
        first_rows = torch.empty(row_count, *weight.shape[1:])
        weight.read_into(first_rows, tuple(slice(0, size) for size in first_rows.shape))
        digest.update(f"{name}{weight.shape}".encode() + first_rows.numpy().tobytes())
    return digest.hexdigest()


def _to_relative_region(spans: Sequence[range], offset: Sequence[int]) -> Region:
    return tuple(
        slice(span.start - start, span.stop - start)
        for span, start in zip(spans, offset, strict=True)
    )


def _replace_item(values: Shape, index: int, value: int) -> Shape:
    return (*values[:index], value, *values[index + 1 :])
