"""Dropout masks that cost one multiplication per element, where Philox costs dozens.

Each row index and column index is hashed to an odd number. An element is kept if the two hashes,
multiplied modulo 2^32, reach the threshold. This is multiply-shift hashing, whose values are nearly
pairwise independent.
"""

# mypy: ignore-errors
import triton
import triton.language as tl


@triton.jit
def _mix_bits(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def derive_dropout_key(Seed, matrix_index, DROPOUT_THRESHOLD: tl.constexpr):
    """Return the hash key for matrix `matrix_index` among those that share `Seed`."""
    key = tl.full([], 0, tl.uint32)
    if DROPOUT_THRESHOLD > 0:
        seed = tl.load(Seed)
        key = _mix_bits(
            _mix_bits(_mix_bits(seed.to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
            + tl.cast(matrix_index, tl.uint32)
        )
    return key


@triton.jit
def is_kept(key, rows, columns, DROPOUT_THRESHOLD: tl.constexpr):
    """Return the dropout keep mask at the broadcast indices `rows` and `columns`."""
    row_hashes = rows.to(tl.uint32) * 0x9E3779B1 + key
    column_hashes = columns.to(tl.uint32) * 0x7FEB352D + _mix_bits(key)
    element_hashes = ((row_hashes ^ (row_hashes >> 15)) | 1) * (
        (column_hashes ^ (column_hashes >> 15)) | 1
    )
    return element_hashes.to(tl.int32) >= (DROPOUT_THRESHOLD - 32768) * 65536
