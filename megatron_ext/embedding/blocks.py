"""The block files and the index file of an output directory."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from megatron_ext.embedding.corpus import IntegerId
from megatron_ext.embedding.hdf5 import CorruptFileError, create_hdf5, open_hdf5
from megatron_ext.embedding.schema import (
    IDS_DATASET,
    INDEX_FILE_NAME,
    INTEGER_IDS_DATASET,
    METADATA_ATTRIBUTE,
    OVERLONG_COUNT_ATTRIBUTE,
    VECTORS_DATASET,
    BlockMetadata,
    IndexMetadata,
    get_stored_rows,
)
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_BLOCK_NAME_PATTERN = re.compile(r"\d+-\d+\.hdf5")
# HDF5 keeps every source of a virtual dataset open, and silently fills the rows of one that it
# cannot open. An index of many blocks therefore holds a copy, if that is cheap or necessary.
_MAX_VIRTUAL_BLOCKS = 200  # below macOS's default limit of 256 open files
_MAX_VIRTUAL_BLOCKS_IF_SMALL = 8
_SMALL_INDEX_BYTES = 2**30
_COPIED_ROW_COUNT = 4096  # rows that are copied at a time


def format_block_name(rows: range, row_count: int) -> str:
    """Return the file name of the block with `rows`, in a corpus of `row_count` rows."""
    # Retro pads to ceil(log10(row_count)) + 1 digits.
    digit_count = len(str(row_count - 1)) + 1 if row_count > 1 else 1
    return f"{rows.start:0{digit_count}}-{rows.stop:0{digit_count}}.hdf5"


def list_block_paths(directory: Path) -> list[Path]:
    """Return the sorted paths in `directory` that are named like blocks."""
    paths = directory.glob("*.hdf5")
    return sorted(path for path in paths if _BLOCK_NAME_PATTERN.fullmatch(path.name))


def read_metadata(path: Path) -> dict[str, Any] | None:
    """Return the stored metadata of a block or index file, or None if another program wrote it.

    Raises:
        CorruptFileError: The file is unreadable, or its row count differs from its metadata.
    """
    with open_hdf5(path) as file:
        return parse_metadata(file)


def parse_metadata(file: h5py.File) -> dict[str, Any] | None:
    """Return the result of `read_metadata` for a file that `open_hdf5` has opened."""
    if METADATA_ATTRIBUTE not in file.attrs:
        return None
    stored = json.loads(file.attrs[METADATA_ATTRIBUTE])
    if len(file[VECTORS_DATASET]) != len(get_stored_rows(stored)):
        raise ValueError("its row count differs from its metadata")
    return stored


def is_intact(path: Path) -> bool:
    """Return whether all of `path` matches its checksums. A file of format 1 has none."""
    try:
        with open_hdf5(path, verifies_all=True):
            return True
    except FileNotFoundError, CorruptFileError:
        return False


def write_block_metadata(file: h5py.File, metadata: BlockMetadata) -> None:
    """Store `metadata` in the attributes of an open block file."""
    file.attrs[METADATA_ATTRIBUTE] = json.dumps(metadata.to_json())
    file.attrs[OVERLONG_COUNT_ATTRIBUTE] = metadata.overlong_count


def write_ids(file: h5py.File, rows: slice, ids: Sequence[str]) -> None:
    """Store `ids` as text in the `rows` of an open block file, and mark those that are integers."""
    file[IDS_DATASET][rows] = list(map(str, ids))
    is_integer = [isinstance(text_id, IntegerId) for text_id in ids]
    if any(is_integer):
        file.require_dataset(INTEGER_IDS_DATASET, file[IDS_DATASET].shape, bool)[rows] = is_integer


def write_index(
    directory: Path,
    metadata: IndexMetadata,
    overlong_count: int,
    dimension: int,
    dtype: str,
    has_ids: bool,
) -> None:
    """Write the index file, whose datasets concatenate all blocks.

    A virtual dataset refers to the blocks by relative path, so the directory can be moved.

    Args:
        directory: The output directory.
        metadata: The index's metadata, which lists the blocks.
        overlong_count: The number of texts that are longer than --seq-length.
        dimension: The embedding dimension.
        dtype: The dtype of the stored vectors.
        has_ids: Whether the blocks have an ids dataset.
    """
    row_count = sum(map(len, metadata.texts_digests))
    paths = {
        rows: directory / format_block_name(rows, row_count) for rows in metadata.texts_digests
    }
    layouts = {VECTORS_DATASET: h5py.VirtualLayout((row_count, dimension), dtype)}
    if has_ids:
        layouts[IDS_DATASET] = h5py.VirtualLayout((row_count,), h5py.string_dtype())
    is_copy = _should_copy_blocks(directory, list(paths.values()))
    with create_hdf5(directory / INDEX_FILE_NAME) as file:
        for name, layout in layouts.items():
            if is_copy:
                _copy_blocks(paths, name, file.create_dataset(name, layout.shape, layout.dtype))
                continue
            for rows, path in paths.items():
                shape = (len(rows), *layout.shape[1:])
                layout[rows.start : rows.stop] = h5py.VirtualSource(path.name, name, shape)
            # HDF5 returns the fill value for a missing block; zeros would be valid vectors.
            file.create_virtual_dataset(name, layout, np.nan if name == VECTORS_DATASET else None)
        file.attrs[METADATA_ATTRIBUTE] = json.dumps(metadata.to_json())
        file.attrs[OVERLONG_COUNT_ATTRIBUTE] = overlong_count


def _should_copy_blocks(directory: Path, paths: Sequence[Path]) -> bool:
    byte_count = sum(path.stat().st_size for path in paths)
    is_small = byte_count <= _SMALL_INDEX_BYTES
    if len(paths) <= (_MAX_VIRTUAL_BLOCKS_IF_SMALL if is_small else _MAX_VIRTUAL_BLOCKS):
        return False
    if 2 * byte_count <= shutil.disk_usage(directory).free:
        return True
    logger.warning(
        f"there is too little disk space to copy the {len(paths):,} blocks into {INDEX_FILE_NAME}. "
        "h5py needs one open file per block, and returns NaN beyond `ulimit -n`. Raise that limit, "
        "or read with megatron_ext.embedding.Embeddings."
    )
    return False


def _copy_blocks(paths: dict[range, Path], name: str, destination: h5py.Dataset) -> None:
    for rows, path in paths.items():
        with open_hdf5(path) as block:
            for start in range(0, len(rows), _COPIED_ROW_COUNT):
                values = block[name][start : start + _COPIED_ROW_COUNT]
                destination[rows.start + start : rows.start + start + len(values)] = values
