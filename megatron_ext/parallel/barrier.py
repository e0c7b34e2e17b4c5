"""A barrier that waits for a slow rank, but not for a stalled or unresponsive one."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.stalls import StallDetector

_MAX_HEARTBEAT_INTERVAL_SECONDS = 1


class HeartbeatBarrier:
    """Synchronizes all ranks after work of any duration.

    During the work, a background thread on each rank repeats an all-reduce of that rank's state.
    The group's timeout then detects a frozen rank, and a `StallDetector` detects a blocked one.

    Args:
        group: A gloo group of all ranks, for the exclusive use of this object.
        timeout: The group's timeout, which is also the longest accepted stall.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        self._group = group
        self._timeout_seconds = timeout.total_seconds()
        self._is_monitoring = False
        # For each arrival, whether it ends the outermost block. None cancels the heartbeats.
        self._arrivals = queue.SimpleQueue[bool | None]()
        self._outcomes = queue.SimpleQueue[Exception | None]()

    @contextmanager
    def wait_after_block(self) -> Iterator[None]:
        """Send heartbeats during the `with` block, then wait for all ranks. Blocks can nest."""
        is_outermost = not self._is_monitoring
        if is_outermost:
            self._arrivals = queue.SimpleQueue()
            self._outcomes = queue.SimpleQueue()
            arguments = (self._arrivals, self._outcomes, StallDetector())
            threading.Thread(target=self._run_heartbeats, args=arguments, daemon=True).start()
        self._is_monitoring = True
        try:
            yield
            self._arrivals.put(is_outermost)
            if error := self._outcomes.get():  # The heartbeat thread enforces the timeout.
                raise error
        finally:
            if is_outermost:
                self._is_monitoring = False
                self._arrivals.put(None)

    def _run_heartbeats(
        self,
        arrivals: queue.SimpleQueue[bool | None],
        outcomes: queue.SimpleQueue[Exception | None],
        detector: StallDetector,
    ) -> None:
        interval = min(_MAX_HEARTBEAT_INTERVAL_SECONDS, self._timeout_seconds / 4)
        try:
            while True:
                try:
                    is_last_arrival = arrivals.get(timeout=interval)
                except queue.Empty:
                    is_stalled = detector.measure_stalled_seconds() > self._timeout_seconds
                    self._exchange_states(has_arrived=False, is_stalled=is_stalled)
                    continue
                if is_last_arrival is None:
                    return
                while not self._exchange_states(has_arrived=True, is_stalled=False):
                    pass
                outcomes.put(None)
                if is_last_arrival:
                    return
        except Exception as error:
            outcomes.put(error)

    def _exchange_states(self, has_arrived: bool, is_stalled: bool) -> bool:
        """Return whether all ranks have arrived. Raise if any waits for a stalled rank."""
        stalled_rank = self._group.rank() if is_stalled else -1
        state = torch.tensor([has_arrived, not has_arrived, stalled_rank], device="cpu")
        dist.all_reduce(state, dist.ReduceOp.MAX, self._group)
        is_any_waiting, is_any_working, stalled_rank = state.tolist()
        if is_any_waiting and stalled_rank >= 0:
            raise UserError(
                f"Rank {stalled_rank} has stalled: it has neither computed nor transferred data "
                f"for {self._timeout_seconds:g} s. Check its file systems, or increase "
                "--distributed-timeout-minutes."
            )
        return not is_any_working
