"""Estimating one rank's memory, FLOPs and traffic by running its step on fake tensors."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from megatron_ext.data.loader import StepLoader
from megatron_ext.data.samples import Sample, Samples
from megatron_ext.data.step_plan import BatchSizeSchedule
from megatron_ext.models.block import Block
from megatron_ext.ops.torch_versions import init_fake_process_group, preallocates_receive_buffers
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.parallel.shards import get_local_storage
from megatron_ext.training.task import Job, Task
from megatron_ext.training.trainer import Trainer


@dataclass(frozen=True)
class RankCost:
    """The cost of one step on one rank. Sizes are in bytes."""

    stages: dict[int, tuple[int, int]]  # stage index -> (block count, local parameter count)
    resting: int  # bytes of the weights and the optimizer state
    peak: int
    flops: float
    sent: dict[str, float]  # bytes sent, keyed by "tensor", "pipeline" and "data"
    micro_batches: int


def simulate_step(
    job: Job, task: Task, samples: Samples, limit: float = float("inf"), single_process: bool = True
) -> RankCost | None:
    """Simulate one training step on the longest samples.

    Args:
        job: The run's configuration.
        task: Provides the model, the batches and the losses.
        samples: The training samples.
        limit: The maximum memory in bytes. If the peak exceeds it, the result is None.
        single_process: Whether to simulate a single process, or this rank of a
            `fake_process_group`.
    """
    settings = job.settings
    layout = replace(settings.parallel, device="cpu")
    mesh = Mesh(layout, single_process)
    sizes = BatchSizeSchedule(settings.batch, mesh.data_size)
    micro_batch_count = -(-sizes.final_size // sizes.unit_size)
    # Once the pipeline is full, all micro-batches cost the same.
    simulated_count = micro_batch_count
    if not layout.is_interleaved:
        simulated_count = min(micro_batch_count, layout.pipeline_size + 1)
    batch_size = simulated_count * sizes.unit_size
    batch = replace(
        settings.batch,
        global_batch_size=batch_size,
        rampup_batch_size=None,
        step_batch_size_schedule=None,
    )
    get_batch = partial(task.get_batch, job)
    loader = StepLoader(LongestSamples(samples), get_batch, batch, mesh, task.has_global_loss)
    step = loader[1, range(batch_size)]
    optimizer = replace(settings.optimizer, cpu_adam="torch")  # DeepSpeed rejects fake tensors
    job = job.with_settings(parallel=layout, optimizer=optimizer)
    offloads = job.device.type == "cuda" and optimizer.optimizer_cpu_offload

    counter = _CostCounter(mesh, float("inf") if offloads else limit)
    try:
        with counter:
            trainer = Trainer(job, task, mesh)
            if offloads:
                state = [tensor for _, tensor in trainer.optimizer.named_state()]
                counter.exclude_tensors(
                    [weight.main_param for weight in trainer.weights.all] + state
                )
            # Persistent gradient buffers count towards the peak only.
            resting = counter.allocated - trainer.weights.gradient_bytes
            result = trainer.compute_gradients(step)
            gradient_flops = counter.flops
            gradient_sent = counter.sent.copy()
            trainer.apply_update(result)
    except Exception:  # a pipeline schedule wraps the stage's MemoryError in another exception
        if counter.peak > limit:
            return None
        raise
    repeats = micro_batch_count / simulated_count
    peak = counter.peak
    if preallocates_receive_buffers():
        peak += int(counter.received * (repeats - 1))
    # The optimizer's work and traffic occur once per step, not once per micro-batch.
    sent = {
        "tensor": counter.sent["tensor"] + gradient_sent["tensor"] * (repeats - 1),
        "pipeline": counter.sent["pipeline"] * repeats + counter.sent["ties"],
        "data": counter.sent["data"] + gradient_sent["data"] * (repeats - 1) * mesh.uses_fsdp,
    }
    stages = {
        module.stage.index: (
            sum(isinstance(part, Block) for part in module.modules()),
            sum(w.values.numel() for w in trainer.weights.all if w.model is module.model),
        )
        for module in trainer.modules
    }
    cost = RankCost(
        stages,
        resting,
        peak,
        counter.flops + gradient_flops * (repeats - 1),
        sent,
        max(micro_batch_count, len(step.batches)),
    )
    return cost if peak <= limit else None


@contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    """Initialize a process group of `world_size` ranks as `rank`, with no-op collectives."""
    init_fake_process_group(rank, world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


class LongestSamples:
    """A dataset that repeats the longest of the first 64 samples."""

    def __init__(self, samples: Samples) -> None:
        lengths = np.asarray(samples.lengths(np.arange(64)))
        self._length = lengths.max()
        self._sample = samples.take(lengths.argsort()[-1:])[0]

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.full(len(indices), self._length)

    def take(self, indices: np.ndarray) -> list[Sample]:
        return [self._sample] * len(indices)


class _CostCounter(TorchDispatchMode):
    """Runs operators on fake tensors, and counts allocated bytes, FLOPs and bytes sent."""

    def __init__(self, mesh: Mesh, limit: float) -> None:
        super().__init__()
        self.allocated = self.peak = self.flops = self.received = 0
        self.sent: Counter[str] = Counter()
        self._limit = limit
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes: dict[int, int] = {}
        self._excluded: set[int] = set()
        self._storages: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._kinds = {group.group_name: name for name, group in mesh.groups.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor dispatches the operator again on the local shard
        if func is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device  # most calls; entering the fake mode takes far longer
        kwargs = kwargs or {}
        if _needs_real_tensors(func, args, kwargs):
            return func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            return 1  # fake tensors have no values; 1 is a valid seed, count or boolean
        if func is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # the real `wait_tensor` also returns its input
        if func is torch.ops.aten.empty_like.default and type(args[0]) is nn.Parameter:
            args = (args[0].detach(),)  # a parameter converted to fake cannot be replaced
        with self._fake:
            result = func(*args, **kwargs)
        if func.namespace in ("c10d", "_c10d_functional"):
            result = kwargs.get("out", result)  # the fake gather allocates a duplicate output
            self._count_traffic(func, args, result)
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        if func.namespace != "prim":
            self._count_memory(result)
        return result

    def _count_memory(self, result: Any) -> None:
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if (key := id(storage)) not in self._storages:
                    self._storages[key] = weakref.ref(storage, partial(self._forget_storage, key))
                self._set_size(key, storage.nbytes())
        self.peak = max(self.peak, self.allocated)
        if self.peak > self._limit:
            raise MemoryError

    def exclude_tensors(self, tensors: list[Tensor]) -> None:
        """Stop counting `tensors`, which a real run keeps in host memory."""
        for tensor in tensors:
            self._excluded.add(key := id(get_local_storage(tensor).untyped_storage()))
            self._set_size(key, 0)
        self.peak = self.allocated

    def _forget_storage(self, key: int, _: Any) -> None:
        self._set_size(key, 0)
        del self._storages[key], self._sizes[key]

    def _set_size(self, key: int, size: int) -> None:
        size = 0 if key in self._excluded else size
        self.allocated += size - self._sizes.get(key, 0)
        self._sizes[key] = size

    def __enter__(self) -> Any:
        # FSDP2 frees gathered weights by resizing their storage, which bypasses dispatch modes.
        self._resize_storage = original = torch.UntypedStorage.resize_

        def resize_storage(storage: Any, size: int) -> Any:
            if id(storage) in self._sizes:
                self._set_size(id(storage), size)
            return original(storage, size)

        torch.UntypedStorage.resize_ = resize_storage  # type: ignore[method-assign, assignment]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize_storage  # type: ignore[method-assign]
        super().__exit__(*error)

    def _count_traffic(self, func: Any, args: Any, result: Any) -> None:
        size = max(t.nbytes for t in tree_leaves((args, result)) if isinstance(t, Tensor))
        name = func.__name__.replace("_", "")
        if name.startswith("recv"):
            self.received += size
        elif name.startswith("send"):
            self.sent["pipeline"] += size
        else:
            if func.namespace == "c10d":
                boxed = next(value for value in args if isinstance(value, torch.ScriptObject))
                group = dist.ProcessGroup.unbox(boxed)
            else:
                group = dist.distributed_c10d._resolve_process_group(args[-1])
            # In a ring, each rank sends all chunks but one; an all-reduce does so twice.
            passes = 2 if name.startswith("allreduce") else 1
            kind = self._kinds.get(group.group_name, "ties")
            self.sent[kind] += passes * size * (group.size() - 1) // group.size()


def _needs_real_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return True for meta tensors, and for index arithmetic whose values torch reads."""
    tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
    if any(isinstance(tensor, FakeTensor) for tensor in tensors):
        return False
    if (kwargs.get("device") or (tensors and tensors[0].device)) == torch.device("meta"):
        return True
    if not tensors:
        return func.overloadpacket is torch.ops.aten.arange
    return all(tensor.dtype in (torch.bool, torch.int32, torch.int64) for tensor in tensors)
