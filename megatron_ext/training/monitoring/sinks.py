"""Destinations of metrics: a JSON Lines file and TensorBoard event files."""

import errno
import io
import json
import math
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Errors of the storage, as opposed to those of a wrong path. They may be temporary.
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE)
_MAX_BACKLOG_BYTES = 2**24


class MetricsRecord(NamedTuple):
    """The metrics of one log line."""

    row: dict[str, Any]  # under the keys of --metrics-file
    scalars: dict[str, float]  # the finite values, under Megatron's TensorBoard names


class MetricsSink(Protocol):
    """A destination of metrics. A failure to write is logged, and not raised."""

    def write_record(self, record: MetricsRecord) -> None: ...

    def close(self) -> None: ...


class _AppendOnlyFile:
    """Appends whole records. Those that cannot be written are retried with the next record.

    Args:
        path: The file, which is created with its parent directories.
        flag_name: The flag that names `path`, for messages.
        is_required: Whether a failure to write is a `UserError`, instead of a warning.

    Raises:
        UserError: `path` is not a writable file.
    """

    def __init__(self, path: Path, flag_name: str, is_required: bool = False) -> None:
        self._path = path
        self._flag_name = flag_name
        self._is_required = is_required
        self._file: io.FileIO | None = None
        self._backlog = bytearray()
        self._is_failing = False
        try:
            self._open_file()
        except OSError as error:
            self._report_error(error, is_fatal=error.errno not in _STORAGE_ERRNOS)

    def append_record(self, content: bytes) -> None:
        if len(self._backlog) < _MAX_BACKLOG_BYTES:
            self._backlog += content
        try:
            self._write_backlog()
        except OSError as error:
            self._report_error(error)

    def close(self) -> None:
        if self._backlog and not self._is_required:
            self.append_record(b"")
        with suppress(OSError):
            self._close_file()

    def _open_file(self) -> io.FileIO:
        if self._file is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab", buffering=0)
        return self._file

    def _close_file(self) -> None:
        file = self._file
        self._file = None
        if file:
            file.close()

    def _write_backlog(self) -> None:
        file = self._open_file()
        size = os.fstat(file.fileno()).st_size
        try:
            written_count = 0
            while written_count < len(self._backlog):
                written_count += file.write(self._backlog[written_count:])
        except OSError:
            if written_count:
                file.truncate(size)  # removes the partial record
            if self._path.is_file():  # reopening replaces a stale handle, but blocks on a FIFO
                self._close_file()
            raise
        self._backlog.clear()
        if self._is_failing:
            self._is_failing = False
            logger.info(f"{self._flag_name} {self._path} is writable again.")

    def _report_error(self, error: OSError, is_fatal: bool = False) -> None:
        message = f"Cannot write {self._flag_name} {self._path}: {error.strerror}."
        if is_fatal or self._is_required:
            raise UserError(f"{message} Check the path and the free disk space.") from None
        if not self._is_failing:
            self._is_failing = True
            logger.warning(f"{message} Training continues, and retries at each log line.")


class JsonLinesSink:
    """Appends each row to `path`. If `is_required`, a failure to write is a `UserError`."""

    def __init__(self, path: Path, is_required: bool) -> None:
        self._file = _AppendOnlyFile(path, "--metrics-file", is_required)
        if _has_unterminated_line(path):  # the previous job was killed during a write
            self._file.append_record(b"\n")

    def write_record(self, record: MetricsRecord) -> None:
        self._file.append_record(f"{json.dumps(replace_non_finite(record.row))}\n".encode())

    def close(self) -> None:
        self._file.close()


class TensorBoardSink:
    """Writes the scalars to a new event file in `directory`.

    `SummaryWriter` is not used, because its background thread ends at the first write error.
    """

    def __init__(self, directory: Path) -> None:
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._file = _AppendOnlyFile(directory / name, "--tensorboard-dir")
        self._append_event(file_version="brain.Event:2")

    def write_record(self, record: MetricsRecord) -> None:
        for suffix, step_key in (("", "iteration"), (" vs samples", "consumed_samples")):
            values = [
                {"tag": name + suffix, "simple_value": value}
                for name, value in record.scalars.items()
            ]
            self._append_event(step=record.row[step_key], summary={"value": values})

    def close(self) -> None:
        self._file.close()

    def _append_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # slow to import
        from tensorboard.summary.writer.record_writer import RecordWriter

        buffer = io.BytesIO()
        RecordWriter(buffer).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.append_record(buffer.getvalue())


def replace_non_finite(row: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON cannot represent, with None."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }


def _has_unterminated_line(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                return file.read() != b"\n"
    return False
