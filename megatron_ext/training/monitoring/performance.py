"""Measurements for --log-throughput and --log-straggler. None synchronizes within a step."""

import resource
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

import torch
from torch import nn

from megatron_ext.data.loader import StepBatches
from megatron_ext.training.monitoring.flops import count_training_flops, get_peak_tflops
from megatron_ext.training.trainer import Trainer

_MAX_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class PerformanceMonitor(ExitStack):
    """A context manager that measures the steps between two log lines.

    Args:
        trainer: The trainer to observe.
        device_count: The number of devices that share the work of a step.
    """

    def __init__(self, trainer: Trainer, device_count: int) -> None:
        super().__init__()
        self._trainer = trainer
        self._config = trainer.job.settings.logging
        self._device_count = device_count
        self._flop_count = 0  # of this data rank's micro-batches
        self._data_wait_seconds = 0.0
        self._forward_timer = _ForwardTimer(trainer.mesh.device)

    def __enter__(self) -> Self:
        for module in self._trainer.modules if self._config.log_straggler else ():
            self.enter_context(module.register_forward_pre_hook(self._forward_timer.record_time))
            self.enter_context(module.register_forward_hook(self._forward_timer.record_time))
        return self

    def time_loading(self, steps: Iterator[StepBatches]) -> Iterator[StepBatches]:
        """Yield `steps`, and measure how long this rank waits for them."""
        start_time = time.perf_counter()
        for step in steps:
            self._data_wait_seconds += time.perf_counter() - start_time
            yield step
            start_time = time.perf_counter()

    def add_step(self, step: StepBatches) -> None:
        """Count the FLOPs of a step that is trained on."""
        mesh = self._trainer.mesh
        if self._config.log_throughput and mesh.tensor.rank == mesh.pipeline_rank == 0:
            model = self._trainer.job.model
            self._flop_count += sum(
                count_training_flops(model, batch, mesh.device) for batch in step.batches
            )

    def collect_metrics(self, seconds: float) -> dict[str, float]:
        """Return the metrics of the last `seconds`, and start a new interval. All ranks call it."""
        config = self._config
        if not (config.log_throughput or config.log_straggler):
            return {}
        busy_seconds = self._data_wait_seconds + self._forward_timer.read_seconds()
        device = self._trainer.mesh.device
        kiloflops, memory_bytes, wait_microseconds, busy_microseconds = self._gather_values(
            self._flop_count / 1e3,
            _get_peak_memory(device),
            1e6 * self._data_wait_seconds,
            1e6 * busy_seconds,
        )
        self._flop_count = 0
        self._data_wait_seconds = 0.0
        metrics: dict[str, float] = {}
        if config.log_throughput:
            tflops = sum(kiloflops) / 1e9 / seconds / self._device_count
            metrics["tflops_per_device"] = tflops
            is_gpu = device.type == "cuda"
            if is_gpu and (peak_tflops := get_peak_tflops(torch.cuda.get_device_name(device))):
                metrics["mfu"] = tflops / peak_tflops
            metrics["peak_memory_bytes"] = max(memory_bytes)
            metrics["data_wait_seconds"] = max(wait_microseconds) / 1e6
        if config.log_straggler:
            metrics["slowest_rank"] = busy_microseconds.index(max(busy_microseconds))
            metrics["slowest_rank_seconds"] = max(busy_microseconds) / 1e6
            metrics["median_rank_seconds"] = statistics.median_low(busy_microseconds) / 1e6
        return metrics

    def _gather_values(self, *values: float) -> list[list[int]]:
        """Return, for each of `values`, its rounded value on every rank."""
        mesh = self._trainer.mesh
        slots = [0] * (mesh.size * len(values))
        slots[mesh.rank :: mesh.size] = map(round, values)
        slots = mesh.all_reduce_on_host(slots)
        return [slots[start : start + mesh.size] for start in range(0, len(slots), mesh.size)]


class _ForwardTimer:
    """Sums the time of training forward passes, which excludes waiting for other stages."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Alternating start and end times, on the GPU or on the host.
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []

    def record_time(self, module: nn.Module, *_: object) -> None:
        if not module.training:
            return
        if self._device.type == "cuda":
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def read_seconds(self) -> float:
        """Return the time since the last call. The device must have finished those steps."""
        event_pairs = zip(self._events[::2], self._events[1::2], strict=True)
        seconds = sum(start.elapsed_time(end) for start, end in event_pairs) / 1000
        seconds += sum(self._times[1::2]) - sum(self._times[::2])
        self._events.clear()
        self._times.clear()
        return seconds


def _get_peak_memory(device: torch.device) -> int:
    """Return the peak bytes of tensors on a GPU, or of this process's resident memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAX_RSS_UNIT_BYTES
