"""Squared L2 norm of a list of tensors."""

import torch
from torch import Tensor

from megatron_ext.ops.torch_versions import foreach


def compute_squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Return the sum of the squares of all elements in `tensors`, as a scalar on `device`."""
    if not tensors:
        return torch.zeros((), device=device)
    if device.type == "cuda":
        return torch.stack(foreach.norm(tensors)).square().sum()
    # The CPU norm accumulates sequentially, with a relative error of 1e-3 on a large tensor.
    # Reducing each row first keeps the sums short.
    row_norms = [
        torch.linalg.vector_norm(tensor, dim=-1) if tensor.ndim > 1 else tensor
        for tensor in tensors
    ]
    return torch.cat([norms.flatten() for norms in row_norms]).square().sum()
