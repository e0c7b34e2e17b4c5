"""Terminates a failed job so that the root cause is printed first, and only once."""

import io
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from megatron_ext.cli.help_text import get_key_flags
from megatron_ext.utils.errors import MissingKeyError, StalledThreadError, UserError
from megatron_ext.utils.log import is_rank_zero

# Delay before a rank prints an error that another rank probably also reports. A launcher kills
# the job before the delay expires. Without a launcher, the message is printed after the delay.
_GRACE_SECONDS = 8
_SIGINT_EXIT_CODE = 128 + signal.SIGINT  # the shell convention
_LOST_PEER_PATTERN = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited")
_TIMEOUT_PATTERN = re.compile(
    r"Timed out waiting|wait timeout"  # gloo, and the rendezvous store
    r"|Application timeout caused pair closure"  # gloo's other pending operations
    r"|Operation timed out after|NCCL operation timed out"  # NCCL in torch 2.16
    r"|Watchdog caught collective operation timeout"  # NCCL's watchdog thread
)


@contextmanager
def report_failures() -> Iterator[None]:
    """Convert an exception in the `with` block into an error message and a process exit.

    A `UserError` is printed without a traceback. In a multi-rank job, ranks delay duplicate and
    secondary errors, so that the launcher kills them before they print.
    """
    # Escape characters that the locale cannot encode, such as in labels, instead of raising.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        message = "Interrupted." if is_rank_zero() else ""
        if _is_single_process():
            print(message, file=sys.stderr)
            raise SystemExit(_SIGINT_EXIT_CODE) from None
        _exit_with_message(message, 0, _SIGINT_EXIT_CODE)
    except UserError as error:
        # An error from a data loader worker has the worker's traceback in its message.
        message = "error: " + str(error).rsplit(f"{type(error).__name__}: ", 1)[-1].strip()
        if _is_single_process() and not isinstance(error, StalledThreadError):
            raise SystemExit(message) from None
        _exit_with_message(message, _get_user_error_delay())
    except Exception as error:
        if _is_single_process():
            raise
        report = traceback.format_exc()
        cause = error.__cause__ or error  # pipeline schedules wrap a stage's exception
        if isinstance(cause, UserError):
            _exit_with_message(f"error: {cause}", _get_user_error_delay())
        if isinstance(cause, RuntimeError) and _TIMEOUT_PATTERN.search(str(cause)):
            _exit_with_message(
                f"error: Timed out waiting for another rank. {_describe_wait(cause)} If that rank "
                "is still running, raise --distributed-timeout-minutes.",
                _get_user_error_delay(),
            )
        if "gloo" in str(cause) and _LOST_PEER_PATTERN.search(str(cause)):
            _exit_with_message(
                f"error: Another rank has exited; its log has the cause. {_describe_wait(cause)}",
                _GRACE_SECONDS + _get_user_error_delay(),
            )
        is_secondary_failure = _LOST_PEER_PATTERN.search(report)
        _exit_with_message(
            f"Rank {os.environ['RANK']} failed:\n{report}",
            _GRACE_SECONDS if is_secondary_failure else 0,
        )


@contextmanager
def suggest_key_flags(command: str) -> Iterator[None]:
    """Add the key flags of `command` to a `MissingKeyError`, whose reader does not know them."""
    try:
        yield
    except MissingKeyError as error:
        if flags := get_key_flags(command):
            raise MissingKeyError(f"{error} Set the keys with {', '.join(flags)}.") from None
        raise


def _describe_wait(error: BaseException) -> str:
    """Return a sentence with the innermost caller outside torch, and the first line of `error`."""
    frames = traceback.extract_tb(error.__traceback__)
    caller = next(
        (frame for frame in reversed(frames) if "/torch/" not in frame.filename), frames[-1]
    )
    reason = str(error).partition("\n")[0].rstrip(".")
    location = f"{caller.name} ({caller.filename}:{caller.lineno})"
    return f"Rank {os.environ['RANK']} was in {location}: {reason}."


def _is_single_process() -> bool:
    return "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1"


def _get_user_error_delay() -> float:
    """Return the seconds to wait before printing an error that every rank may raise.

    Rank 0 prints first, then local rank 0 of each other node, since nodes may have separate logs.
    """
    if os.environ.get("RANK", "0") == "0":
        return 0
    return _GRACE_SECONDS / 2 if os.environ.get("LOCAL_RANK", "0") == "0" else _GRACE_SECONDS


def _exit_with_message(message: str, delay_seconds: float, exit_code: int = 1) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout.flush()
    time.sleep(delay_seconds)
    if message:
        print(message, file=sys.stderr, flush=True)
    os._exit(exit_code)  # a normal exit would block on collectives that cannot finish
