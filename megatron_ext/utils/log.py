"""Logging. The `megatron_ext` logger prints to standard output, once for the whole job."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Pass `extra=ANY_RANK` to log a record on any rank, instead of only on rank zero.
ANY_RANK = {"on_any_rank": True}


def is_rank_zero() -> bool:
    """Return whether this process is rank zero, or is not part of a distributed job."""
    return os.environ.get("RANK", "0") == "0"


class _ConsoleHandler(logging.Handler):
    """Log handler that resolves `sys.stdout` per record, so that it follows redirection."""

    prints_on_any_rank = False

    def emit(self, record: logging.LogRecord) -> None:
        if is_rank_zero() or self.prints_on_any_rank or getattr(record, "on_any_rank", False):
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            # One write, so that the lines of several ranks do not interleave.
            print(f"{prefix}{record.getMessage()}\n", end="", flush=True)


def get_logger(name: str) -> logging.Logger:
    """Return the logger of the module `name`, which propagates to the `megatron_ext` logger."""
    return logging.getLogger(name)


@contextmanager
def log_on_this_rank() -> Iterator[None]:
    """Print the records of all threads on this rank, during work that rank zero does not share."""
    previous_value = _handler.prints_on_any_rank
    _handler.prints_on_any_rank = True
    try:
        yield
    finally:
        _handler.prints_on_any_rank = previous_value


_handler = _ConsoleHandler()
_package_logger = logging.getLogger("megatron_ext")
_package_logger.addHandler(_handler)
_package_logger.setLevel(logging.INFO)
_package_logger.propagate = False
