"""Allocating this rank's stages: fp32 main weights, compute-precision copies, and gradients."""

import sys

import torch
from torch import Tensor

from megatron_ext.models import StageModel
from megatron_ext.models.block import Block
from megatron_ext.ops.torch_versions import foreach
from megatron_ext.optim.optimizer import ParameterShard
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import allocate_like, get_local_storage
from megatron_ext.training.step.buckets import Bucket, GradientReducer, ShardedBucket
from megatron_ext.training.step.stage_module import StageModule
from megatron_ext.utils.errors import UserError


class Weights:
    """Owns the main weights and, without FSDP2, their compute copies and gradient buffers.

    Args:
        modules: This rank's stages, on the meta device.
        mesh: The job's device mesh.
        dtype: The precision that the model computes in.
        offloads: Whether the main weights are in host memory.
    """

    def __init__(
        self, modules: list[StageModule], mesh: Mesh, dtype: torch.dtype, offloads: bool = False
    ) -> None:
        self._mesh = mesh
        self._dtype = dtype
        self._main_device = torch.device("cpu") if offloads else mesh.device
        self._has_copies = not mesh.uses_fsdp and (dtype != torch.float32 or offloads)
        # In a single CPU process, assigning new gradients is faster than accumulating in a buffer.
        has_buffers = not mesh.uses_fsdp and (
            self._has_copies or mesh.size > 1 or mesh.device.type == "cuda"
        )
        self._buckets: list[Bucket] = []
        self._main_shards: list[tuple[ShardedBucket, list[Tensor]]] = []
        self._copies: list[Tensor] = []
        self._copy_sources: list[Tensor] = []
        self.all: list[ParameterShard] = []
        for module in modules:
            if "megatron.core" in sys.modules:  # optional, and slow to import
                from megatron_ext.parallel.megatron_core import convert_layers_to_dtensors

                convert_layers_to_dtensors(module.model, module.stage)
            if mesh.uses_fsdp:
                _apply_fsdp(module, mesh, dtype, offloads)
                _allocate_tensors(module, self._main_device, torch.float32, mesh.device)
            else:
                _allocate_tensors(module, mesh.device, dtype, mesh.device)
            weights = self._create_bucketed_weights(module) if has_buffers else {}
            for name, parameter in module.model.named_parameters():
                self.all.append(weights.get(name) or self._create_weight(name, module, parameter))
        self.trained = [weight for weight in self.all if weight.parameter.requires_grad]

    @property
    def gradient_bytes(self) -> int:
        """The size of the gradient buffers that persist between steps."""
        return sum(bucket.nbytes for bucket in self._buckets)

    def initialize(self, seed: int, names: set[str] | None = None) -> None:
        """Randomly initialize the parameters in `names`, or all parameters."""
        for weight in self.all:
            if names is None or weight.name in names:
                weight.model.initialize(weight.name, weight.main_param, seed)

    def copy_main_params_to_model_params(self) -> None:
        """Copy the main weights into the model. All data ranks must call this after an update."""
        if self._copies:
            foreach.copy_(self._copies, self._copy_sources)
        for bucket, shards in self._main_shards:
            bucket.gather_weights(shards)

    def zero_grad(self) -> None:
        if self._buckets:
            foreach.zero_([bucket.buffer for bucket in self._buckets])
            return
        for weight in self.trained:
            weight.parameter.grad = None

    def _create_bucketed_weights(self, module: StageModule) -> dict[str, ParameterShard]:
        """Allocate gradient buffers for the stage's trainable parameters; return them by name."""
        mesh = self._mesh
        is_sharded = mesh.data_size > 1 and mesh.config.shards_state
        weights = {}
        buckets = []
        for group in _group_by_block(module.model):
            parameters = list(group.values())
            bucket = (ShardedBucket if is_sharded else Bucket)(parameters, mesh)
            buckets.append(bucket)
            for (name, parameter), buffer in zip(group.items(), bucket.reduced, strict=True):
                weights[name] = self._create_weight(name, module, parameter, buffer, is_sharded)
            if isinstance(bucket, ShardedBucket):
                self._main_shards.append((bucket, [weights[name].values for name in group]))
        self._buckets += buckets
        if mesh.data_size > 1:
            module.reducer = GradientReducer(buckets, mesh)
        return weights

    def _create_weight(
        self,
        name: str,
        module: StageModule,
        parameter: Tensor,
        gradient_buffer: Tensor | None = None,
        is_sharded: bool = False,
    ) -> ParameterShard:
        main_param = self._mesh.shard_over_data_ranks(parameter) if is_sharded else parameter
        if self._has_copies:
            main_param = allocate_like(main_param.detach(), self._main_device, torch.float32)
        values = get_local_storage(main_param)
        if self._has_copies and not is_sharded:
            self._copies.append(get_local_storage(parameter))
            self._copy_sources.append(values)
        return ParameterShard(
            name,
            main_param,
            values,
            parameter,
            gradient_buffer,
            module.model,
            self._mesh,
            self._dtype,
        )


def _group_by_block(model: StageModel) -> list[dict[str, Tensor]]:
    """Group trainable parameters: one group per block, last block first, then all others."""
    others: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    groups = []
    for prefix, block in model.named_modules():
        if isinstance(block, Block):
            names = [name for name, _ in block.named_parameters(prefix) if name in others]
            groups.append({name: others.pop(name) for name in names})
    return [group for group in [*reversed(groups), others] if group]


def _allocate_tensors(
    module: StageModule, device: torch.device, dtype: torch.dtype, buffer_device: torch.device
) -> None:
    for name, buffer in module.model.named_buffers():
        if buffer.is_meta:
            raise UserError(
                f"The model is built on the meta device, so its buffer {name} has no values. "
                "Create it with device='cpu'; it is then moved to the training device."
            )
    module._apply(lambda t: allocate_like(t, device, dtype) if t.is_meta else t.to(buffer_device))


def _apply_fsdp(module: StageModule, mesh: Mesh, dtype: torch.dtype, offloads: bool) -> None:
    from torch.distributed import fsdp  # slow to import

    for unit in [*(part for part in module.modules() if isinstance(part, Block)), module]:
        sharded = fsdp.fully_shard(
            unit,
            mesh=mesh.device_mesh["data"],
            reshard_after_forward=unit is not module,
            mp_policy=fsdp.MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            # Pinning would move the main weights, of which the optimizer and the saver hold views.
            offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)
            if offloads
            else fsdp.OffloadPolicy(),
        )
        # The losses are already divided by the global batch's targets, so gradients are summed.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
