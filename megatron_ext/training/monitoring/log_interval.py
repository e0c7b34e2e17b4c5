"""Accumulating step results between two log lines."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from megatron_ext.training.monitoring.divergence import DivergenceDetector
from megatron_ext.training.trainer import StepResult
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# With a longer --log-interval, the values are still read this often, to detect divergence.
_MAX_UNREAD_STEPS = 1000
_MAX_LISTED_ITERATIONS = 10


class LogInterval:
    """The steps since the last log line, and their elapsed time.

    Args:
        detector: Receives the loss of each step when the values are read.
    """

    def __init__(self, detector: DivergenceDetector) -> None:
        self.step_count = 0
        self.tokens = 0
        self._detector = detector
        self._unread_results: list[StepResult] = []
        self._loss_sums: defaultdict[str, float] = defaultdict(float)
        self._loss_step_counts: Counter[str] = Counter()
        self._loss_weights: dict[str, float] = {}
        self._skipped_count = 0
        self._non_finite_count = 0
        self._last_step: dict[str, Any] = {}
        self._start_time = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def add_result(self, result: StepResult) -> None:
        """Add a step, whose values stay on the device."""
        self._unread_results.append(result)
        self.step_count += 1
        self.tokens += result.tokens
        if len(self._unread_results) >= _MAX_UNREAD_STEPS:
            self.read_values()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the time spent in the block from `seconds`."""
        pause_time = time.perf_counter()
        yield
        self._start_time += time.perf_counter() - pause_time

    def read_values(self) -> None:
        """Copy the unread steps' gradient norms and losses to the host, and accumulate them."""
        results = self._unread_results
        self._unread_results = []
        if not results:
            return
        values = iter(torch.cat([result.values for result in results]).tolist())
        non_finite_iterations = []
        for result in results:
            norm = next(values)
            losses = {name: next(values) for name in result.loss_weights}
            # An fp16 overflow is routine: it only lowers the loss scale.
            if math.isfinite(sum(losses.values()) + (0 if result.skipped else norm)):
                self._add_losses(result, losses)
                self._skipped_count += result.skipped
            else:
                self._detector.add_step(result, math.inf)
                non_finite_iterations.append(result.iteration)
            self._loss_weights |= result.loss_weights
            self._last_step = {"grad_norm": norm, "global_batch_size": result.samples}
        self._skipped_count += len(non_finite_iterations)
        self._non_finite_count += len(non_finite_iterations)
        if non_finite_iterations:
            listed = ", ".join(map(str, non_finite_iterations[:_MAX_LISTED_ITERATIONS]))
            unlisted_count = len(non_finite_iterations) - _MAX_LISTED_ITERATIONS
            suffix = f" and {unlisted_count} more" if unlisted_count > 0 else ""
            logger.warning(
                f"The loss or its gradient was not finite at iteration {listed}{suffix}. The "
                "weight update was skipped."
            )

    def compute_summary(self) -> dict[str, Any]:
        """Return the mean losses and the last step's gradient norm, as Megatron logs them.

        A loss is averaged over the finite steps in which it has targets, and is NaN without any.
        """
        self.read_values()
        means = {
            name: total / self._loss_step_counts[name] for name, total in self._loss_sums.items()
        }
        weighted_sum = sum(mean * self._loss_weights[name] for name, mean in means.items())
        return {
            "loss": weighted_sum if means else math.nan,
            "losses": dict.fromkeys(self._loss_weights, math.nan) | means,
            **self._last_step,
            "skipped_iterations": self._skipped_count,
            "nan_iterations": self._non_finite_count,
            "tokens": self.tokens,
            "seconds": self.seconds,
        }

    def _add_losses(self, result: StepResult, losses: dict[str, float]) -> None:
        names = [name for name in losses if result.target_counts[name]]
        for name in names:
            self._loss_sums[name] += losses[name]
            self._loss_step_counts[name] += 1
        if names:
            loss = sum(losses[name] * result.loss_weights[name] for name in names)
            self._detector.add_step(result, loss)
