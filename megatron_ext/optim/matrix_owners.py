"""Applying a function to sharded or replicated matrices, with one owner rank for each matrix.

Matrix i belongs to rank i % size of the data group, and that rank's matrices are dealt over its
tensor group in the same way. Each group runs one all-to-all that gathers the shards on their
owners, and one that returns the results.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class MatrixSharding:
    """The partition of a matrix over the ranks of one process group.

    Attributes:
        shape: The shape of the matrix that the group's shards form.
        dim: The sharded dimension, or None if each rank holds the entire matrix.
    """

    shape: tuple[int, ...]
    dim: int | None

    def get_shard_shape(self, rank: int, group_size: int) -> tuple[int, ...]:
        """Return the shape of `rank`'s shard. The last shards may be shorter, or empty."""
        shape = list(self.shape)
        if self.dim is not None:
            length = -(-shape[self.dim] // group_size)
            shape[self.dim] = len(range(shape[self.dim])[rank * length : (rank + 1) * length])
        return tuple(shape)

    def split_shards(self, matrix: Tensor, group_size: int) -> Sequence[Tensor]:
        """Return each rank's shard of `matrix`."""
        if self.dim is None:
            return [matrix] * group_size
        shapes = [self.get_shard_shape(rank, group_size) for rank in range(group_size)]
        return matrix.split([shape[self.dim] for shape in shapes], self.dim)


@dataclass(frozen=True)
class GroupLayout:
    """A process group, and the sharding of each matrix over it."""

    group: dist.ProcessGroup
    shardings: Sequence[MatrixSharding]

    def select_matrices(self, selection: slice) -> Self:
        return type(self)(self.group, self.shardings[selection])


def apply_on_owners(
    function: Callable[[list[Tensor], range], list[Tensor]],
    shards: list[Tensor],
    layouts: Sequence[GroupLayout],
    dtype: torch.dtype,
    indices: range | None = None,
) -> list[Tensor]:
    """Return this rank's shard of `function`'s result for each matrix. All ranks must call it.

    Args:
        function: Maps the entire matrices that this rank owns, and their indices in `shards`, to
            results of the same shapes.
        shards: This rank's shard of each matrix.
        layouts: The groups that shard or replicate the matrices, in the order of gathering.
        dtype: The dtype of the communicated tensors.
        indices: The indices that `function` receives for `shards`. The default starts at 0.
    """
    indices = range(len(shards)) if indices is None else indices
    if not shards or not layouts:
        return function(shards, indices)
    layout, *outer_layouts = layouts
    owned = slice(layout.group.rank(), None, layout.group.size())
    results = apply_on_owners(
        function,
        _gather_on_owners(shards, layout, dtype),
        [outer.select_matrices(owned) for outer in outer_layouts],
        dtype,
        indices[owned],
    )
    return _scatter_from_owners(results, shards, layout, dtype)


def _gather_on_owners(
    shards: list[Tensor], layout: GroupLayout, dtype: torch.dtype
) -> list[Tensor]:
    rank = layout.group.rank()
    size = layout.group.size()
    owned_shardings = layout.shardings[rank::size]
    if all(sharding.dim is None for sharding in layout.shardings):
        return shards[rank::size]
    outgoing = [shards[owner::size] for owner in range(size)]
    incoming_shapes = [
        [sharding.get_shard_shape(source, size) for sharding in owned_shardings]
        for source in range(size)
    ]
    incoming = _exchange_tensors(outgoing, incoming_shapes, layout.group, dtype, shards[0].device)
    return [
        parts[rank] if sharding.dim is None else torch.cat(parts, sharding.dim)
        for sharding, parts in zip(owned_shardings, zip(*incoming, strict=True), strict=True)
    ]


def _scatter_from_owners(
    results: list[Tensor], shards: list[Tensor], layout: GroupLayout, dtype: torch.dtype
) -> list[Tensor]:
    size = layout.group.size()
    owned_shardings = layout.shardings[layout.group.rank() :: size]
    parts = [
        sharding.split_shards(result, size)
        for sharding, result in zip(owned_shardings, results, strict=True)
    ]
    outgoing = [[by_rank[target] for by_rank in parts] for target in range(size)]
    incoming_shapes = [
        [tuple(shard.shape) for shard in shards[owner::size]] for owner in range(size)
    ]
    incoming = _exchange_tensors(outgoing, incoming_shapes, layout.group, dtype, shards[0].device)
    return [incoming[index % size][index // size] for index in range(len(shards))]


def _exchange_tensors(
    outgoing: list[list[Tensor]],
    incoming_shapes: list[list[tuple[int, ...]]],
    group: dist.ProcessGroup,
    dtype: torch.dtype,
    device: torch.device,
) -> list[list[Tensor]]:
    """Send `outgoing[r]` to each rank r, and return the tensors that each rank sent to this one."""
    outgoing_shapes = [[tuple(tensor.shape) for tensor in tensors] for tensors in outgoing]
    send_buffer, send_sizes, send_views = _allocate_buffer(outgoing_shapes, dtype, device)
    for views, tensors in zip(send_views, outgoing, strict=True):
        for view, tensor in zip(views, tensors, strict=True):
            view.copy_(tensor)
    receive_buffer, receive_sizes, incoming = _allocate_buffer(incoming_shapes, dtype, device)
    dist.all_to_all_single(receive_buffer, send_buffer, receive_sizes, send_sizes, group)
    return incoming


def _allocate_buffer(
    shapes_by_rank: list[list[tuple[int, ...]]], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """Return a flat buffer, the element count of each rank's part, and a view for each shape."""
    sizes_by_rank = [[rows * columns for rows, columns in shapes] for shapes in shapes_by_rank]
    part_sizes = [sum(sizes) for sizes in sizes_by_rank]
    buffer = torch.empty(sum(part_sizes), dtype=dtype, device=device)
    flat_views = iter(buffer.split([size for sizes in sizes_by_rank for size in sizes] or [0]))
    views = [[next(flat_views).view(shape) for shape in shapes] for shapes in shapes_by_rank]
    return buffer, part_sizes, views
