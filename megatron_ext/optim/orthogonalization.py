"""Muon's update for a list of parameters: Newton-Schulz orthogonalization, in batches.

Shapes: N matrices, R rows and C columns, with R <= C.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.base.training_config import MuonConfig

# The coefficients of the quintic iteration, from Jordan et al. 2024.
_LINEAR = 3.4445
_CUBIC = -4.7750
_QUINTIC = 2.0315
_MIN_NORM = 1e-7


@dataclass(frozen=True)
class FusedLayout:
    """The logical matrices that a parameter interleaves by rows, such as Q, K and V.

    Attributes:
        matrix_count: The number of logical matrices.
        run_length: The number of consecutive rows that belong to one matrix.
    """

    matrix_count: int = 1
    run_length: int = 1

    def split_matrices(self, parameters: Tensor) -> Tensor:
        """Convert [P, rows, columns] parameters to [P x matrix_count, matrix rows, columns]."""
        runs = parameters.unflatten(1, (-1, self.matrix_count, self.run_length))
        return runs.transpose(1, 2).flatten(0, 1).flatten(1, 2)

    def fuse_matrices(self, matrices: Tensor) -> Tensor:
        """Invert `split_matrices`."""
        runs = matrices.unflatten(1, (-1, self.run_length)).unflatten(0, (-1, self.matrix_count))
        return runs.transpose(1, 2).flatten(1, 3)


def orthogonalize_matrices(x_NRC: Tensor, step_count: int) -> Tensor:
    """Move the singular values of each matrix close to 1, in `step_count` iterations."""
    # On a CPU, `vector_norm` loses accuracy on large tensors, and `sum` does not.
    x_NRC = x_NRC / x_NRC.square().sum((1, 2), keepdim=True).sqrt().clamp_min(_MIN_NORM)
    for _ in range(step_count):
        gram_NRR = torch.bmm(x_NRC, x_NRC.mT)
        polynomial_NRR = torch.baddbmm(gram_NRR, gram_NRR, gram_NRR, beta=_CUBIC, alpha=_QUINTIC)
        x_NRC = torch.baddbmm(x_NRC, polynomial_NRR, x_NRC, beta=_LINEAR)
    return x_NRC


def compute_updates(
    directions: Sequence[Tensor],
    layouts: Sequence[FusedLayout],
    config: MuonConfig,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Return the orthogonalized and scaled update of each unsharded parameter, in fp32.

    Args:
        directions: Each parameter's momentum, or its Nesterov direction.
        layouts: The logical matrices of each parameter.
        config: Provides the iteration count and the scale.
        dtype: The precision of the iteration.
    """
    indices_by_kind: dict[tuple[torch.Size, FusedLayout], list[int]] = defaultdict(list)
    for index, (direction, layout) in enumerate(zip(directions, layouts, strict=True)):
        indices_by_kind[direction.shape, layout].append(index)
    updates: dict[int, Tensor] = {}
    for (_, layout), indices in indices_by_kind.items():
        stacked = torch.stack([directions[index] for index in indices])
        matrices = layout.split_matrices(stacked.to(dtype))
        _, row_count, column_count = matrices.shape
        is_tall = row_count > column_count
        matrices = orthogonalize_matrices(
            matrices.mT if is_tall else matrices, config.muon_num_ns_steps
        )
        stacked = layout.fuse_matrices(matrices.mT if is_tall else matrices)
        stacked = stacked.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        stacked *= _compute_scale(row_count, column_count, config)
        updates.update(zip(indices, stacked.unbind(), strict=True))
    return [updates[index] for index in range(len(directions))]


def _compute_scale(row_count: int, column_count: int, config: MuonConfig) -> float:
    squared_scales = {
        "spectral": max(row_count, column_count),
        "unit_rms_norm": row_count / column_count,
        "shape_scaling": max(1, row_count / column_count),
    }
    return math.sqrt(squared_scales[config.muon_scale_mode]) * config.scale_factor
