"""Search for the devices, device order and layer partition that minimise the bottleneck.

The bottleneck is the time per micro-batch of the slowest stage or link. Boundary `b` lies after
`b` layers, so boundary 0 is the model's input and the last boundary its output.

Shapes: T device types, S subsets of the devices, B boundaries.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_ext.utils.errors import UserError

MEGABYTE = 2**20
MEGABIT = 2**20 / 8  # In bytes, by PipeEdge's definition.
# A stage holds this many activations at each boundary: in use, queued, and in transit.
_BUFFERS_PER_BOUNDARY = 3
_MAX_TABLE_ENTRIES = 2**26


@dataclass(frozen=True)
class DeviceType:
    """A set of interchangeable devices.

    Attributes:
        name: The name by which `bandwidths` of other device types refer to this type.
        hosts: One host name per device.
        memory_bytes: Usable memory of each device.
        layer_seconds: Forward time of each layer for one micro-batch.
        bandwidths: Bytes per second to a device of each type, by type name.
        overhead_seconds: Time per micro-batch that does not depend on the assigned layers.
    """

    name: str
    hosts: Sequence[str]
    memory_bytes: float
    layer_seconds: Sequence[float]
    bandwidths: Mapping[str, float]
    overhead_seconds: float = 0


@dataclass(frozen=True)
class Workload:
    """A model's weight and activation sizes in bytes, for one micro-batch.

    Attributes:
        weight_bytes: Size of each layer's weights.
        activation_bytes: Size in memory of the activations at each boundary.
        transfer_bytes: Transfer size of the activations at each boundary, after any quantization.
    """

    weight_bytes: Sequence[float]
    activation_bytes: Sequence[float]
    transfer_bytes: Sequence[float]


@dataclass(frozen=True)
class PlannedStage:
    """A pipeline stage and its predicted costs. Layer numbers start at 1, and are inclusive."""

    host: str
    first_layer: int
    last_layer: int
    compute_seconds: float
    send_seconds: float
    memory_bytes: float


def compute_bottleneck(plan: Sequence[PlannedStage]) -> float:
    """Return the seconds per micro-batch of the slowest stage or link of `plan`."""
    return max(max(stage.compute_seconds, stage.send_seconds) for stage in plan)


def find_best_plan(
    workload: Workload, device_types: Sequence[DeviceType], data_device_type: str | None = None
) -> list[PlannedStage]:
    """Return the plan with the smallest bottleneck, on the fewest devices that achieve it.

    Args:
        workload: The model's weight and activation sizes.
        device_types: The available devices.
        data_device_type: The type whose single device reads the inputs and receives the outputs.
            None excludes the input and output transfers from the cost.

    Raises:
        UserError: If no partition fits in device memory, or the search space is too large.
    """
    device_types = [device_type for device_type in device_types if device_type.hosts]
    type_count = len(device_types)
    device_counts = [len(device_type.hosts) for device_type in device_types]
    boundary_count = len(workload.transfer_bytes)
    subset_count = math.prod(count + 1 for count in device_counts)
    if subset_count * type_count * boundary_count > _MAX_TABLE_ENTRIES:
        raise UserError(
            f"The search space for {sum(device_counts)} devices of {type_count} types is too "
            "large. List similar devices under one device type."
        )
    stage_bytes_BB = _compute_stage_bytes(workload)
    stage_seconds_TBB = np.stack(list(map(_compute_stage_seconds, device_types)))
    memory_T = np.array([device_type.memory_bytes for device_type in device_types])
    stage_seconds_TBB[stage_bytes_BB > memory_T[:, None, None]] = np.inf
    names = [device_type.name for device_type in device_types]
    bandwidths_TT = np.array([[sender.bandwidths[n] for n in names] for sender in device_types])
    link_seconds_TTB = np.asarray(workload.transfer_bytes) / bandwidths_TT[:, :, None]
    data_link_seconds_TB = np.zeros((type_count, boundary_count))
    if data_device_type is not None:
        data_index = names.index(data_device_type)
        is_data_device_T = np.arange(type_count) == data_index
        data_link_seconds_TB = np.where(is_data_device_T[:, None], 0, link_seconds_TTB[data_index])
    # The input and output transfer times are lower bounds for the first and the last stage.
    stage_seconds_TBB[:, 0] = np.maximum(stage_seconds_TBB[:, 0], data_link_seconds_TB[:, :1])
    stage_seconds_TBB[..., -1] = np.maximum(
        stage_seconds_TBB[..., -1], data_link_seconds_TB[:, -1:]
    )

    stages = _search_stages(
        stage_seconds_TBB.astype(np.float32), link_seconds_TTB.astype(np.float32), device_counts
    )
    if not stages:
        raise UserError(_describe_memory_shortage(workload, device_types, stage_bytes_BB))
    unused_hosts = [iter(device_type.hosts) for device_type in device_types]
    plan = []
    for stage_index, (type_index, start, stop) in enumerate(stages):
        if stop < boundary_count - 1:
            next_type_index = stages[stage_index + 1][0]
            send_seconds = link_seconds_TTB[type_index, next_type_index, stop]
        else:
            send_seconds = data_link_seconds_TB[type_index, stop]
        device_type = device_types[type_index]
        compute_seconds = sum(device_type.layer_seconds[start:stop]) + device_type.overhead_seconds
        stage = PlannedStage(
            host=next(unused_hosts[type_index]),
            first_layer=start + 1,
            last_layer=stop,
            compute_seconds=compute_seconds,
            send_seconds=float(send_seconds),
            memory_bytes=float(stage_bytes_BB[start, stop]),
        )
        plan.append(stage)
    return plan


def _compute_stage_seconds(device_type: DeviceType) -> np.ndarray:
    """Return stage times by [start, stop] boundary; infinite unless start < stop."""
    cumulative_B = np.cumsum([0.0, *device_type.layer_seconds])
    seconds_BB = cumulative_B - cumulative_B[:, None] + device_type.overhead_seconds
    return np.where(np.tri(len(cumulative_B), dtype=bool), np.inf, seconds_BB)


def _compute_stage_bytes(workload: Workload) -> np.ndarray:
    """Return the memory of a stage's weights and buffers, by [start, stop] boundary."""
    cumulative_B = np.cumsum([0.0, *workload.weight_bytes])
    buffers_B = _BUFFERS_PER_BOUNDARY * np.array(workload.activation_bytes)
    buffers_B[0] = workload.activation_bytes[0]
    return cumulative_B - cumulative_B[:, None] + buffers_B + buffers_B[:, None]


