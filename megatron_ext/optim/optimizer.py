"""The interface between the training loop and an optimizer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from megatron_ext.base.training_config import OptimizerConfig
from megatron_ext.models import StageModel
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import get_local_storage


@dataclass(frozen=True)
class ParameterShard:
    """One model parameter, with this rank's local shard and gradient buffer."""

    name: str
    main_param: Tensor  # fp32; a DTensor if it is sharded
    values: Tensor  # this rank's local shard of `main_param`, to update in place
    parameter: Tensor  # the tensor that the model computes with: `main_param`, or a copy of it
    gradient_buffer: Tensor | None  # gradient of `values`; None if autograd allocates it per step
    model: StageModel  # the pipeline stage that holds the parameter
    mesh: Mesh  # the ranks that shard or replicate the parameter
    compute_dtype: torch.dtype  # the precision of the forward and backward passes

    @property
    def grad(self) -> Tensor:
        """The fp32 gradient of `values`, multiplied by the loss scale and not clipped."""
        if self.gradient_buffer is not None:
            return self.gradient_buffer
        if self.parameter.grad is None:  # no loss depends on the parameter
            self.parameter.grad = torch.zeros_like(self.parameter)
        return get_local_storage(self.parameter.grad)


class Optimizer:
    """Base class of optimizers, whose named state tensors are sharded like the parameters.

    Checkpoints, resharding, offloading and --dry-run use only `state_names` and `state`. An
    elementwise optimizer sets `state_names` and overrides `update_shard`. An optimizer that uses
    a fused kernel, or must not synchronize with the host, overrides `update_shards` instead.

    Args:
        shards: This rank's trainable parameters. They are on the CPU with --optimizer-cpu-offload.
        config: The flags that all optimizers share.
        options: An instance of the config class that was passed to `register_optimizer`.
        device: The device that the model runs on.
    """

    # Checkpoint names of the state tensors. Each parameter has one fp32 tensor per name,
    # initialized to zero.
    state_names: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        shards: Sequence[ParameterShard],
        config: OptimizerConfig,
        options: Any,
        device: torch.device,
    ) -> None:
        self.shards = shards
        self.config = config
        self.options = options
        # The number of updates, which excludes skipped steps.
        self.step_count = torch.zeros((), device="cpu" if config.optimizer_cpu_offload else device)
        self.state = {
            name: [torch.zeros_like(shard.main_param) for shard in shards]
            for name in self.state_names
        }

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each state tensor with its name in a checkpoint."""
        for state_name, tensors in self.state.items():
            for shard, tensor in zip(self.shards, tensors, strict=True):
                yield f"{state_name}.{shard.name}", tensor

    def get_local_state(self, index: int) -> dict[str, Tensor]:
        """Return this rank's state for `shards[index]`. Each tensor is shaped like its `values`."""
        return {name: get_local_storage(tensors[index]) for name, tensors in self.state.items()}

    def get_weight_decay(self, shard: ParameterShard) -> float:
        """Return --weight-decay if `shard` is a matrix, or 0 for a bias or norm, as in Megatron."""
        return self.config.weight_decay if shard.values.ndim > 1 else 0.0

    @torch.no_grad()
    def step(self, learning_rate: float, grad_norm: Tensor, loss_scale: float) -> None:
        """Update the parameters, unless `grad_norm` is not finite.

        Args:
            learning_rate: This step's learning rate.
            grad_norm: The norm of the entire model's gradient, without the loss scale.
            loss_scale: The factor by which the gradients are scaled.
        """
        grad_norm = grad_norm.to(self.step_count.device)
        clip_divisor = grad_norm.new_ones(())
        if self.config.clip_grad:
            clip_divisor = ((grad_norm + 1e-6) / self.config.clip_grad).clamp_min(1)
        found_inf = (~grad_norm.isfinite()).float()
        self.step_count += 1 - found_inf
        self.update_shards(learning_rate, clip_divisor * loss_scale, found_inf)

    def update_shards(self, learning_rate: float, grad_divisor: Tensor, found_inf: Tensor) -> None:
        """Update all shards.

        Args:
            learning_rate: This step's learning rate.
            grad_divisor: Dividing a shard's `grad` by this scalar unscales and clips it.
            found_inf: A scalar that is 1 if the step must change neither parameters nor state.
        """
        if found_inf.item():
            return
        for index, shard in enumerate(self.shards):
            grad = shard.grad.to(shard.values.device) / grad_divisor
            self.update_shard(shard, grad, self.get_local_state(index), learning_rate)

    def update_shard(
        self, shard: ParameterShard, grad: Tensor, state: dict[str, Tensor], learning_rate: float
    ) -> None:
        """Update `shard.values` and `state` in place.

        Args:
            shard: The parameter to update. `shard.values` may be empty.
            grad: The gradient of `shard.values`, unscaled and clipped. It may be modified.
            state: The shard's state tensors, by their names in `state_names`.
            learning_rate: This step's learning rate.
        """
        raise NotImplementedError
