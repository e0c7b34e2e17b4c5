"""Tables that map native weight names and row orders to another format's, in both directions."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.lazy_tensor import InterleavedTensor, LazyTensor


@dataclass(frozen=True)
class Fused:
    """A native linear layer whose rows interleave several projections, such as Q, K and V.

    Attributes:
        names: The source modules: one per projection, or one that concatenates them all.
        part_count: The number of projections.
        by_head: Whether entire attention heads are interleaved, rather than single rows.
    """

    names: tuple[str, ...]
    part_count: int
    by_head: bool = False

    def get_interleave_size(self, config: ModelConfig) -> int:
        """Return the number of consecutive native rows that belong to one projection."""
        return config.head_size if self.by_head else 1


# Maps native module names to source module names. `{}` is a placeholder for the block index.
WeightNames = Mapping[str, str | Fused]


def to_native_weights(
    table: WeightNames, source_weights: Mapping[str, LazyTensor], config: ModelConfig
) -> dict[str, LazyTensor]:
    """Rename and fuse `source_weights`, without reading them.

    A weight keeps its source name if `table` lacks it, or if another part of its fused layer is
    missing, so that the shape check reports it.
    """
    native_patterns = {_get_source_names(entry)[0]: module for module, entry in table.items()}
    native_weights = {}
    converted_names = set()
    for name in source_weights:
        pattern, index, parameter_name = _parse_weight_name(name, native_patterns)
        if pattern not in native_patterns:
            continue
        entry = table[native_patterns[pattern]]
        names = [f"{module.format(index)}.{parameter_name}" for module in _get_source_names(entry)]
        if not all(part_name in source_weights for part_name in names):
            continue
        parts = [source_weights[part_name] for part_name in names]
        weight = _fuse_parts(entry, parts, config) if isinstance(entry, Fused) else parts[0]
        native_weights[f"{native_patterns[pattern].format(index)}.{parameter_name}"] = weight
        converted_names.update(names)
    unconverted = {
        name: weight for name, weight in source_weights.items() if name not in converted_names
    }
    return unconverted | native_weights


def to_source_weights(
    table: WeightNames, name: str, weight: Tensor, config: ModelConfig
) -> dict[str, Tensor]:
    """Return the source tensors for the native weight `name`, or {} if `table` lacks it."""
    pattern, index, parameter_name = _parse_weight_name(name, table)
    if pattern not in table:
        return {}
    entry = table[pattern]
    parts = [weight]
    if isinstance(entry, Fused):
        groups = weight.unflatten(0, (-1, entry.part_count, entry.get_interleave_size(config)))
        parts = [part.flatten(0, 1).contiguous() for part in groups.unbind(1)]
        parts = [torch.cat(parts)] if len(entry.names) == 1 else parts
    names = [f"{module.format(index)}.{parameter_name}" for module in _get_source_names(entry)]
    return dict(zip(names, parts, strict=True))


def expand_block_names(
    stack: str, source_prefix: str, block_names: WeightNames
) -> dict[str, str | Fused]:
    """Return the table entries for all blocks of a stack.

    Args:
        stack: The native stack: "encoder" or "decoder".
        source_prefix: The source name before the block index, such as "bert.encoder.layer".
        block_names: The name table of one block, with block-relative names.
    """
    table: dict[str, str | Fused] = {}
    for module, entry in block_names.items():
        names = tuple(f"{source_prefix}.{{}}.{name}" for name in _get_source_names(entry))
        table[f"{stack}.blocks.{{}}.{module}"] = (
            replace(entry, names=names) if isinstance(entry, Fused) else names[0]
        )
    return table


def _fuse_parts(entry: Fused, parts: list[LazyTensor], config: ModelConfig) -> LazyTensor:
    if len(parts) == 1:
        row_count = parts[0].shape[0] // entry.part_count
        parts = [
            parts[0].slice_rows(index * row_count, (index + 1) * row_count)
            for index in range(entry.part_count)
        ]
    return InterleavedTensor.from_parts(parts, entry.get_interleave_size(config))


def _get_source_names(entry: str | Fused) -> tuple[str, ...]:
    return entry.names if isinstance(entry, Fused) else (entry,)


def _parse_weight_name(name: str, literal_modules: Container[str]) -> tuple[str, str, str]:
    """Split "a.3.b.weight" into ("a.{}.b", "3", "weight"). `literal_modules` keep their index."""
    module, _, parameter_name = name.rpartition(".")
    match = re.fullmatch(r"(.*?\.)(\d+)(\..*)", module)
    if module in literal_modules or not match:
        return module, "", parameter_name
    return f"{match[1]}{{}}{match[3]}", match[2], parameter_name
