"""Tests of individual tensor-parallel collectives."""

import pytest
import torch

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.diagnostics import memory_estimation
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.tensor_group import ONE_RANK
from tests.helpers.ranks import run_on_ranks
from tests.helpers.runs import assert_tensors_match


def create_tensor_mesh(sequence_parallel=False):
    layout = {"tensor_model_parallel_size": 2, "sequence_parallel": sequence_parallel}
    return Mesh(ParallelConfig(device="cpu", **layout))


def compute_penalty_gradient(group):
    """Return the gradient of a gradient penalty, for this rank's shard of an MLP's first weight."""
    torch.manual_seed(0)
    x = torch.randn(4, 3).requires_grad_()
    up = torch.randn(3, 6)
    down = torch.randn(6, 3)
    up = up.chunk(group.size, 1)[group.rank].requires_grad_()
    hidden = (
        group.copy_to_tensor_parallel_region(group.scatter_to_sequence_parallel_region(x)) @ up
    ).tanh()
    y = group.gather_from_sequence_parallel_region(
        group.reduce_from_tensor_parallel_region(hidden @ down.chunk(group.size)[group.rank])
    )
    (input_grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return torch.autograd.grad(input_grad.square().sum(), up)[0]


def compute_local_penalty_gradient(sequence_parallel):
    return compute_penalty_gradient(create_tensor_mesh(sequence_parallel).tensor)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_second_derivatives_match_one_process(sequence_parallel):
    columns = run_on_ranks(2, compute_local_penalty_gradient, sequence_parallel)
    assert_tensors_match(torch.cat(columns, 1), compute_penalty_gradient(ONE_RANK))


def estimate_gather_cost():
    with memory_estimation.fake_process_group(0, 2):
        mesh = create_tensor_mesh()
        with memory_estimation._CostCounter(mesh, torch.inf) as counter:
            mesh.tensor.run_collective(torch.empty(250), "gather")
    return counter.peak, counter.sent["tensor"]


def test_dry_run_counts_all_gather_output_once():
    assert run_on_ranks(0, estimate_gather_cost) == [(1000 + 2000, 1000)]
