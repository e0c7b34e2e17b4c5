"""The native format: one safetensors file per rank, the tokenizer, and a JSON manifest."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.checkpoint import schema
from megatron_ext.checkpoint.architecture import Architecture
from megatron_ext.checkpoint.lazy_tensor import (
    LazyTensor,
    MappedFiles,
    Shape,
    TensorChunk,
    report_read_errors,
    split_row_range,
)
from megatron_ext.checkpoint.source import ModelSource, RunState
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UnreadableFileError, UserError
from megatron_ext.utils.files import flush_to_disk

MANIFEST = "checkpoint.json"
# The prefixes of the stored tensor names.
MODEL_PREFIX = "model."
OPTIMIZER_PREFIX = "optimizer."
_TOKENIZER_DIRECTORY = "tokenizer"


@dataclass(frozen=True)
class TensorShard:
    """The shard of a tensor that one rank writes."""

    values: Tensor  # Contiguous, in host memory.
    offset: Shape  # The index of its first element in the unsharded tensor.
    global_shape: Shape


@dataclass(frozen=True, kw_only=True)
class ChunkEntry:
    """The manifest's description of one stored shard."""

    tensor_name: str
    file_name: str
    dtype_name: str
    global_shape: Sequence[int]
    offset: Sequence[int]
    shape: Sequence[int]
    # One CRC-32 per block of rows, so that a rank verifies little more than the rows it reads.
    rows_per_checksum: int
    checksums: list[int]


@dataclass(frozen=True, kw_only=True)
class _Manifest:
    architecture: Architecture
    run_state: Mapping[str, Any] | None
    tokenizer_digests: dict[str, str]  # SHA-256 by file name.
    file_sizes: dict[str, int]
    chunks: Sequence[ChunkEntry]


def write_shards(directory: Path, rank: int, parts: Mapping[str, TensorShard]) -> list[ChunkEntry]:
    """Write the safetensors file of `rank` with `parts`, by tensor name, and return its entries."""
    path = directory / f"rank_{rank:05d}.safetensors"
    save_tensors({name: part.values for name, part in parts.items()}, path)
    entries = []
    for name, part in parts.items():
        shape = tuple(part.values.shape)
        blocks = split_row_range(range(shape[0]), shape)
        entries.append(
            ChunkEntry(
                tensor_name=name,
                file_name=path.name,
                dtype_name=str(part.values.dtype).removeprefix("torch."),
                global_shape=part.global_shape,
                offset=part.offset,
                shape=shape,
                rows_per_checksum=len(blocks[0]),
                checksums=[_compute_crc32(part.values[rows.start : rows.stop]) for rows in blocks],
            )
        )
    return entries


