"""Gradient reductions over tensor and pipeline ranks, after the data-parallel reduction."""

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.ops.norms import compute_squared_norm
from megatron_ext.optim.optimizer import ParameterShard
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import is_sharded_over


class GradientSync:
    """Sums the gradients of replicated sequence-parallel parameters and of tied parameters.

    Args:
        weights: This rank's trainable parameters.
        ties: For each tied parameter, the pipeline stages that hold a copy.
        mesh: The job's device mesh.
    """

    def __init__(
        self, weights: list[ParameterShard], ties: dict[str, set[int]], mesh: Mesh
    ) -> None:
        self._mesh = mesh
        self._sequence_parallel_weights = [
            weight
            for weight in weights
            if mesh.tensor.sequence_parallel
            and weight.model.sees_split_rows(weight.name)
            and not is_sharded_over(weight.main_param, "tensor")
        ]
        self._tied: list[tuple[list[ParameterShard], dist.ProcessGroup | None]] = []
        for name, stages in sorted(ties.items()):
            pipeline_ranks = {stage % mesh.config.pipeline_size for stage in stages}
            group = mesh.create_pipeline_group(pipeline_ranks) if len(pipeline_ranks) > 1 else None
            copies = [weight for weight in weights if weight.name == name]
            if copies and len(stages) > 1:
                self._tied.append((copies, group))
        # Every element of the model is counted by exactly one rank.
        self._norm_weights = [
            weight
            for weight in weights
            if weight.model.stage.index == min(ties.get(weight.name, [weight.model.stage.index]))
            and (mesh.tensor.rank == 0 or is_sharded_over(weight.main_param, "tensor"))
            and (mesh.data_rank == 0 or mesh.config.shards_state)
        ]

    def finish_reduction(self) -> Tensor:
        """Reduce the gradients, and return this rank's contribution to their squared norm."""
        device = self._mesh.device  # FSDP2 leaves an offloaded optimizer's gradients on the host
        if self._sequence_parallel_weights:
            grads = [weight.grad for weight in self._sequence_parallel_weights]
            flattened = torch.cat([grad.flatten() for grad in grads]).to(device)
            total = self._mesh.tensor.run_collective(flattened, "sum")
            for grad, part in zip(grads, total.split([g.numel() for g in grads]), strict=True):
                grad.copy_(part.view_as(grad))
        for (first, *others), group in self._tied:
            for other in others:
                first.grad.add_(other.grad)
            if group is not None:
                total = first.grad.to(device)
                dist.all_reduce(total, group=group)
                if total.device != first.grad.device:
                    first.grad.copy_(total)
            for other in others:
                other.grad.copy_(first.grad)
        grads = [weight.grad for weight in self._norm_weights]
        return compute_squared_norm(grads, grads[0].device if grads else device).to(device)
