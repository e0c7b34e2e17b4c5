"""Seeds derived from descriptive keys, so that no random generator state has to be stored."""

import hashlib


def derive_seed(*key: int | str) -> int:
    """Hash `key` to a 62-bit seed, to which small offsets can be added without int64 overflow."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2