def _search_stages(
    stage_seconds_TBB: np.ndarray, link_seconds_TTB: np.ndarray, device_counts: list[int]
) -> list[tuple[int, int, int]]:
    """Find the optimal stages by dynamic programming over subsets of the devices.

    A subset is a count of devices for each type, encoded as a mixed-radix integer.

    Returns:
        Each stage's type index, start boundary and stop boundary; empty if no plan is feasible.
    """
    type_count, boundary_count = stage_seconds_TBB.shape[:2]
    last_boundary = boundary_count - 1
    radices = [count + 1 for count in device_counts]
    used_counts_TS = np.indices(radices).reshape(type_count, -1)
    strides = [math.prod(radices[type_index + 1 :]) for type_index in range(type_count)]
    subset_sizes_S = used_counts_TS.sum(0)
    # The smallest bottleneck with which a subset computes up to a boundary, by last device type.
    bottleneck_STB = np.full((len(subset_sizes_S), type_count, boundary_count), np.inf, np.float32)
    for type_index in range(type_count):
        bottleneck_STB[strides[type_index], type_index] = stage_seconds_TBB[type_index, 0]
    for subset_size in range(1, min(sum(device_counts), last_boundary)):
        for type_index in range(type_count):
            has_unused_device_S = used_counts_TS[type_index] < device_counts[type_index]
            subsets = np.flatnonzero((subset_sizes_S == subset_size) & has_unused_device_S)
            with_link_STB = np.maximum(bottleneck_STB[subsets], link_seconds_TTB[:, type_index])
            before_stage_BS = with_link_STB.min(1).T.copy()
            after_stage_BS = np.full_like(before_stage_BS, np.inf)
            for start in range(subset_size, last_boundary):
                stops = slice(start + 1, None)
                seconds = stage_seconds_TBB[type_index, start, stops, None]
                candidates = np.maximum(before_stage_BS[start], seconds)
                np.minimum(after_stage_BS[stops], candidates, out=after_stage_BS[stops])
            bottleneck_STB[subsets + strides[type_index], type_index] = after_stage_BS.T

    final_bottleneck_S = bottleneck_STB[:, :, -1].min(1)
    subset = int(np.lexsort((subset_sizes_S, final_bottleneck_S))[0])
    if np.isinf(final_bottleneck_S[subset]):
        return []
    # Backtrack from the last stage to the first.
    type_index = int(bottleneck_STB[subset, :, -1].argmin())
    stop = last_boundary
    stages = []
    while subset := subset - strides[type_index]:
        incoming_seconds_TB = link_seconds_TTB[:, type_index]
        candidates_TB = np.maximum(bottleneck_STB[subset], incoming_seconds_TB)
        candidates_TB = np.maximum(candidates_TB, stage_seconds_TBB[type_index, :, stop])
        # Break ties by the shortest transfer time.
        best_index = np.lexsort((incoming_seconds_TB.ravel(), candidates_TB.ravel()))[0]
        previous_type_index, start = divmod(int(best_index), boundary_count)
        stages.append((type_index, start, stop))
        type_index = previous_type_index
        stop = start
    return [(type_index, 0, stop), *reversed(stages)]


def _describe_memory_shortage(
    workload: Workload, device_types: Sequence[DeviceType], stage_bytes_BB: np.ndarray
) -> str:
    largest_layer = int(np.argmax(workload.weight_bytes))
    layer_megabytes = stage_bytes_BB[largest_layer, largest_layer + 1] / MEGABYTE
    total_megabytes = sum(workload.weight_bytes) / MEGABYTE
    devices = ", ".join(
        f"{len(device_type.hosts)} x {device_type.memory_bytes / MEGABYTE:,.1f} MB "
        f"({device_type.name})"
        for device_type in device_types
    )
    return (
        f"No partition fits in memory: the model's weights take {total_megabytes:,.1f} MB, and "
        f"layer {largest_layer + 1} alone requires {layer_megabytes:,.1f} MB with its buffers. "
        f"The devices have {devices}. Add devices or memory, or reduce --micro-batch-size."
    )
