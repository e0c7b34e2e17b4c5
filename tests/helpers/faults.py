"""File corruption for the integrity tests."""

import os


def flip_bit(path, bit_index):
    """Invert one bit of `path` and keep its modification time, as a storage fault does."""
    status = path.stat()
    content = bytearray(path.read_bytes())
    content[bit_index // 8] ^= 1 << bit_index % 8
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
