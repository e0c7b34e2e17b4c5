"""Support for models built from `megatron.core.tensor_parallel` layers.

Those layers store their shards as plain tensors, which the gradient norm and checkpoints would
treat as replicated. This module converts the parameters to DTensors, and each layer still computes
on its local shard.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, tensor_parallel
from torch import nn

from megatron_ext.parallel.shards import to_local
from megatron_ext.parallel.stages import Stage
from megatron_ext.utils.errors import UserError

_SHARD_DIMENSIONS = {
    tensor_parallel.ColumnParallelLinear: {"weight": 0, "bias": 0},
    tensor_parallel.RowParallelLinear: {"weight": 1},
    tensor_parallel.VocabParallelEmbedding: {"weight": 0},
}


def layer_options(stage: Stage) -> dict[str, Any]:
    """Return the `config`, `init_method` and `tp_group` arguments for a megatron-core layer."""
    config = ModelParallelConfig(
        tensor_model_parallel_size=stage.tensor.size,
        use_cpu_initialization=True,  # keeps the weights on the meta device
        perform_initialization=False,  # `StageModel.initialize` is independent of the layout
    )
    return {"config": config, "init_method": None, "tp_group": _get_process_group(stage)}


def convert_layers_to_dtensors(model: nn.Module, stage: Stage) -> None:
    """Convert the sharded parameters of the megatron-core layers in `model` to DTensors.

    Raises:
        UserError: A layer was built without `layer_options`, has a `stride`, or is used with
            pipeline or sequence parallelism.
    """
    for name, layer in model.named_modules():
        for layer_type, dimensions in _SHARD_DIMENSIONS.items():
            if isinstance(layer, layer_type):
                _validate_layer(name, layer, stage)
                _convert_to_dtensors(layer, dimensions, stage)


def _get_process_group(stage: Stage) -> dist.ProcessGroup:
    if not dist.is_initialized():  # the layers ignore `tp_group` without a default group
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = stage.tensor.mesh
    # With one tensor rank, the layers only query the group's size.
    return dist.ProcessGroup(dist.HashStore(), 0, 1) if mesh is None else mesh.get_group()


def _validate_layer(name: str, layer: Any, stage: Stage) -> None:
    for flag, is_enabled in [
        ("--sequence-parallel", stage.tensor.sequence_parallel),
        ("--pipeline-model-parallel-size", stage.count > 1),
    ]:
        if is_enabled:
            raise UserError(f"{flag} is not supported with megatron-core layers. Remove the flag.")
    is_on_meta = all(parameter.is_meta for parameter in layer.parameters())
    if not is_on_meta or (
        stage.tensor.size > 1 and layer.tp_group is not _get_process_group(stage)
    ):
        raise UserError(f"Build {name} with **layer_options(stage), from {__name__}.")
    if any(getattr(parameter, "partition_stride", 1) != 1 for parameter in layer.parameters()):
        raise UserError(
            f"{name} has stride != 1, which makes its weights depend on "
            "--tensor-model-parallel-size. Remove the `stride` argument."
        )


def _convert_to_dtensors(layer: Any, dimensions: dict[str, int], stage: Stage) -> None:
    layer.tp_group = _get_process_group(stage)
    names = [name for name in dimensions if getattr(layer, name) is not None]
    for name in names:
        local_shard = getattr(layer, name)
        full_tensor = torch.cat([local_shard.detach()] * stage.tensor.size, dimensions[name])
        parameter = stage.tensor.shard_parameter(full_tensor, dimensions[name])
        setattr(layer, name, parameter.requires_grad_(local_shard.requires_grad))

    def expose_local_shards(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        # Instance attributes shadow parameters. A tied weight is passed as an argument.
        vars(layer).update({name: to_local(layer._parameters[name]) for name in names})
        return tuple(map(to_local, args)), {key: to_local(value) for key, value in kwargs.items()}

    def restore_parameters(*_: Any) -> None:
        for name in names:
            del vars(layer)[name]

    layer.register_forward_pre_hook(expose_local_shards, with_kwargs=True)
    layer.register_forward_hook(restore_parameters, always_call=True)
