"""Bandwidth measurement within a running job, and scheduling from its ranks' measurements."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from megatron_ext.edge.partition.scheduler import DeviceType, PlannedStage, Workload, find_best_plan
from megatron_ext.transport.channel import Channel, Peers

_PROBE_SIZES = [2**exponent for exponent in range(15, 24, 2)]  # In bytes.
_MIN_PROBE_SECONDS = 0.05  # A shorter transfer gives an unreliable bandwidth.
# The brief profiling cannot distinguish ranks whose speeds are within this ratio.
_SPEED_TOLERANCE_RATIO = 1.08
# The search time doubles with each rank that is its own device type, so larger jobs are grouped.
_MAX_UNGROUPED_RANKS = 12
_GROUP_COUNT = 4


class RankMeasurement(NamedTuple):
    """The profiling results that one rank sends to the data rank.

    Attributes:
        memory_bytes: Memory available to the rank's stage, in bytes.
        layer_seconds: Forward time of each layer for one micro-batch.
        incoming_bandwidths: Bytes per second from each rank to the measured rank.
    """

    memory_bytes: float
    layer_seconds: list[float]
    incoming_bandwidths: list[float]

    def to_json(self) -> dict[str, Any]:
        """Return the message header that represents this measurement."""
        return {
            "memory_bytes": self.memory_bytes,
            "layer_seconds": self.layer_seconds,
            "incoming_bandwidths": self.incoming_bandwidths,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Deserialize a message header that `to_json` created."""
        return cls(record["memory_bytes"], record["layer_seconds"], record["incoming_bandwidths"])


def measure_bandwidths(peers: Peers) -> list[float]:
    """Return the incoming bytes per second from each rank. All ranks must call this function.

    Ranks are paired round-robin, so that each rank transfers to one peer at a time.
    """
    bandwidths = [float("inf")] * peers.world_size
    for round_index in range(peers.world_size):
        peer_rank = (round_index - peers.rank) % peers.world_size
        if peer_rank < peers.rank:
            _serve_probes(peers[peer_rank])
        if peer_rank != peers.rank:
            bandwidths[peer_rank] = _measure_incoming_bandwidth(peers[peer_rank])
        if peer_rank > peers.rank:
            _serve_probes(peers[peer_rank])
    return bandwidths


def _serve_probes(channel: Channel) -> None:
    while probe_bytes := channel.receive().header["probe_bytes"]:
        # The bytes are encrypted, so a network tunnel cannot compress them.
        channel.send(torch.zeros(probe_bytes, dtype=torch.uint8))


def _measure_incoming_bandwidth(channel: Channel) -> float:
    for probe_bytes in _PROBE_SIZES:
        durations = []
        for _ in range(2):  # Use the minimum of two durations to exclude a transient stall.
            previous_seconds = channel.receive_seconds
            channel.send(header={"probe_bytes": probe_bytes})
            channel.receive()
            durations.append(channel.receive_seconds - previous_seconds)
        if min(durations) > _MIN_PROBE_SECONDS:
            break
    channel.send(header={"probe_bytes": 0})
    return probe_bytes / min(durations)


def create_plan(
    workload: Workload,
    measurements: Sequence[RankMeasurement],
    data_rank: int,
    reading_seconds: float = 0,
) -> list[PlannedStage]:
    """Return the best plan for a job's ranks. Each stage's `host` is a rank, as a string.

    A group of ranks is scheduled with the minimum memory, the maximum layer times and the minimum
    bandwidths of its members.

    Args:
        workload: The model's weight and activation sizes.
        measurements: Each rank's measurement, in rank order.
        data_rank: The rank that reads the inputs and receives the outputs.
        reading_seconds: Compute time per micro-batch that the data rank spends reading inputs.
    """
    measurements = _average_similar_ranks(measurements)
    # Among equal plans, the scheduler gives the last stage to the earliest type. The order is
    # reversed so that the data rank gets the first stage.
    groups = {str(group[0]): group for group in reversed(_group_ranks(measurements, data_rank))}

    def get_min_bandwidth(senders: list[int], receivers: list[int]) -> float:
        return min(
            measurements[receiver].incoming_bandwidths[sender]
            for sender in senders
            for receiver in receivers
        )

    device_types = [
        DeviceType(
            name,
            hosts=[str(rank) for rank in group],
            memory_bytes=min(measurements[rank].memory_bytes for rank in group),
            layer_seconds=np.max([measurements[rank].layer_seconds for rank in group], 0).tolist(),
            bandwidths={peer: get_min_bandwidth(group, groups[peer]) for peer in groups},
            overhead_seconds=reading_seconds if group == [data_rank] else 0,
        )
        for name, group in groups.items()
    ]
    return find_best_plan(workload, device_types, data_device_type=str(data_rank))


def _average_similar_ranks(measurements: Sequence[RankMeasurement]) -> list[RankMeasurement]:
    """Average the layer times of ranks of similar speed, so that equal devices get equal work."""
    layer_seconds = np.array([measurement.layer_seconds for measurement in measurements])
    totals = layer_seconds.sum(1)
    upper_bound = 0.0
    for total in sorted(totals):
        if total > upper_bound:
            upper_bound = total * _SPEED_TOLERANCE_RATIO
            is_similar = (total <= totals) & (totals <= upper_bound)
            layer_seconds[is_similar] = layer_seconds[is_similar].mean(0)
    return [
        measurement._replace(layer_seconds=seconds.tolist())
        for measurement, seconds in zip(measurements, layer_seconds, strict=True)
    ]


def _group_ranks(measurements: Sequence[RankMeasurement], data_rank: int) -> list[list[int]]:
    """Return the ranks of each device type. The first group contains only the data rank."""
    other_ranks = [rank for rank in range(len(measurements)) if rank != data_rank]
    if len(measurements) <= _MAX_UNGROUPED_RANKS:
        return [[data_rank], *([rank] for rank in other_ranks)]
    totals = [sum(measurement.layer_seconds) for measurement in measurements]
    other_ranks.sort(key=totals.__getitem__)
    speed_gaps = np.diff(np.log([totals[rank] for rank in other_ranks]))
    largest_gap_indices = speed_gaps.argsort()[1 - _GROUP_COUNT :]
    boundaries = [0, *sorted((largest_gap_indices + 1).tolist()), len(other_ranks)]
    return [[data_rank], *(other_ranks[start:stop] for start, stop in pairwise(boundaries))]
