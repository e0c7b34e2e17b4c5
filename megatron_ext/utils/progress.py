"""Progress reporting: a progress bar on a terminal, and periodic log lines otherwise."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import Progress, TextColumn

from megatron_ext.utils.log import ANY_RANK, get_logger, is_rank_zero

logger = get_logger(__name__)

_BAR_REFRESH_SECONDS = 0.1
_LOG_INTERVAL_SECONDS = 30


@contextmanager
def track_progress(
    name: str, total: float, unit: str, on_any_rank: bool = False
) -> Iterator[Callable[[float], None]]:
    """Report a job's progress without starting a thread, so that the caller may fork.

    Args:
        name: The label of the bar or log line.
        total: The total amount of work.
        unit: The unit of work, for the throughput.
        on_any_rank: Whether to report on this rank even if it is not rank zero.

    Yields:
        A function that adds an amount to the completed work.
    """
    is_reporting = on_any_rank or is_rank_zero()
    console = Console(stderr=True)
    has_bar = console.is_terminal and is_reporting
    start_time = last_report_time = time.monotonic()
    completed = 0.0
    columns = (*Progress.get_default_columns()[:3], TextColumn("{task.fields[status]}"))
    bar = Progress(
        *columns, console=console, auto_refresh=False, disable=not has_bar, transient=True
    )
    task = bar.add_task(name, total=total, status="")

    def advance_progress(amount: float) -> None:
        nonlocal completed, last_report_time
        completed = completed + amount
        now = time.monotonic()
        if completed <= 0:
            return
        throughput = completed / (now - start_time)
        remaining_time = timedelta(seconds=round(max(total - completed, 0) / throughput))
        status = f"{throughput:,.{int(throughput < 100)}f} {unit}/s, {remaining_time} left"
        bar.update(task, completed=completed, status=status)
        if now - last_report_time >= (_BAR_REFRESH_SECONDS if has_bar else _LOG_INTERVAL_SECONDS):
            last_report_time = now
            bar.refresh()
            if is_reporting and not has_bar:
                logger.info(
                    f"{name}: {completed / max(total, completed):.0%}, {status}", extra=ANY_RANK
                )

    with bar:
        yield advance_progress
