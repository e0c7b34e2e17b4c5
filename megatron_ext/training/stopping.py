"""Conditions that stop a run early. All ranks agree on them at the end of each step."""

import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Self

from megatron_ext.base.training_config import StopConfig
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.training.monitoring.console import is_output_pipe_closed

# The reasons that come from outside the run, in the order of `StopMonitor.get_local_flags`.
EXTERNAL_STOP_REASONS = ("Ctrl-C", "SIGTERM", "SIGHUP", "standard output was closed")


class StopMonitor(ExitStack):
    """A context manager that watches for signals, a closed output pipe and the exit flags.

    Args:
        config: Provides --exit-interval and --exit-duration-in-mins.
        mesh: The ranks that must stop at the same step.
        start_time: `time.monotonic()` at the start of the run.
        defer_interrupt: Whether to defer the first KeyboardInterrupt until the `with` block ends,
            so that the run can save a checkpoint.
    """

    def __init__(
        self, config: StopConfig, mesh: Mesh, start_time: float, defer_interrupt: bool
    ) -> None:
        super().__init__()
        self._config = config
        self._mesh = mesh
        self._start_time = start_time
        self._defer_interrupt = defer_interrupt
        self._received_signals: set[int] = set()

    def __enter__(self) -> Self:
        self.push(self._raise_deferred_interrupt)
        if threading.current_thread() is not threading.main_thread():
            return self
        self._install_handler(signal.SIGTERM)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it
            self._install_handler(signal.SIGHUP)
        if self._defer_interrupt and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._install_handler(signal.SIGINT)
        return self

    def get_local_flags(self) -> list[int]:
        """Return whether each stop condition holds on this rank."""
        minutes = self._config.exit_duration_in_mins
        return [
            signal.SIGINT in self._received_signals,
            signal.SIGTERM in self._received_signals,
            signal.SIGHUP in self._received_signals,
            is_output_pipe_closed(),
            minutes is not None and time.monotonic() - self._start_time > 60 * minutes,
        ]

    def get_stop_reason(self, iteration: int, flag_counts: Sequence[int]) -> str | None:
        """Return why the run must stop after `iteration`, or None.

        Args:
            iteration: The number of completed steps.
            flag_counts: The sum of `get_local_flags` over all ranks.
        """
        *external_counts, expired_count = flag_counts
        if external_counts[0]:
            self._received_signals.add(signal.SIGINT)
        for reason, count in zip(EXTERNAL_STOP_REASONS, external_counts, strict=True):
            if count:
                return reason
        if expired_count:
            return f"--exit-duration-in-mins {self._config.exit_duration_in_mins:g}"
        interval = self._config.exit_interval
        return f"--exit-interval {interval}" if interval and iteration % interval == 0 else None

    def _install_handler(self, signal_number: int) -> None:
        previous_handler = signal.signal(signal_number, self._handle_signal)
        self.callback(signal.signal, signal_number, previous_handler)

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        self._received_signals.add(signal_number)
        if signal_number != signal.SIGINT:
            return
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._mesh.rank == 0:
            # Buffered streams are not reentrant, and this signal may have interrupted a write.
            with suppress(OSError):
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to exit immediately.\n")

    def _raise_deferred_interrupt(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None and signal.SIGINT in self._received_signals:
            raise KeyboardInterrupt
