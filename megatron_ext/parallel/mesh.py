"""The device mesh of a job: this rank's device, its process groups, and host collectives."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.ops.device import choose_device
from megatron_ext.ops.torch_versions import get_pipeline_nccl_backend
from megatron_ext.parallel.barrier import HeartbeatBarrier
from megatron_ext.parallel.objects import broadcast_value, receive_value, send_value
from megatron_ext.parallel.rendezvous import init_process_group_from_environment
from megatron_ext.parallel.shards import get_local_storage
from megatron_ext.parallel.stages import Stage
from megatron_ext.parallel.tensor_group import TensorGroup
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.locks import stall_timeout_seconds
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# From outermost to innermost: tensor ranks are adjacent, as in Megatron-LM.
DIMENSIONS = ("pipeline", "data", "tensor")


class Mesh:
    """This rank's device, coordinates and process groups. A single process creates no groups.

    Args:
        config: The parallel layout. The launcher's environment variables provide the ranks.
        single_process: Whether to build a mesh of this process only, even within a distributed job.
    """

    def __init__(self, config: ParallelConfig, single_process: bool = False) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.timeout = timedelta(minutes=config.distributed_timeout_minutes)
        if "RANK" in os.environ and not dist.is_initialized() and not single_process:
            backend = self._choose_backend()
            # Registering a captured collective's buffers is unsafe with expandable segments.
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
            init_process_group_from_environment(
                backend, self.timeout, device=self.device if backend == "nccl" else None
            )
        self.is_distributed = dist.is_initialized() and not single_process
        self.size = dist.get_world_size() if self.is_distributed else 1
        self.rank = dist.get_rank() if self.is_distributed else 0
        self.data_size = config.get_data_size(self.size)
        self.pipeline_rank, rank_in_stage = divmod(self.rank, self.data_size * config.tensor_size)
        self.data_rank = rank_in_stage // config.tensor_size
        self.tensor = TensorGroup()
        # In a pipeline, all-gathering weights for every micro-batch would cost more than it saves.
        self.uses_fsdp = config.use_torch_fsdp2 and self.data_size > 1 and config.pipeline_size == 1
        self.groups: dict[str, dist.ProcessGroup] = {}  # by name, for dimensions of size > 1
        if self.size == 1:
            return

        with torch.device("cpu"):
            self._ranks = torch.arange(self.size).view(config.pipeline_size, self.data_size, -1)
        for dimension, name in enumerate(DIMENSIONS):
            if self._ranks.shape[dimension] > 1:
                self.groups[name] = self._create_dimension_group(
                    name, self._ranks.movedim(dimension, -1)
                )
        self.device_mesh = self._create_device_mesh(self._ranks.squeeze(), list(self.groups))
        if "tensor" in self.groups:
            self.tensor = TensorGroup(self.device_mesh["tensor"], config.sequence_parallel)
        # Host values use separate gloo groups, so that they never wait for the device.
        self.control_group = self.create_host_group()
        self._barrier = HeartbeatBarrier(self.create_host_group(), self.timeout)

    def get_stages(self, num_layers: int) -> list[Stage]:
        """Return the pipeline stages that this rank runs, for a model of `num_layers` layers."""
        stage_count = self.config.count_stages(num_layers)
        stage_indices = range(self.pipeline_rank, stage_count, self.config.pipeline_size)
        return [Stage(index, stage_count, self.tensor, self.config) for index in stage_indices]

    def get_data_shard(self, tensor: Tensor) -> Tensor:
        """Return a view of this data rank's rows of `tensor`, as assigned by `Shard(0)`."""
        row_count = -(-len(tensor) // self.data_size)
        return tensor[self.data_rank * row_count : (self.data_rank + 1) * row_count]

    def shard_over_data_ranks(self, parameter: Tensor) -> Tensor:
        """Return a DTensor view of this data rank's rows of the local shard of `parameter`."""
        from torch.distributed.tensor import DTensor, Shard  # slow to import

        placements = [*getattr(parameter, "placements", ()), Shard(0)]
        return DTensor.from_local(
            self.get_data_shard(get_local_storage(parameter)),
            self._tensor_data_mesh if len(placements) > 1 else self.device_mesh["data"],
            placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        )

    def create_host_group(self, timeout: timedelta | None = None) -> dist.ProcessGroup:
        """Create a gloo group of all ranks, with the mesh's timeout unless `timeout` is set.

        Once NCCL is bound to a device, torch 2.11 hangs on a gloo group of a subset of the ranks.
        """
        backend = "fake" if dist.get_backend() == "fake" else "gloo"  # fake in a dry run
        group = dist.new_group(backend=backend, timeout=timeout or self.timeout)
        return cast(dist.ProcessGroup, group)

    def create_pipeline_group(self, pipeline_ranks: Iterable[int]) -> dist.ProcessGroup | None:
        """Create a group over `pipeline_ranks` for each data and tensor rank. Call on all ranks.

        Returns:
            The group that contains this rank, or None if its pipeline rank is not listed.
        """
        rows = _list_rows(self._ranks[sorted(pipeline_ranks)].movedim(0, -1))
        group, _ = dist.new_subgroups_by_enumeration(rows, self.timeout)
        return cast(dist.ProcessGroup | None, group)

    def all_reduce_on_host(self, values: list[int]) -> list[int]:
        """Return the elementwise sum of `values` over all ranks."""
        if self.size == 1:
            return values
        sums = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(sums, group=self.control_group)
        return sums.tolist()

    def all_reduce_min_on_host(self, value: int) -> int:
        """Return the minimum of `value` over all ranks."""
        minimum = torch.tensor(value, dtype=torch.int64, device="cpu")
        if self.size > 1:
            dist.all_reduce(minimum, dist.ReduceOp.MIN, self.control_group)
        return int(minimum)

    def all_reduce_on_device(self, values: Tensor) -> Tensor:
        """Sum `values` over all ranks in place, and return it."""
        if self.is_distributed:
            dist.all_reduce(values)
        return values

    def allow_long_work(self) -> AbstractContextManager[None]:
        """Return a context for work that may exceed the timeout on some ranks. Call on all ranks.

        The context ends with a barrier. That barrier, and `broadcast_object` and `gather_objects`
        within the context, time out only on a rank that makes no progress.
        """
        return self._barrier.wait_after_block() if self.size > 1 else nullcontext()

    def run_rank_zero_first[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, then on local rank 0 of the other nodes, then on all others.

        Use it to populate a cache. The other ranks wait for as long as `function` makes progress.
        """
        own_phase = 0 if self.rank == 0 else 1 if os.environ.get("LOCAL_RANK") == "0" else 2
        results = []
        for phase in range(3):
            with self.allow_long_work(), stall_timeout_seconds.set(self.timeout.total_seconds()):
                if phase == own_phase:
                    results.append(function())
        return results[0]

    def broadcast_object[T](self, value: T | None) -> T:
        """Return rank 0's `value` on every rank. `parallel/objects.py` lists the allowed types."""
        if self.size == 1:
            return cast(T, value)
        self._wait_for_all_ranks()
        return broadcast_value(value, self.control_group)

    def gather_objects[T](self, value: T) -> Iterator[T]:
        """Yield each rank's `value` on rank 0, receiving one at a time. Other ranks yield none."""
        self._wait_for_all_ranks()
        if self.rank > 0:
            send_value(value, 0, self.control_group)
            return
        yield value
        for rank in range(1, self.size):
            yield receive_value(rank, self.control_group)

    def _wait_for_all_ranks(self) -> None:
        with self.allow_long_work():
            pass

    @cached_property
    def _tensor_data_mesh(self) -> DeviceMesh:
        """The (tensor, data) mesh. Placements apply in mesh order, so tensor sharding is first."""
        return self._create_device_mesh(self._ranks[self.pipeline_rank].t(), ["tensor", "data"])

    def _create_device_mesh(self, ranks: Tensor, names: list[str]) -> DeviceMesh:
        groups = [self.groups[name] for name in names]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=tuple(names))

    def _create_dimension_group(self, name: str, ranks: Tensor) -> Any:
        """Create a group for each row of `ranks`, and return the one that contains this rank."""
        rows = _list_rows(ranks)
        backend = None
        if dist.group.WORLD and dist.group.WORLD.bound_device_id:  # NCCL
            backend = get_pipeline_nccl_backend() if name == "pipeline" else "nccl"
        if backend == "nccl":  # one communicator split, where `new_group` needs one per row
            return dist.split_group(split_ranks=rows, timeout=self.timeout)
        return dist.new_subgroups_by_enumeration(rows, self.timeout, backend)[0]

    def _choose_backend(self) -> str:
        backend = self.config.distributed_backend
        if self.device.type == "cpu":
            if backend == "nccl":
                logger.info(
                    "--distributed-backend nccl requires GPUs. Using gloo, with identical results."
                )
            return "gloo"
        local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        gpu_count = torch.cuda.device_count()
        if backend != "gloo" and local_rank_count > gpu_count:
            raise UserError(
                f"NCCL requires one GPU per rank, but this node has {local_rank_count} ranks and "
                f"{gpu_count} GPU(s). Start fewer ranks, or pass --device cpu."
            )
        return backend or "nccl"


def _list_rows(ranks: Tensor) -> list[list[int]]:
    return ranks.reshape(-1, ranks.shape[-1]).tolist()
