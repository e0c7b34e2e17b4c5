"""Access to the local shard of a parameter. Sharded parameters are DTensors.

Any other tensor is replicated, and is its own local shard.
"""

from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _is_dtensor(tensor: Tensor) -> TypeGuard[DTensor]:
    # Compare by name: importing DTensor takes half a second, and a single process never needs it.
    return type(tensor).__name__ == "DTensor"


def to_local(tensor: Tensor) -> Tensor:
    """Return the differentiable local shard of `tensor`.

    Compute on local shards: a DTensor operation costs milliseconds for every new shape.
    """
    if not _is_dtensor(tensor):
        return tensor
    leaf = getattr(tensor, "local_leaf", None)
    return tensor.to_local() if leaf is None else leaf


def attach_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """Make backward passes accumulate into `gradient`, which has the shape of the local shard.

    For a DTensor, `to_local` then returns a plain leaf tensor with the same storage and gradient,
    which keeps DTensor dispatch out of the training step.
    """
    parameter.grad_dtype = gradient.dtype
    if not _is_dtensor(parameter):
        parameter.grad = gradient
        return
    parameter.grad = type(parameter).from_local(
        gradient,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
    leaf = get_local_storage(parameter).requires_grad_()
    attach_gradient(leaf, gradient)
    parameter.local_leaf = leaf  # type: ignore[attr-defined]


def get_local_storage(tensor: Tensor) -> Tensor:
    """Return the local shard of `tensor`, detached from autograd, for in-place updates."""
    with torch.no_grad():
        return to_local(tensor).detach()


def get_local_region(tensor: Tensor) -> tuple[slice, ...]:
    """Return the slices of the full tensor that the local shard of `tensor` covers."""
    if not _is_dtensor(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    shape, offset = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def allocate_like(tensor: Tensor, device: torch.device | str, dtype: torch.dtype) -> Tensor:
    """Allocate uninitialized memory for a meta tensor. Avoids `empty_like`, which imports sympy."""
    if _is_dtensor(tensor):
        return torch.empty_like(tensor, device=device, dtype=dtype)
    return torch.empty_strided(tensor.shape, tensor.stride(), device=device, dtype=dtype)


def get_sharded_dim(tensor: Tensor, mesh_dimension: str) -> int | None:
    """Return the dimension of `tensor` that `mesh_dimension` shards, or None if it replicates."""
    if not _is_dtensor(tensor):
        return None
    placements = dict(zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True))
    return getattr(placements.get(mesh_dimension), "dim", None)


def is_sharded_over(tensor: Tensor, mesh_dimension: str) -> bool:
    """Return whether `tensor` is sharded over the mesh dimension named `mesh_dimension`."""
    return get_sharded_dim(tensor, mesh_dimension) is not None
