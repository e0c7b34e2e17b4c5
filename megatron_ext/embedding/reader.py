"""Reading a complete embedding directory as one array."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from megatron_ext.embedding.blocks import format_block_name, parse_metadata
from megatron_ext.embedding.hdf5 import CorruptFileError, open_hdf5
from megatron_ext.embedding.schema import (
    FORMAT_VERSION_ATTRIBUTE,
    IDS_DATASET,
    INDEX_FILE_NAME,
    INTEGER_IDS_DATASET,
    VECTORS_DATASET,
    BlockMetadata,
    IndexMetadata,
)
from megatron_ext.utils.errors import UserError


class Embeddings:
    """A lazy array over the blocks of an embedding directory.

    Index it with an integer, a slice or a list of integers; only those rows are read. Reading
    from a missing, corrupt or replaced block raises `UserError`.

    Args:
        directory: The --output of dump-embeddings, or its embeddings.h5.
        column: "data" for the vectors, or "ids".
        restores_integers: Whether an id that was an integer in the input is an `int`, not text.
            It has no effect if any block has format 1, so that the ids' types are consistent.
    """

    def __init__(
        self,
        directory: str | Path,
        column: str = VECTORS_DATASET,
        *,
        restores_integers: bool = False,
    ) -> None:
        path = Path(directory)
        self.directory = path.parent if path.name == INDEX_FILE_NAME and path.is_file() else path
        self._restores_integers = restores_integers and column == IDS_DATASET
        self.column = column
        index_path = self.directory / INDEX_FILE_NAME
        stored = None
        with suppress(OSError, CorruptFileError), open_hdf5(index_path) as file:
            if column not in file:
                raise UserError(
                    f"{directory} has no {column!r} dataset. To store ids, run dump-embeddings "
                    "with --id-key."
                )
            self.shape = file[column].shape
            self.dtype = file[column].dtype
            self.has_ids = IDS_DATASET in file
            stored = parse_metadata(file)
        if stored is None:
            raise UserError(
                f"{directory} has no valid {INDEX_FILE_NAME}. Run dump-embeddings to complete it."
            )
        self._index = IndexMetadata.from_json(stored)
        self._blocks = list(self._index.texts_digests)
        self._block_stops = np.array([rows.stop for rows in self._blocks])

    @property
    def settings(self) -> dict[str, Any]:
        """The model's digests and the flags that the vectors were computed with."""
        return self._index.settings

    @property
    def texts_digests(self) -> dict[range, str]:
        """The digest of each block's texts and ids, keyed by its rows."""
        return self._index.texts_digests

    @property
    def model_name(self) -> str:
        """The model that computed the vectors: a hub name or a path."""
        if self._index.origin:
            return self._index.origin.model_name
        if not self._blocks:
            raise UserError(f"{self.directory} has no vectors.")
        with self._open_block(self._blocks[0]) as (_, block):
            return block.model_name

    @property
    def inputs(self) -> dict[str, Any] | None:
        """The serialized `DumpConfig`, or None if the directory does not record its inputs."""
        return self._index.origin.inputs if self._index.origin else None

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, key: Any) -> Any:
        rows = np.arange(*key.indices(len(self))) if isinstance(key, slice) else np.asarray(key)
        if isinstance(key, tuple) or (rows.size and rows.dtype.kind not in "iu"):
            raise TypeError("The index must be an integer, a slice or a list of integers.")
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"Row index out of range: {self.directory} has {len(self)} rows.")
        nonnegative_rows = rows.astype(np.int64) % max(len(self), 1)
        unique_rows, inverse_indices = np.unique(nonnegative_rows, return_inverse=True)
        values = np.empty((len(unique_rows), *self.shape[1:]), self.dtype)
        block_indices = self._block_stops.searchsorted(unique_rows, "right")
        for block_index in np.unique(block_indices):
            is_in_block = block_indices == block_index
            block_rows = self._blocks[block_index]
            values[is_in_block] = self._read_rows(block_rows, unique_rows[is_in_block])
        return values[inverse_indices.reshape(rows.shape)]

    def _read_rows(self, block_rows: range, rows: np.ndarray) -> np.ndarray:
        """Read the sorted, unique corpus `rows` from the block that holds `block_rows`."""
        with self._open_block(block_rows) as (file, _):
            dataset = file[self.column]
            if self.column == IDS_DATASET:
                dataset = dataset.asstr()
            local_rows: Any = rows - block_rows.start
            if local_rows[-1] - local_rows[0] < len(rows):  # contiguous
                local_rows = np.s_[local_rows[0] : local_rows[-1] + 1]
            values = dataset[local_rows]
            if self._restores_integers and INTEGER_IDS_DATASET in file and self._has_id_types:
                is_integer = file[INTEGER_IDS_DATASET][local_rows]
                values[is_integer] = np.array(list(map(int, values[is_integer])), object)
            return values

    @cached_property
    def _has_id_types(self) -> bool:
        """Whether every block marks its integer ids. A resumed job keeps blocks of format 1."""
        for block_rows in self._blocks:
            with self._open_block(block_rows) as (file, _):
                if file.attrs.get(FORMAT_VERSION_ATTRIBUTE, 1) == 1:
                    return False
        return True

    @contextmanager
    def _open_block(self, block_rows: range) -> Iterator[tuple[h5py.File, BlockMetadata]]:
        path = self.directory / format_block_name(block_rows, len(self))
        try:
            with open_hdf5(path) as file:
                stored = parse_metadata(file)
                block = BlockMetadata.from_json(stored) if stored else None
                expected = (self.texts_digests[block_rows], self.settings)
                if not block or (block.texts_digest, block.settings) != expected:
                    raise UserError(f"{path} was replaced. Run dump-embeddings again.")
                yield file, block
        except FileNotFoundError:
            raise UserError(f"{path} is missing. Run dump-embeddings again.") from None
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        except CorruptFileError as error:
            raise UserError(f"{error}. Run dump-embeddings again.") from None
