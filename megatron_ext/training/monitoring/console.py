"""Keeps a failing standard output or standard error from ending a training run."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

# Like the streams, this belongs to the process.
_pipe_closed = threading.Event()


def is_output_pipe_closed() -> bool:
    """Return whether the reader of standard output exited within the current `guard_console`."""
    return _pipe_closed.is_set()


@contextmanager
def guard_console() -> Iterator[None]:
    """Drop the text that standard output and standard error cannot write, instead of raising."""
    _pipe_closed.clear()
    streams = (sys.stdout, sys.stderr)
    try:
        with (
            redirect_stdout(_GuardedStream(sys.stdout, _report_output_error)),
            redirect_stderr(_GuardedStream(sys.stderr, lambda _: None)),
        ):
            yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # the interpreter's final flush would fail too, with exit status 120
                with open(os.devnull, "wb") as null_device:
                    os.dup2(null_device.fileno(), stream.fileno())


def _report_output_error(error: OSError) -> None:
    if error.errno == errno.EPIPE:
        _pipe_closed.set()
    with suppress(OSError):
        print(f"warning: Cannot write to standard output: {error.strerror}.", file=sys.stderr)


class _GuardedStream:
    """A proxy of `stream` that passes its first write error to `on_error`, and raises none."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_error = on_error
        self._has_failed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._catch_error():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._catch_error():
            self._stream.flush()

    @contextmanager
    def _catch_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                self._has_failed = True
                self._on_error(error)
