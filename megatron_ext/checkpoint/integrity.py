"""Verifies a native checkpoint against its checksums, without loading it."""

from pathlib import Path

from megatron_ext.checkpoint.formats.native import open_native
from megatron_ext.checkpoint.lazy_tensor import split_row_range
from megatron_ext.utils.errors import UnreadableFileError


def find_corruption(checkpoint: Path, part_index: int = 0, part_count: int = 1) -> str | None:
    """Return a sentence that names a corrupt file of `checkpoint`, or None if it is intact.

    Args:
        checkpoint: A native `iter_*` directory.
        part_index: The part of the tensor data to verify, so that ranks can divide the reading.
        part_count: The number of parts.
    """
    try:
        source = open_native(checkpoint)
        tensors = [*source.weights.values(), *(source.run.optimizer.values() if source.run else ())]
        blocks = [
            (chunk, rows)
            for tensor in tensors
            for chunk in tensor.chunks
            for rows in split_row_range(range(chunk.shape[0]), chunk.shape)
        ]
        for chunk, rows in blocks[part_index::part_count]:
            chunk.read_rows(slice(rows.start, rows.stop))
    except UnreadableFileError as error:
        return str(error).partition(" Restore it")[0]  # the fix does not apply to a fallback
    return None
