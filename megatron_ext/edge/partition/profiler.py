"""Measurement of a model's layer times on this device, with one block in memory at a time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch
from torch import Tensor, nn

from megatron_ext.base.inference_config import ShardConfig
from megatron_ext.edge.inputs.base import MicroBatch
from megatron_ext.edge.partition.profile_files import ModelSizes, Profile, ProfileKey
from megatron_ext.edge.partition.scheduler import MEGABYTE
from megatron_ext.edge.shards.base import ShardedModel
from megatron_ext.edge.shards.blocks import LAYERS_PER_BLOCK

_MIN_ITERATIONS = 3  # Including one warm-up iteration.
MAX_ITERATIONS = 50
# The rest of the free memory is reserved for the temporary tensors inside a layer.
_USABLE_MEMORY_FRACTION = 0.8

_CGROUP_MEMORY_LIMIT_FILES = [
    Path("/sys/fs/cgroup/memory.max"),  # cgroup v2
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),  # cgroup v1
]


@dataclass(frozen=True)
class ProfilingBatch:
    """The micro-batch on which layers are timed.

    Attributes:
        tensors: The input of the first layer.
        equivalent_sample_count: The token count of `tensors` divided by the mean tokens per
            sample. For images, the number of images.
    """

    tensors: Sequence[Tensor]
    equivalent_sample_count: float

    @classmethod
    def select_median(cls, batches: Sequence[MicroBatch]) -> Self:
        """Select the micro-batch with the median token count; for images, the median size."""
        ordered_batches = sorted(batches, key=lambda batch: (batch.token_count, batch.size))
        median_batch = ordered_batches[len(batches) // 2]
        token_count = sum(batch.token_count for batch in batches)
        if not token_count:
            return cls(median_batch.tensors, median_batch.size)
        sample_count = max(1, sum(batch.size for batch in batches))  # one text may fill them all
        return cls(median_batch.tensors, median_batch.token_count * sample_count / token_count)

    @property
    def micro_batch_size(self) -> int:
        """`equivalent_sample_count`, rounded to a positive integer."""
        return max(1, round(self.equivalent_sample_count))


def get_usable_memory(config: ShardConfig, device: torch.device, ranks_per_device: int) -> float:
    """Return the bytes available to each of the `ranks_per_device` ranks on `device`."""
    if config.memory_mb is not None:
        return config.memory_mb * MEGABYTE
    if device.type == "cuda":
        return _USABLE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] / ranks_per_device
    limits = [path.read_text().strip() for path in _CGROUP_MEMORY_LIMIT_FILES if path.exists()]
    # The cgroup's own usage counter includes the page cache, which is reclaimable.
    used_bytes = psutil.Process().memory_info().rss * ranks_per_device
    remaining_bytes = [max(int(limit) - used_bytes, 0) for limit in limits if limit != "max"]
    free_bytes = min([psutil.virtual_memory().available, *remaining_bytes])
    return _USABLE_MEMORY_FRACTION * free_bytes / ranks_per_device


def time_forward(
    shard: nn.Module, tensors: Sequence[Tensor], device: torch.device
) -> tuple[Sequence[Tensor], float]:
    """Return the outputs of `shard` on `tensors`, and the forward time on `device` in seconds."""
    start_time = time.perf_counter()
    outputs = shard(tuple(tensors))
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return outputs, time.perf_counter() - start_time


def profile_layers(
    model: ShardedModel,
    batch: ProfilingBatch,
    key: ProfileKey,
    device: torch.device,
    budget_seconds: float,
    max_iterations: int = MAX_ITERATIONS,
    int8: bool = False,
) -> Profile:
    """Measure the time and output size of each layer of `model`.

    For a transformer, the second block's measurements are reused for every interior block.

    Args:
        model: The model to profile.
        batch: The micro-batch on which the layers are timed.
        key: The dtype to compute in, and the micro-batch size to scale the times to.
        device: The device to run on.
        budget_seconds: Approximate total time to spend on measured iterations.
        max_iterations: Maximum number of runs per layer. Each layer runs at least 3 times.
        int8: Whether the layers are quantized.
    """
    dtype = getattr(torch, key.dtype_name)
    block_starts = range(0, model.layer_count, LAYERS_PER_BLOCK)
    interior_starts = block_starts[1:-1] if model.has_identical_blocks else range(0)
    tensors = batch.tensors
    layer_seconds: list[float] = []
    element_counts = [sum(tensor.numel() for tensor in tensors)]
    for start in block_starts:
        if start in interior_starts[1:]:
            layer_seconds += layer_seconds[-LAYERS_PER_BLOCK:]
            element_counts += element_counts[-LAYERS_PER_BLOCK:]
            continue
        layer_numbers = range(start + 1, min(start + LAYERS_PER_BLOCK, model.layer_count) + 1)
        layers = [model.load_shard(number, number, device, dtype, int8) for number in layer_numbers]
        represented_block_count = len(interior_starts) if start in interior_starts else 1
        block_budget_seconds = budget_seconds * represented_block_count / len(block_starts)
        tensors, block_seconds, block_element_counts = _time_layers(
            layers, tensors, device, block_budget_seconds, max_iterations
        )
        layer_seconds += block_seconds
        element_counts += block_element_counts
        del layers  # Free this block before loading the next block.
    sample_count = batch.equivalent_sample_count
    sizes = ModelSizes(
        weight_bytes=model.compute_weight_bytes(),
        element_counts=[round(count / sample_count) for count in element_counts],
    )
    scaled_seconds = [seconds * key.micro_batch_size / sample_count for seconds in layer_seconds]
    return Profile(key, scaled_seconds, sizes)


def _time_layers(
    layers: Sequence[nn.Module],
    inputs: Sequence[Tensor],
    device: torch.device,
    budget_seconds: float,
    max_iterations: int,
) -> tuple[Sequence[Tensor], list[float], list[int]]:
    """Run `layers` in sequence; return the last outputs, and each layer's time and output size.

    Times are means, since the minimum would overestimate a shared or throttled device's speed.
    """
    iterations: list[list[float]] = []
    for _ in range(max(_MIN_ITERATIONS, min(max_iterations, MAX_ITERATIONS))):
        tensors = inputs
        layer_seconds = []
        element_counts = []
        for layer in layers:
            tensors, seconds = time_forward(layer, tensors, device)
            layer_seconds.append(seconds)
            element_counts.append(sum(tensor.numel() for tensor in tensors))
        iterations.append(layer_seconds)
        if len(iterations) >= _MIN_ITERATIONS and sum(map(sum, iterations[1:])) > budget_seconds:
            break
    mean_seconds = [sum(times) / len(times) for times in zip(*iterations[1:], strict=True)]
    return tensors, mean_seconds, element_counts
