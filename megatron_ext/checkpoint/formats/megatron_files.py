"""Readers for Megatron-LM's `torch` and `torch_dist` formats, which return unsharded tensors."""

import re
from collections import defaultdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_ext.checkpoint.formats.pickles import (
    create_torch_file_loader,
    flatten_tensors,
    load_pickle,
    load_torch_file,
    load_torch_record,
)
from megatron_ext.checkpoint.lazy_tensor import (
    LazyTensor,
    MappedFiles,
    Shape,
    TensorChunk,
    report_read_errors,
)
from megatron_ext.utils.errors import UserError

_RANK_FILE = "model_optim_rng.pt"
_COMMON_STATE_KEY = "common_state/shard_0_1"
# The tensors that tensor parallelism shards along dimension 0, and along dimension 1.
_SHARDED_BY_ROW = re.compile(
    r"word_embeddings|output_layer|lm_head\.bias|(query_key_value|h_to_4h|qkv|fc1)\.(weight|bias)"
)
_SHARDED_BY_COLUMN = re.compile(r"(attention\.dense|4h_to_h|linear_proj|fc2)\.weight")
_LAYER_INDEX = re.compile(r"(?<=\.layers\.)\d+")


def is_megatron_checkpoint(directory: Path) -> bool:
    """Return whether `directory` is one iteration's checkpoint in either Megatron-LM format."""
    return any(directory.glob("mp_rank_*")) or any(
        (directory / name).exists() for name in ("common.pt", ".metadata")
    )


def read_megatron(directory: Path) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Return the state common to all ranks, such as `args` and `iteration`, and the weights."""
    if any(directory.glob("mp_rank_*")):
        return _read_rank_files(directory)
    with report_read_errors(directory / ".metadata"), (directory / ".metadata").open("rb") as file:
        metadata = load_pickle(file)
        return _read_common_state(directory, metadata), _read_torch_dist(directory, metadata)


def _read_common_state(directory: Path, metadata: Any) -> dict[str, Any]:
    """Read `common.pt`, or the entry of `metadata` that megatron-core 0.21 writes instead."""
    entries = {index.fqn: entry for index, entry in metadata.storage_data.items()}
    if (directory / "common.pt").exists() or _COMMON_STATE_KEY not in entries:
        return load_torch_file(directory / "common.pt")
    entry = entries[_COMMON_STATE_KEY]
    (common_state,) = load_torch_record(directory / entry.relative_path, entry.offset, entry.length)
    return common_state


def _read_rank_files(directory: Path) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    """Read the `torch` format: `mp_rank_<tensor rank>[_<pipeline rank>]/model_optim_rng.pt`."""
    coordinates = [path.name.split("_")[2:] for path in directory.glob("mp_rank_*")]
    is_pipelined = any(len(ranks) > 1 for ranks in coordinates)

    def get_rank_file(tensor_rank: int, pipeline_rank: int) -> Path:
        suffix = f"_{pipeline_rank:03d}" if is_pipelined else ""
        return directory / f"mp_rank_{tensor_rank:02d}{suffix}" / _RANK_FILE

    first_state = load_torch_file(get_rank_file(0, 0))
    # With an interleaved schedule, each virtual stage has its own key: model0, model1...
    prefixes = [f"model{i}." for i in range(len(first_state)) if f"model{i}" in first_state]
    args = first_state.get("args")
    tensor_size = getattr(args, "tensor_model_parallel_size", 1)
    pipeline_size = getattr(args, "pipeline_model_parallel_size", 1)
    with report_read_errors(directory):
        tensor_size = max(tensor_size, *(int(ranks[0]) + 1 for ranks in coordinates))
        if is_pipelined:
            pipeline_size = max(pipeline_size, *(int(ranks[1]) + 1 for ranks in coordinates))

    load_file = create_torch_file_loader()
    files = MappedFiles(lambda path: load_file(path).__getitem__)
    keys_by_rank = [list(load_file(get_rank_file(0, rank))) for rank in range(pipeline_size)]
    tensors = {}
    layer_offset = 0
    # Virtual stages are assigned to pipeline ranks round-robin. Each numbers its layers from 0.
    for prefix, pipeline_rank in product(prefixes or ["model."], range(pipeline_size)):
        local_layers = set()
        for key in keys_by_rank[pipeline_rank]:
            if not key.startswith(prefix):
                continue
            name = key.removeprefix(prefix)
            if match := _LAYER_INDEX.search(name):
                local_layers.add(match[0])
                name = _LAYER_INDEX.sub(str(layer_offset + int(match[0])), name)
            dim = 1 if _SHARDED_BY_COLUMN.search(name) else 0
            shard_count = tensor_size if dim or _SHARDED_BY_ROW.search(name) else 1
            shards = [
                files.open_tensor(get_rank_file(rank, pipeline_rank), key)
                for rank in range(shard_count)
            ]
            tensors[name] = LazyTensor.concatenate(shards, dim)
        layer_offset += len(local_layers)
    common_state = {
        key: value for key, value in first_state.items() if not flatten_tensors({key: value})
    }
    return common_state, tensors


def _read_torch_dist(directory: Path, metadata: Any) -> dict[str, LazyTensor]:
    locations = {
        (index.fqn, vars(index).get("offset")): location
        for index, location in metadata.storage_data.items()
    }
    chunks: dict[str, list[TensorChunk]] = defaultdict(list)
    tensors = {}
    for key, entry in metadata.state_dict_metadata.items():
        if key.startswith(("optimizer.", "chained_")) or not hasattr(entry, "chunks"):
            continue
        # If the key has no layer index, the layers are stacked along dimension 0.
        is_stacked = ".layers." in key and not _LAYER_INDEX.search(key)
        dims = slice(int(is_stacked), None)
        for chunk in entry.chunks:
            if is_stacked and chunk.sizes[0] != 1:
                raise UserError(
                    f"In {directory}, a chunk of {key} spans {chunk.sizes[0]} layers. Only "
                    "Megatron-LM's one layer per chunk is supported."
                )
            name = key.replace(".layers.", f".layers.{chunk.offsets[0]}.") if is_stacked else key
            shape = tuple(chunk.sizes[dims])
            location = locations[key, chunk.offsets]
            path = directory / location.relative_path
            read_rows = partial(_read_chunk_rows, path, location, shape)
            chunks[name].append(TensorChunk(tuple(chunk.offsets[dims]), shape, read_rows))
            dtype = entry.properties.state[0]
            tensors[name] = LazyTensor(tuple(entry.size[dims]), dtype, chunks[name])
    return tensors


def _read_chunk_rows(path: Path, location: Any, shape: Shape, rows: slice) -> Tensor:
    """Read only `rows` of a chunk, which is a `torch.save` archive at `location` in `path`."""
    from torch.distributed.checkpoint.utils import _create_file_view  # Slow to import.

    with report_read_errors(path), path.open("rb") as file:
        chunk_file: Any = _create_file_view(file, location.offset, location.length)
        meta_rows = torch.load(chunk_file, "meta", weights_only=True).view(shape)[rows]
        if not meta_rows.is_contiguous():
            raise ValueError("a tensor is not stored in row-major order")
        chunk_file.seek(0)
        # `torch.load(mmap=True)` locates a storage in the same way.
        archive: Any = torch._C.PyTorchFileReader(chunk_file)
        storage_start = location.offset + archive.get_record_offset("data/0")
        file.seek(storage_start + meta_rows.storage_offset() * meta_rows.itemsize)
        content = bytearray(file.read(meta_rows.nbytes))
        return torch.frombuffer(content, dtype=meta_rows.dtype).view(meta_rows.shape)
