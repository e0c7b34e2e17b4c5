"""The cache directory, and the fingerprints by which caches and jobs recognize files."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path

from megatron_ext.utils.json_values import to_json_value

_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".json", ".model", ".txt")


def get_cache_directory(override: Path | None) -> Path:
    """Return `override` if it is set, and otherwise this package's XDG cache directory."""
    cache_root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return override or Path(cache_root) / "megatron_ext"


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 hash of JSON values, paths and dataclasses."""
    return hashlib.sha256(json.dumps(values, default=_to_hashable).encode()).hexdigest()[:16]


def _to_hashable(value: object) -> object:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    return to_json_value(value)


def fingerprint_file(path: Path) -> tuple[str, int, int]:
    """Return the resolved path, size and modification time of `path`, for change detection."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def hash_file(path: Path) -> str:
    """Return the SHA-256 hash of the content of `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint_model_files(model: str | Path) -> str:
    """Hash a model's name and, for a local model, the `fingerprint_file` of each of its files."""
    path = Path(model)
    if not path.exists():
        return compute_digest(model)
    paths = [path] if path.is_file() else sorted(path.rglob("[!.]*"))
    model_paths = (path for path in paths if path.suffix in _MODEL_SUFFIXES and path.is_file())
    return compute_digest([fingerprint_file(path) for path in model_paths])


def append_suffix(prefix: Path, suffix: str) -> Path:
    """Append `suffix` to `prefix`. Unlike `with_suffix`, this keeps an existing suffix."""
    return Path(f"{prefix}{suffix}")
