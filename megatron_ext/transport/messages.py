"""Serialisation of a message: tensors and a JSON header. Nothing is pickled.

The wire format is, in order:

1. The byte length of the metadata, as a 4-byte little-endian integer.
2. The metadata, a JSON array: the header, then `[dtype_index, bits, byte_count, *shape]` for each
   tensor. `dtype_index` indexes `DTYPES`, and `bits` is 0 for a tensor that is not quantized.
3. The data of each tensor.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_ext.base.inference_config import MAX_QUANTIZATION_BITS
from megatron_ext.parallel.p2p import DTYPES, as_bytes
from megatron_ext.transport.codec import count_quantized_bytes, dequantize_tensor, quantize_tensor
from megatron_ext.utils.errors import UserError

# Applies to a serialised message, and to its tensors after dequantization.
MAX_MESSAGE_BYTES = 4 * 1024**3

_LENGTH_PREFIX_BYTES = 4
_MAX_METADATA_BYTES = 1024**2
_MAX_TENSOR_BYTES = MAX_MESSAGE_BYTES - _LENGTH_PREFIX_BYTES - _MAX_METADATA_BYTES
_MAX_TENSOR_COUNT = 4096
_MAX_DIMENSION_COUNT = 8


class ProtocolError(Exception):
    """Received bytes are not a valid frame or message."""


class Message(NamedTuple):
    """The tensors and the JSON header of one message."""

    tensors: list[Tensor]
    header: Any


def serialize_message(tensors: Sequence[Tensor], header: Any, bits: int) -> Tensor:
    """Return a message as a uint8 tensor on the CPU.

    Args:
        tensors: The payload, on any device.
        header: Any JSON-serialisable value.
        bits: Bits per value for floating-point tensors, or 0 to disable quantization. Scalars and
            empty tensors are never quantized.
    """
    if (total_bytes := sum(tensor.nbytes for tensor in tensors)) > _MAX_TENSOR_BYTES:
        raise UserError(
            f"A message of {total_bytes:,} bytes exceeds the limit of {_MAX_TENSOR_BYTES:,}. "
            "Lower --micro-batch-size."
        )
    descriptors = []
    payloads = []
    for tensor in tensors:
        is_quantizable = tensor.is_floating_point() and tensor.ndim and tensor.numel()
        tensor_bits = bits if is_quantizable else 0
        if tensor_bits:
            payload = quantize_tensor(tensor, tensor_bits)
        else:
            payload = as_bytes(tensor.detach().cpu().contiguous())
        payloads.append(payload)
        descriptors.append([DTYPES.index(tensor.dtype), tensor_bits, len(payload), *tensor.shape])
    metadata = json.dumps([header, *descriptors], separators=(",", ":")).encode()
    prefix = bytearray(len(metadata).to_bytes(_LENGTH_PREFIX_BYTES, "little") + metadata)
    return torch.cat([torch.frombuffer(prefix, dtype=torch.uint8), *payloads])


def deserialize_message(data: Tensor, device: torch.device) -> Message:
    """Decode `data`, the output of `serialize_message`, and place its tensors on `device`.

    Raises:
        ProtocolError: `data` is malformed. It is validated before any tensor is allocated.
    """
    header, descriptors, offset = _parse_metadata(data)
    tensors = []
    for dtype_index, bits, byte_count, *shape in descriptors:
        payload = data[offset : offset + byte_count]
        offset += byte_count
        if bits:
            tensor = dequantize_tensor(payload, torch.Size(shape), bits, device)
            tensor = tensor.to(DTYPES[dtype_index])
        else:
            tensor = torch.empty(shape, dtype=DTYPES[dtype_index])
            as_bytes(tensor).copy_(payload)
        tensors.append(tensor.to(device))
    return Message(tensors, header)


def _parse_metadata(data: Tensor) -> tuple[Any, list[list[int]], int]:
    """Return the header, the validated tensor descriptors, and the offset of the tensor data."""
    metadata_length = int.from_bytes(data[:_LENGTH_PREFIX_BYTES].numpy().tobytes(), "little")
    offset = _LENGTH_PREFIX_BYTES + metadata_length
    if metadata_length > _MAX_METADATA_BYTES or offset > len(data):
        raise ProtocolError(f"the metadata length, {metadata_length:,} bytes, is out of range")
    try:
        metadata = json.loads(data[_LENGTH_PREFIX_BYTES:offset].numpy().tobytes())
    except ValueError, RecursionError:
        raise ProtocolError("the metadata is not valid JSON") from None
    if not isinstance(metadata, list) or not 1 <= len(metadata) <= 1 + _MAX_TENSOR_COUNT:
        raise ProtocolError(f"the metadata is not a header and up to {_MAX_TENSOR_COUNT} tensors")
    header, *descriptors = metadata
    if sum(map(_count_decoded_bytes, descriptors)) > _MAX_TENSOR_BYTES:
        raise ProtocolError(f"the tensors exceed {_MAX_TENSOR_BYTES:,} bytes")
    expected_length = offset + sum(byte_count for _, _, byte_count, *_ in descriptors)
    if len(data) != expected_length:
        raise ProtocolError(f"it has {len(data):,} bytes instead of {expected_length:,}")
    return header, descriptors, offset


def _count_decoded_bytes(descriptor: Any) -> int:
    """Validate one tensor's `descriptor`, and return the size of that tensor in bytes."""
    if not (
        isinstance(descriptor, list)
        and 3 <= len(descriptor) <= 3 + _MAX_DIMENSION_COUNT
        and all(type(value) is int and 0 <= value <= MAX_MESSAGE_BYTES for value in descriptor)
    ):
        raise ProtocolError("a tensor descriptor is not a list of non-negative integers")
    dtype_index, bits, byte_count, *shape = descriptor
    # The strides of an empty tensor can overflow too.
    is_oversized = math.prod(size or 1 for size in shape) > MAX_MESSAGE_BYTES
    if dtype_index >= len(DTYPES) or bits > MAX_QUANTIZATION_BITS or is_oversized:
        raise ProtocolError(f"the tensor descriptor {descriptor} is out of range")
    dtype = DTYPES[dtype_index]
    decoded_bytes = math.prod(shape) * dtype.itemsize
    if bits and not (dtype.is_floating_point and shape and decoded_bytes):
        raise ProtocolError(f"the tensor with the descriptor {descriptor} cannot be quantized")
    if byte_count != (count_quantized_bytes(shape, bits) if bits else decoded_bytes):
        raise ProtocolError(f"the tensor descriptor {descriptor} has the wrong byte count")
    return decoded_bytes