def write_manifest(
    directory: Path,
    chunks: Sequence[ChunkEntry],
    architecture: Architecture,
    tokenizer: Tokenizer | None,
    run_state: Mapping[str, Any] | None,
) -> None:
    """Write the tokenizer and the manifest, after every rank has called `write_shards`.

    Args:
        directory: The checkpoint's directory.
        chunks: The entries that `write_shards` returned on all ranks.
        architecture: The model's class, config and metadata.
        tokenizer: The tokenizer to store, or None on the server of a split run.
        run_state: The `progress` and `settings` of a `RunState`, or None to store only a model.
    """
    if tokenizer:
        tokenizer.save(directory / _TOKENIZER_DIRECTORY)
    file_names = {chunk.file_name for chunk in chunks}
    manifest = _Manifest(
        architecture=architecture,
        run_state=run_state,
        tokenizer_digests={
            path.name: _compute_sha256(path.read_bytes())
            for path in directory.glob(f"{_TOKENIZER_DIRECTORY}/*")
        },
        file_sizes={name: (directory / name).stat().st_size for name in file_names},
        chunks=chunks,
    )
    record = {schema.VERSION_KEY: schema.FORMAT_VERSION, **_encode_manifest(manifest)}
    text = json.dumps({schema.DIGEST_KEY: _compute_record_digest(record), **record})
    (directory / MANIFEST).write_text(text)
    flush_to_disk(directory / MANIFEST)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file with its directory's permissions, and flush it to disk."""
    save_file(tensors, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors creates it with mode 0o600.
    flush_to_disk(path)


def open_native(directory: Path) -> ModelSource:
    """Open one `iter_*` directory. Tensor checksums are verified later, as rows are read."""
    manifest = _read_manifest(directory / MANIFEST)
    for name, size in manifest.file_sizes.items():
        if not (directory / name).is_file() or (directory / name).stat().st_size != size:
            raise _create_corruption_error(directory, name)
    for name, digest in manifest.tokenizer_digests.items():
        path = directory / _TOKENIZER_DIRECTORY / name
        if not path.is_file() or _compute_sha256(path.read_bytes()) != digest:
            raise _create_corruption_error(directory, f"{_TOKENIZER_DIRECTORY}/{name}")

    tensors = _open_tensors(directory, manifest.chunks)
    run = None
    if manifest.run_state:
        run = RunState(**manifest.run_state, optimizer=_select_by_prefix(tensors, OPTIMIZER_PREFIX))
    return ModelSource(
        name=str(directory),
        architecture=manifest.architecture,
        weights=_select_by_prefix(tensors, MODEL_PREFIX),
        open_tokenizer=partial(Tokenizer.open, directory / _TOKENIZER_DIRECTORY, is_stored=True),
        run=run,
        has_native_names=True,
    )


def _encode_manifest(manifest: _Manifest) -> dict[str, Any]:
    values = schema.get_field_values(manifest)
    values["architecture"] = manifest.architecture.to_json()
    values["chunks"] = [
        schema.encode_record(schema.get_field_values(chunk), schema.CHUNK_KEYS)
        for chunk in manifest.chunks
    ]
    if manifest.run_state:
        values["run_state"] = schema.encode_record(manifest.run_state, schema.RUN_STATE_KEYS)
    return schema.encode_record(values, schema.MANIFEST_KEYS)


def _decode_manifest(record: dict[str, Any]) -> _Manifest:
    values = schema.decode_record(record, schema.MANIFEST_KEYS)
    values["architecture"] = Architecture.from_json(values["architecture"])
    values["chunks"] = [
        ChunkEntry(**schema.decode_record(chunk, schema.CHUNK_KEYS)) for chunk in values["chunks"]
    ]
    if values["run_state"]:
        values["run_state"] = schema.decode_record(values["run_state"], schema.RUN_STATE_KEYS)
    return _Manifest(**values)


def _read_manifest(path: Path) -> _Manifest:
    try:
        record = dict(json.loads(path.read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        raise _create_corruption_error(path.parent, path.name) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    # Check the version first, because a later format may compute the digest differently.
    version = record.get(schema.VERSION_KEY)
    if isinstance(version, int) and version > schema.FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this release reads formats 1 to "
            f"{schema.FORMAT_VERSION}. Upgrade megatron_ext."
        )
    if record.pop(schema.DIGEST_KEY, None) != _compute_record_digest(record):
        raise _create_corruption_error(path.parent, path.name)
    version = record.pop(schema.VERSION_KEY)
    try:
        return _decode_manifest(schema.migrate_manifest(record, version))
    except schema.UnknownKeyError as error:
        raise UserError(
            f"{path} was written by a newer release: it has the unknown key {error}. Upgrade "
            "megatron_ext."
        ) from None


def _open_tensors(directory: Path, entries: Iterable[ChunkEntry]) -> dict[str, LazyTensor]:
    files = MappedFiles(lambda path: safe_open(path, "pt").get_tensor)

    def read_verified_rows(entry: ChunkEntry, dtype: torch.dtype, rows: slice) -> Tensor:
        path = directory / entry.file_name
        block_size = entry.rows_per_checksum
        blocks = slice(rows.start // block_size, -(-rows.stop // block_size))
        first_row = blocks.start * block_size
        with report_read_errors(path):
            block_rows = slice(first_row, blocks.stop * block_size)
            values = files.read_rows(path, entry.tensor_name, block_rows)
            checksums = [_compute_crc32(block) for block in values.split(block_size)]
        actual = (checksums, values.dtype, list(values.shape[1:]))
        if actual != (entry.checksums[blocks], dtype, list(entry.shape[1:])):
            raise _create_corruption_error(directory, entry.file_name)
        return values[rows.start - first_row : rows.stop - first_row]

    chunks: dict[str, list[TensorChunk]] = {}
    tensors = {}
    for entry in entries:
        name = entry.tensor_name
        dtype = getattr(torch, entry.dtype_name)
        read_rows = partial(read_verified_rows, entry, dtype)
        chunk = TensorChunk(tuple(entry.offset), tuple(entry.shape), read_rows)
        chunks.setdefault(name, []).append(chunk)
        tensors[name] = LazyTensor(tuple(entry.global_shape), dtype, chunks[name])
    return tensors


def _select_by_prefix(tensors: Mapping[str, LazyTensor], prefix: str) -> dict[str, LazyTensor]:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _create_corruption_error(directory: Path, file_name: str) -> UnreadableFileError:
    return UnreadableFileError(
        f"{directory / file_name} is missing, truncated or corrupt. Restore it from a backup, or "
        f"move {directory.name} away to use the previous checkpoint."
    )


def _compute_crc32(values: Tensor) -> int:
    return zlib.crc32(values.view(torch.uint8).numpy().data)


def _compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _compute_record_digest(record: dict[str, Any]) -> str:
    return _compute_sha256(json.dumps(record, sort_keys=True).encode())
