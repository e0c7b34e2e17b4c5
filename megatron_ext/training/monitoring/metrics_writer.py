"""Writes metrics to Megatron-style log lines, a progress bar, JSON Lines and TensorBoard."""

import math
import sys
from contextlib import ExitStack, closing
from typing import Any, Self

from rich import progress
from rich.console import Console

from megatron_ext.base.training_config import LogConfig
from megatron_ext.training.monitoring.sinks import (
    JsonLinesSink,
    MetricsRecord,
    MetricsSink,
    TensorBoardSink,
)

# Only these losses are logged with a perplexity. Other losses may be, for example, squared errors.
_CROSS_ENTROPY_LOSSES = ("lm loss", "sop loss", "decoder loss")
_TENSORBOARD_NAMES = {
    "learning_rate": "learning-rate",
    "loss_scale": "loss-scale",
    "grad_norm": "grad-norm",
    "global_batch_size": "batch-size",
    "tflops_per_device": "throughput",
    "mfu": "mfu",
    "peak_memory_bytes": "peak-memory-bytes",
    "data_wait_seconds": "data-wait-seconds",
    "slowest_rank": "slowest-rank",
    "slowest_rank_seconds": "slowest-rank-seconds",
}


class MetricsWriter(ExitStack):
    """A context manager that writes a run's metrics to every configured destination.

    Args:
        config: Provides --metrics-file and --tensorboard-dir.
        is_rank_zero: Only rank zero writes; on other ranks every method is a no-op.
        iteration: The iteration at which the run starts or resumes.
        last_iteration: The run's final iteration.
        is_output: Whether --metrics-file is the command's result. If not, a failure to write it
            is only a warning.
    """

    def __init__(
        self,
        config: LogConfig,
        is_rank_zero: bool,
        iteration: int,
        last_iteration: int,
        is_output: bool = False,
    ) -> None:
        super().__init__()
        self._config = config
        self._is_rank_zero = is_rank_zero
        self._start_iteration = iteration
        self._last_iteration = last_iteration
        self._is_output = is_output
        self._sinks: list[MetricsSink] = []
        self._progress_bar: progress.Progress | None = None

    def __enter__(self) -> Self:
        if not self._is_rank_zero:
            return self
        if path := self._config.metrics_file:
            self.add_sink(JsonLinesSink(path, self._is_output))
        if directory := self._config.tensorboard_dir:
            self.add_sink(TensorBoardSink(directory))
        if sys.stdout.isatty():
            columns = (
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.description}"),
            )
            self._progress_bar = progress.Progress(
                *columns,
                progress.TimeRemainingColumn(),
                "left",
                console=Console(soft_wrap=True),
                transient=True,
                speed_estimate_period=3600,  # must span two steps, or rich shows no estimate
            )
            self._progress_task = self._progress_bar.add_task(
                "", total=self._last_iteration, completed=self._start_iteration
            )
            self.enter_context(self._progress_bar)
        return self

    def add_sink(self, sink: MetricsSink) -> None:
        """Write all further metrics to `sink`, and close it when the `with` block ends."""
        self._sinks.append(self.enter_context(closing(sink)))

    def update_progress(self, iteration: int, tokens_per_second: float) -> None:
        """Update the progress bar, which exists only if stdout is a terminal."""
        if self._progress_bar is not None:
            throughput = f"{tokens_per_second:,.0f} tokens/s"
            self._progress_bar.update(
                self._progress_task, completed=iteration, description=throughput
            )

    def log_training(self, row: dict[str, Any], step_count: int) -> None:
        """Log the training metrics in `row`, which aggregate the last `step_count` iterations."""
        losses = _get_losses_by_display_name(row)
        fields = [
            f" iteration {row['iteration']:8d}/{self._last_iteration:8d}",
            f"consumed samples: {row['consumed_samples']:12d}",
            f"elapsed time per iteration (ms): {1000 * row['seconds'] / step_count:.1f}",
            f"tokens per second: {row['tokens'] / row['seconds']:.0f}",
            f"learning rate: {row['learning_rate']:.3E}",
            f"global batch size: {row['global_batch_size']:5d}",
            *(f"{name}: {value:.6E}" for name, value in losses.items() if not math.isnan(value)),
            f"loss scale: {row['loss_scale']:.1f}",
            f"grad norm: {row['grad_norm']:.3f}",
            f"number of skipped iterations: {row['skipped_iterations']:3d}",
            f"number of nan iterations: {row['nan_iterations']:3d}",
            *_format_performance_fields(row, step_count),
        ]
        scalars = losses | {
            name: row[key] for key, name in _TENSORBOARD_NAMES.items() if key in row
        }
        self._write_row(fields, {"split": "train", **row}, scalars)

    def log_evaluation(
        self, split: str, row: dict[str, Any], scores: dict[str, float] | None = None
    ) -> None:
        """Log the losses in `row` and any task `scores` for `split`, "valid" or "test"."""
        scores = scores or {}
        split_name = "validation" if split == "valid" else split
        fields = [f" {split_name} loss at iteration {row['iteration']}"]
        for name, value in _get_losses_by_display_name(row).items():
            fields.append(f"{name} value: {value:.6E}")
            if name in _CROSS_ENTROPY_LOSSES and not math.isnan(value):
                fields.append(f"{name} PPL: {math.exp(min(20, value)):.6E}")
        fields += [f"epoch: {row['epoch']:.4g}"] if "epoch" in row else []
        fields += [f"{name}: {value:.4f}" for name, value in scores.items()]
        metrics = _get_losses_by_display_name(row) | scores
        scalars = {f"{name} {split_name}": value for name, value in metrics.items()}
        self._write_row(fields, {"split": split, **row, **scores}, scalars)

    def _write_row(self, fields: list[str], row: dict[str, Any], scalars: dict[str, float]) -> None:
        if not self._is_rank_zero:
            return
        print(" | ".join(fields) + " |", flush=True)
        flat_row = {key: value for key, value in row.items() if key != "losses"} | row["losses"]
        finite_scalars = {name: value for name, value in scalars.items() if math.isfinite(value)}
        for sink in self._sinks:
            sink.write_record(MetricsRecord(flat_row, finite_scalars))


def _format_performance_fields(row: dict[str, Any], step_count: int) -> list[str]:
    fields = []
    if "tflops_per_device" in row:
        fields.append(f"throughput per GPU (TFLOP/s/GPU): {row['tflops_per_device']:.4g}")
        fields += [f"MFU: {row['mfu']:.1%}"] if "mfu" in row else []
        fields.append(f"peak memory (MB): {row['peak_memory_bytes'] / 1e6:.0f}")
        wait_milliseconds = 1000 * row["data_wait_seconds"] / step_count
        fields.append(f"data wait per iteration (ms): {wait_milliseconds:.1f}")
    if "slowest_rank" in row:
        slowest, median = (
            1000 * row[key] / step_count for key in ("slowest_rank_seconds", "median_rank_seconds")
        )
        fields.append(
            f"slowest rank: {row['slowest_rank']} ({slowest:.1f} ms, median {median:.1f} ms)"
        )
    return fields


def _get_losses_by_display_name(row: dict[str, Any]) -> dict[str, float]:
    """Return the row's losses under Megatron's log names, such as `lm loss` for `lm_loss`."""
    return {name.replace("_", " "): value for name, value in row["losses"].items()}
