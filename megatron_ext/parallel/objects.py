"""Collectives for Python values. Unlike torch's, they use no pickle, so a peer cannot run code.

A value is sent as JSON, followed by the data of its NumPy arrays. It may contain JSON's scalars,
lists, tuples, sets, dicts, ranges, slices, paths and numeric arrays, and this package's
dataclasses, named tuples and `UserError`s. Those are restored without calling their constructors.
"""

import dataclasses
import io
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.utils.errors import UserError

_LENGTH_PREFIX_BYTES = 8
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_INTERVALS: dict[str, Any] = {"range": range, "slice": slice}
_NUMERIC_KINDS = "biuf"


def broadcast_value(value: Any, group: dist.ProcessGroup) -> Any:
    """Return rank 0's `value` on every rank of the gloo group `group`."""
    is_source = group.rank() == 0
    data = serialize_value(value if is_source else None)
    size = torch.tensor(len(data), device="cpu")
    dist.broadcast(size, 0, group)
    if not is_source:
        data = data.new_empty(int(size))
    dist.broadcast(data, 0, group)
    return value if is_source else deserialize_value(data)


def all_gather_values(value: Any, group: dist.ProcessGroup) -> list[Any]:
    """Return the `value` of every rank of the gloo group `group`, in rank order."""
    data = serialize_value(value)
    max_size = torch.tensor(len(data), device="cpu")
    dist.all_reduce(max_size, dist.ReduceOp.MAX, group)
    padded = torch.cat([data, data.new_zeros(int(max_size) - len(data))])
    buffers = [padded.clone() for _ in range(group.size())]
    dist.all_gather(buffers, padded, group)
    return [deserialize_value(buffer) for buffer in buffers]


def send_value(value: Any, destination_rank: int, group: dist.ProcessGroup) -> None:
    """Send `value` to a rank that calls `receive_value`."""
    data = serialize_value(value)
    dist.send(torch.tensor(len(data), device="cpu"), destination_rank, group)
    dist.send(data, destination_rank, group)


def receive_value(source_rank: int, group: dist.ProcessGroup) -> Any:
    """Return the value that `source_rank` passes to `send_value`."""
    size = torch.tensor(0, device="cpu")
    dist.recv(size, source_rank, group)
    data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
    dist.recv(data, source_rank, group)
    return deserialize_value(data)


def serialize_value(value: Any) -> Tensor:
    """Return `value` as a uint8 tensor. Raises `TypeError` for an unsupported type."""
    arrays: list[np.ndarray] = []
    text = json.dumps(_encode_value(value, arrays), separators=(",", ":")).encode()
    prefix = len(text).to_bytes(_LENGTH_PREFIX_BYTES, "little")
    return torch.frombuffer(bytearray().join([prefix, text, *arrays]), dtype=torch.uint8)


def deserialize_value(data: Tensor) -> Any:
    """Restore the value that `serialize_value` encoded. Trailing padding is ignored."""
    stream = io.BytesIO(data.numpy().data)
    text_length = int.from_bytes(stream.read(_LENGTH_PREFIX_BYTES), "little")
    return _decode_value(json.loads(stream.read(text_length)), stream)


def _encode_value(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return a JSON scalar, or a list that starts with a type tag. Array data goes to `arrays`."""

    def encode_items(items: Any) -> list[Any]:
        return [_encode_value(item, arrays) for item in items]

    value_type = type(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.generic):
        return _encode_value(value.item(), arrays)
    if isinstance(value, np.ndarray) and value.dtype.kind in _NUMERIC_KINDS:
        arrays.append(value.ravel().view(np.uint8))
        return ["array", value.dtype.str, value.shape]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, range | slice):
        return [value_type.__name__, *encode_items([value.start, value.stop, value.step])]
    if _is_restorable(value_type):
        if dataclasses.is_dataclass(value):
            items = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            items = [value.args, vars(value)] if isinstance(value, UserError) else value
        return ["instance", value_type.__module__, value_type.__name__, *encode_items(items)]
    if isinstance(value, dict):
        return ["dict", *encode_items(item for pair in value.items() for item in pair)]
    for tag, collection_type in _COLLECTIONS.items():
        if isinstance(value, collection_type):
            return [tag, *encode_items(value)]
    raise TypeError(f"A {value_type.__qualname__} cannot be sent to another rank.")


def _decode_value(encoded: Any, array_stream: io.BytesIO) -> Any:
    def decode_items(items: list[Any]) -> list[Any]:
        return [_decode_value(item, array_stream) for item in items]

    match encoded:
        case None | int() | float() | str():
            return encoded
        case ["array", dtype_name, shape] if (dtype := np.dtype(dtype_name)).kind in _NUMERIC_KINDS:
            data = array_stream.read(math.prod(shape) * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(shape).copy()
        case ["path", path]:
            return Path(path)
        case ["instance", module_name, class_name, *items]:
            return _restore_instance(module_name, class_name, decode_items(items))
        case ["dict", *items]:
            decoded = decode_items(items)
            return dict(zip(decoded[::2], decoded[1::2], strict=True))
        case [tag, *items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](decode_items(items))
        case [tag, *items] if tag in _INTERVALS:
            return _INTERVALS[tag](*decode_items(items))
    raise ValueError("Another rank sent a value of an unsupported type.")


def _restore_instance(module_name: str, class_name: str, items: list[Any]) -> Any:
    # Only modules that are already imported are searched, since an import runs code.
    instance_type: Any = vars(sys.modules.get(module_name, sys)).get(class_name)
    if not isinstance(instance_type, type) or not _is_restorable(instance_type):
        raise ValueError(f"Another rank sent the unsupported type {module_name}.{class_name}.")
    if issubclass(instance_type, tuple):
        return tuple.__new__(instance_type, items)
    if issubclass(instance_type, UserError):
        error = instance_type.__new__(instance_type)
        error.args, error.__dict__ = items
        return error
    instance: Any = object.__new__(instance_type)
    for field, item in zip(dataclasses.fields(instance), items, strict=True):
        object.__setattr__(instance, field.name, item)
    return instance


def _is_restorable(value_type: type) -> bool:
    return value_type.__module__.startswith("megatron_ext.") and (
        dataclasses.is_dataclass(value_type) or issubclass(value_type, tuple | UserError)
    )
