"""The inference pipeline: the data rank sends micro-batches to the stages and receives the outputs.

Link `i` carries the input of stage `i`, and the last link carries the output to the data rank. A
message without tensors marks the end of the input. Its header is a list to which each stage appends
a record with the keys `receive_seconds`, `received_bytes` and `compute_seconds`.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.edge.batching import time_batches
from megatron_ext.edge.inputs.base import MicroBatch
from megatron_ext.edge.partition.placement import StagePlacement
from megatron_ext.edge.partition.profiler import time_forward
from megatron_ext.edge.partition.rendering import Utilization
from megatron_ext.edge.partition.scheduler import MEGABYTE
from megatron_ext.inference.concurrency import MAX_PENDING_BATCHES, map_batches
from megatron_ext.transport.channel import Channel, Peers
from megatron_ext.transport.messages import Message


@dataclass(frozen=True)
class PipelineStatistics:
    """Timing and traffic statistics of one pipeline run.

    Attributes:
        seconds: Time from reading the first micro-batch to handling the last output.
        mean_latency: Mean seconds from sending a micro-batch to receiving its output.
        max_latency: Maximum seconds from sending a micro-batch to receiving its output.
        utilizations: Utilization of the input reader, each link and stage, and the output writer,
            in pipeline order.
        link_bytes: Bytes transferred on each link; 0 for a link within one rank.
    """

    seconds: float
    mean_latency: float
    max_latency: float
    utilizations: list[Utilization]
    link_bytes: list[int]


class _LocalChannel:
    """An in-process `Channel` between two threads of the data rank. `send` ignores `bits`."""

    bytes_received = 0
    receive_seconds = 0.0

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._queue = queue.Queue[Message](2)

    def send(self, *tensors: Tensor, header: Any = None, bits: int = 0) -> None:
        self._peers.call_blocking(partial(self._queue.put, Message(list(tensors), header)))

    def receive(self) -> Message:
        return self._peers.call_blocking(self._queue.get)


class _TrafficCounter:
    """Measures the traffic that a channel receives after this object is created."""

    def __init__(self, channel: Channel | _LocalChannel) -> None:
        self._channel = channel
        self._initial_seconds = channel.receive_seconds
        self._initial_bytes = channel.bytes_received

    def to_json(self) -> dict[str, Any]:
        return {
            "receive_seconds": self._channel.receive_seconds - self._initial_seconds,
            "received_bytes": self._channel.bytes_received - self._initial_bytes,
        }


class Pipeline:
    """Runs the local rank's pipeline stage and, on the data rank, the input and output threads.

    On the data rank, the constructor blocks until every stage's rank has created its `Pipeline`.

    Args:
        peers: The channels to the other ranks.
        stages: All stages, in pipeline order. Each rank runs at most one stage.
        data_rank: The rank that supplies the inputs and receives the outputs.
        reads_ahead: Whether this rank's stage may wait for further micro-batches, to run them
            concurrently. Only for a single stage, with inputs that do not wait for outputs.
    """

    def __init__(
        self,
        peers: Peers,
        stages: Sequence[StagePlacement],
        data_rank: int,
        reads_ahead: bool = False,
    ) -> None:
        self._reads_ahead = reads_ahead
        self._peers = peers
        self._stages = stages
        self._data_rank = data_rank
        stage_ranks = [stage.rank for stage in stages]
        self._link_ranks = list(pairwise([data_rank, *stage_ranks, data_rank]))
        self._stage_index = stage_ranks.index(peers.rank) if peers.rank in stage_ranks else None
        self._channels: dict[int, Channel | _LocalChannel] = {}
        for link_index, (sender, receiver) in enumerate(self._link_ranks):
            if sender == receiver == peers.rank:
                self._channels[link_index] = _LocalChannel(peers)
            elif peers.rank in (sender, receiver):
                self._channels[link_index] = peers[receiver if sender == peers.rank else sender]
        if peers.rank == data_rank:
            for rank in set(stage_ranks) - {data_rank}:
                peers[rank].receive()
        self._traffic_counters = {
            link_index: _TrafficCounter(channel) for link_index, channel in self._channels.items()
        }
        if peers.rank != data_rank:
            peers[data_rank].send(header="ready")

    def run_stage(self, shard: nn.Module, device: torch.device) -> None:
        """Run this rank's stage, `shard`, on each micro-batch until the end of the input."""
        index = self._stage_index
        assert index is not None
        input_channel = self._channels[index]
        output_channel = self._channels[index + 1]
        thread_count = torch.get_num_threads()
        earlier_records: list[dict[str, Any]] = []

        def receive_batches() -> Iterator[list[Tensor]]:
            while (message := input_channel.receive()).tensors:
                yield message.tensors
            earlier_records.extend(message.header)

        def run_batch(tensors: list[Tensor]) -> tuple[Sequence[Tensor], float]:
            outputs, seconds = time_forward(shard, tensors, device)
            return outputs, seconds * torch.get_num_threads() / thread_count

        run_batches = partial(map_batches, device=device) if self._reads_ahead else map
        compute_seconds = 0.0
        for outputs, seconds in run_batches(run_batch, receive_batches()):
            output_channel.send(*outputs, bits=self._stages[index].quantization_bits)
            compute_seconds += seconds
        record = self._traffic_counters[index].to_json() | {"compute_seconds": compute_seconds}
        output_channel.send(header=[*earlier_records, record])

    def run_batches(
        self,
        batches: Iterable[MicroBatch],
        on_outputs: Callable[[MicroBatch, Tensor], None],
        shard: nn.Module | None,
        device: torch.device,
    ) -> PipelineStatistics:
        """On the data rank, run all of `batches` through the pipeline.

        An exception from `batches` or `on_outputs` is raised after the pipeline has drained.

        Args:
            batches: The input micro-batches, which are read on a background thread.
            on_outputs: Called on a background thread with each micro-batch and its CPU output.
            shard: The layers of this rank's stage, or None if this rank has no stage.
            device: The device of `shard`.
        """
        # One micro-batch per stage and link saturates the pipeline. More would only add latency.
        max_batch_count = 2 * len(self._stages) + 1 + self._reads_ahead * MAX_PENDING_BATCHES
        in_flight_batches = queue.Queue[MicroBatch](max_batch_count)
        send_times: deque[float] = deque()
        errors: list[BaseException] = []
        statistics_queue = queue.Queue[PipelineStatistics]()
        start_time = time.perf_counter()
        reading_seconds = 0.0

        def send_inputs() -> None:
            nonlocal reading_seconds
            try:
                for batch, seconds in time_batches(batches):
                    reading_seconds += seconds
                    if errors:
                        break
                    self._peers.call_blocking(partial(in_flight_batches.put, batch))
                    send_times.append(time.perf_counter())
                    self._channels[0].send(*batch.tensors)
            except BaseException as error:
                errors.append(error)
            self._channels[0].send(header=[])

        def receive_outputs() -> None:
            last_link = len(self._stages)
            has_callback_failed = False
            batch_count = 0
            total_latency = 0.0
            max_latency = 0.0
            writing_seconds = 0.0
            while (message := self._channels[last_link].receive()).tensors:
                batch = in_flight_batches.get_nowait()
                receive_time = time.perf_counter()
                latency = receive_time - send_times.popleft()
                batch_count += 1
                total_latency += latency
                max_latency = max(max_latency, latency)
                try:
                    if not has_callback_failed:
                        on_outputs(batch, message.tensors[0].cpu())
                except BaseException as error:
                    errors.append(error)
                    has_callback_failed = True
                writing_seconds += time.perf_counter() - receive_time
            seconds = time.perf_counter() - start_time
            records = [*message.header, self._traffic_counters[last_link].to_json()]
            utilizations = [
                Utilization(f"rank {self._data_rank}, reading", reading_seconds / seconds),
                *self._compute_utilizations(records, seconds),
                Utilization(f"rank {self._data_rank}, writing", writing_seconds / seconds),
            ]
            mean_latency = total_latency / max(batch_count, 1)
            link_bytes = [record["received_bytes"] for record in records]
            statistics_queue.put(
                PipelineStatistics(seconds, mean_latency, max_latency, utilizations, link_bytes)
            )

        for function in send_inputs, receive_outputs:
            threading.Thread(target=self._run_in_background, args=[function], daemon=True).start()
        if shard is not None:
            self.run_stage(shard, device)
        statistics = self._peers.call_blocking(statistics_queue.get)
        if errors:
            raise errors[0]
        return statistics

    def _run_in_background(self, function: Callable[[], None]) -> None:
        try:
            function()
        except Exception as error:  # The main thread's next blocking call reports the failure.
            self._peers.record_failure(f"The data rank has failed: {error!r}")

    def _compute_utilizations(
        self, records: list[dict[str, Any]], total_seconds: float
    ) -> list[Utilization]:
        """Return the utilisation of each network link and stage, from one record per link."""
        utilizations = []
        for index, record in enumerate(records):
            sender, receiver = self._link_ranks[index]
            if sender != receiver:
                name = f"  the link from rank {sender} to {receiver}"
                busy_fraction = record["receive_seconds"] / total_seconds
                detail = f"{record['received_bytes'] / MEGABYTE:,.1f} MB"
                utilizations.append(Utilization(name, busy_fraction, detail))
            if index < len(self._stages):
                stage = self._stages[index]
                name = f"rank {stage.rank}, layers {stage.first_layer}-{stage.last_layer}"
                busy_fraction = record["compute_seconds"] / total_seconds
                _, next_rank = self._link_ranks[index + 1]
                is_quantized = stage.quantization_bits and next_rank != stage.rank
                detail = f"sends {stage.quantization_bits} bits per value" if is_quantized else ""
                utilizations.append(Utilization(name, busy_fraction, detail))
        return utilizations
