"""The tensor-parallel group and its differentiable collectives.

These are the operators f and g of Shoeybi et al. 2019, and their sequence-parallel forms from
Korthikanti et al. 2022.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from megatron_ext.ops.torch_versions import all_gather_single, reduce_scatter_single

# "sum" is an all-reduce, "gather" an all-gather, and "split" selects this rank's rows.
type Collective = Literal["identity", "split", "sum", "reduce_scatter", "gather"]


class TensorGroup:
    """The ranks that shard each layer. For `TensorGroup()`, every collective is the identity.

    Args:
        mesh: The one-dimensional mesh of the tensor ranks, or None for a single rank.
        sequence_parallel: Whether activations between layers are sharded by rows.
    """

    def __init__(self, mesh: DeviceMesh | None = None, sequence_parallel: bool = False) -> None:
        self.mesh = mesh
        self.size = 1 if mesh is None else mesh.size()
        self.rank = 0 if mesh is None else mesh.get_local_rank()
        self.process_group = None if mesh is None else mesh.get_group()
        self.sequence_parallel = sequence_parallel and self.size > 1

    def without_sequence_parallelism(self) -> TensorGroup:
        """Return a group of the same ranks, for layers whose input rows are replicated."""
        return TensorGroup(self.mesh)

    def get_local_range(self, total_size: int) -> range:
        """Return this rank's shard of `range(total_size)`. The last shards may be shorter."""
        shard_size = -(-total_size // self.size)
        return range(total_size)[self.rank * shard_size : (self.rank + 1) * shard_size]

    def shard_parameter(self, full_tensor: Tensor, dim: int) -> nn.Parameter:
        """Create a parameter that holds this rank's shard of `full_tensor` along `dim`."""
        if self.mesh is None or self.size == 1:
            return nn.Parameter(full_tensor)
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        local_range = self.get_local_range(full_tensor.shape[dim])
        local_shard = full_tensor.narrow(dim, local_range.start, len(local_range)).clone(
            memory_format=torch.contiguous_format
        )
        return nn.Parameter(
            DTensor.from_local(
                local_shard,
                self.mesh,
                [Shard(dim)],
                shape=full_tensor.shape,
                stride=full_tensor.stride(),
            )
        )

    def copy_to_tensor_parallel_region(self, x: Tensor) -> Tensor:
        """Return all rows of `x` on every rank. The backward pass sums the gradients."""
        if self.sequence_parallel:
            return self._apply_collective(x, "gather", "reduce_scatter")
        return self._apply_collective(x, "identity", "sum")

    def reduce_from_tensor_parallel_region(self, partial_sum: Tensor) -> Tensor:
        """Sum `partial_sum` over the ranks. With sequence parallelism, scatter the rows too."""
        if self.sequence_parallel:
            return self._apply_collective(partial_sum, "reduce_scatter", "gather")
        return self._apply_collective(partial_sum, "sum", "identity")

    def scatter_to_sequence_parallel_region(self, x: Tensor) -> Tensor:
        """Return this rank's rows of the replicated `x`, if sequence parallelism is enabled."""
        return self._apply_collective(x, "split", "gather") if self.sequence_parallel else x

    def gather_from_sequence_parallel_region(self, x: Tensor) -> Tensor:
        """All-gather the rows of `x`, if sequence parallelism is enabled."""
        return self._apply_collective(x, "gather", "split") if self.sequence_parallel else x

    def gather_columns(self, x: Tensor, total_size: int) -> Tensor:
        """All-gather `x` from [rows, local columns] to [rows, total_size]."""
        padded = nn.functional.pad(x, (0, -(-total_size // self.size) - x.shape[1]))
        return self._apply_collective(padded.t(), "gather", "split").t()[:, :total_size]

    def run_collective(self, x: Tensor, collective: Collective) -> Tensor:
        """Run `collective` along dimension 0 of `x`, outside autograd."""
        if collective == "identity" or self.size == 1:
            return x.view_as(x)
        if collective == "split":
            return x.unflatten(0, (self.size, -1))[self.rank].clone()
        x = x.detach()
        if collective == "sum":  # all-reduce works in place
            return self._start_reduction(
                x.clone(memory_format=torch.contiguous_format), collective
            )[0]
        if collective == "reduce_scatter":
            return self._start_reduction(x.contiguous(), collective)[0]
        gathered = x.new_empty(self.size * len(x), *x.shape[1:])
        all_gather_single(gathered, x.contiguous(), group=self.process_group)
        return gathered

    def gather_input(self, x: Tensor) -> Tensor:
        """Apply `copy_to_tensor_parallel_region` inside an autograd function."""
        return (
            self.copy_to_tensor_parallel_region(x)
            if self.sequence_parallel or torch.is_grad_enabled()
            else x
        )

    def reduce_output(self, partial_sum: Tensor) -> Tensor:
        """Apply `reduce_from_tensor_parallel_region` in an autograd function's forward pass.

        `partial_sum` may be overwritten.
        """
        return (
            partial_sum
            if self.size == 1
            else self._start_reduction(partial_sum, self._reduction)[0]
        )

    def reduce_with_overlap[T](
        self, partial_sum: Tensor, compute: Callable[[], T]
    ) -> tuple[Tensor, T]:
        """Apply `reduce_output` in a backward pass, and call `compute` during the collective.

        Returns:
            The reduced tensor, and the result of `compute`.
        """
        if self.size == 1 or torch.is_grad_enabled():  # for a second derivative
            return self.reduce_from_tensor_parallel_region(partial_sum), compute()
        reduced, work = self._start_reduction(partial_sum, self._reduction, async_op=True)
        result = compute()
        work.wait()
        return reduced, result

    @property
    def _reduction(self) -> Collective:
        return "reduce_scatter" if self.sequence_parallel else "sum"

    def _start_reduction(
        self, x: Tensor, collective: Collective, async_op: bool = False
    ) -> tuple[Tensor, Any]:
        if collective == "sum":
            return x, dist.all_reduce(x, group=self.process_group, async_op=async_op)
        shard = x.new_empty(len(x) // self.size, *x.shape[1:])
        return shard, reduce_scatter_single(shard, x, group=self.process_group, async_op=async_op)

    def _apply_collective(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return x if self.size == 1 else _DifferentiableCollective.apply(x, self, forward, backward)


class _DifferentiableCollective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, group: TensorGroup, forward: Collective, backward: Collective
    ) -> Tensor:
        ctx.group = group
        ctx.backward_collectives = (backward, forward)
        return group.run_collective(x, forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Use the differentiable collective, to support second derivatives.
        return ctx.group._apply_collective(grad, *ctx.backward_collectives), None, None, None


ONE_RANK = TensorGroup()
