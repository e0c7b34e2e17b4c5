"""Distinguishes a stalled thread from a slow one, so that a timeout need not limit long work."""

import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil

# Idle communication threads stay below both rates.
_MIN_CPU_UTILIZATION = 0.1
_MIN_IO_BYTES_PER_SECOND = 16_000
_MIN_SAMPLE_INTERVAL_SECONDS = 0.5  # CPU times have a resolution of 0.01 s.
# A longer interval between two samples means that the whole process was suspended.
_MAX_SAMPLE_INTERVAL_SECONDS = 5


class StallDetector:
    """Measures how long the thread that created this object has made no progress.

    The thread makes progress if it runs at all, or if its process and the child processes compute
    or transfer data while it waits for them. Only Linux provides these counters, so on other
    systems no thread counts as stalled.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stalled_seconds = 0.0
        self._sample_time = time.monotonic()
        self._thread_seconds = 0.0
        self._process_usage: tuple[float, int] | None = None
        self._processes: list[psutil.Process] = []
        self._thread_clock = None
        if sys.platform == "linux":
            self._thread_clock = time.pthread_getcpuclockid(threading.get_ident())

    def measure_stalled_seconds(self) -> float:
        """Return the seconds since the last progress. Call it every second, on another thread."""
        if self._thread_clock is None:
            return 0.0
        with self._lock:
            elapsed_seconds = time.monotonic() - self._sample_time
            if elapsed_seconds < _MIN_SAMPLE_INTERVAL_SECONDS:
                return self._stalled_seconds
            self._sample_time += elapsed_seconds
            previous_thread_seconds = self._thread_seconds
            self._thread_seconds = time.clock_gettime(self._thread_clock)
            if self._thread_seconds != previous_thread_seconds:
                self._process_usage = None
                self._stalled_seconds = 0.0
            elif self._is_process_busy(elapsed_seconds):
                self._stalled_seconds = 0.0
            else:
                self._stalled_seconds += min(elapsed_seconds, _MAX_SAMPLE_INTERVAL_SECONDS)
            return self._stalled_seconds

    def _is_process_busy(self, elapsed_seconds: float) -> bool:
        import psutil  # Most runs never need it.

        previous_usage = self._process_usage
        cpu_seconds, io_bytes = _measure_usage(self._processes)
        # Listing the children reads a file for each process of the host, which is not progress.
        self._processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self._process_usage = _measure_usage(self._processes)
        if previous_usage is None:
            return False
        return (
            cpu_seconds - previous_usage[0] > _MIN_CPU_UTILIZATION * elapsed_seconds
            or io_bytes - previous_usage[1] > _MIN_IO_BYTES_PER_SECOND * elapsed_seconds
        )


def _measure_usage(processes: list[psutil.Process]) -> tuple[float, int]:
    """Return the total CPU seconds of `processes`, and the total bytes that they read and wrote."""
    import psutil

    cpu_seconds = 0.0
    io_bytes = 0
    for process in processes:
        with suppress(psutil.Error):  # A child may have exited.
            cpu_seconds += sum(process.cpu_times()[:4])
            counters = process.io_counters()
            io_bytes += counters.read_chars + counters.write_chars
    return cpu_seconds, io_bytes
