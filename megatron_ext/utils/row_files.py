"""Resumable JSON Lines outputs, on top of the atomic files of `outputs.py`.

Rows are appended to `OUTPUT.partial`. The journal, `.OUTPUT.journal`, has one JSON value per line:
first `{"format_version": 1, "job": {NAME: DIGEST, ...}}`, then `[SIZE, CRC32, STATE]` for each
batch of rows. CRC32 covers the header, and the bytes and states of all batches so far. A job
resumes after the last batch whose checksum matches, so neither file needs `fsync` while it grows.
"""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from types import TracebackType
from typing import Any, BinaryIO, Self

from megatron_ext.utils.files import check_not_input
from megatron_ext.utils.json_values import to_json_value
from megatron_ext.utils.log import ANY_RANK, get_logger
from megatron_ext.utils.outputs import (
    commit_file,
    get_partial_path,
    lock_output_file,
    open_partial_file,
    open_stream,
    report_output_errors,
)
from megatron_ext.utils.storage import compute_digest

logger = get_logger(__name__)

_FORMAT_VERSION = 1


class RowFile:
    """A JSON Lines output that replaces `path` only when its `with` block exits normally.

    Entering the block locks the path, so enter it before loading a model:

        with RowFile(output_path, [input_path]) as output:
            start = output.resume_job({"model": ..., "--input": hash_file(input_path), ...})
            for batch in create_batches(records[start:]):
                output.write_rows(predict(batch))

    Args:
        path: The output path. A pipe or a device is written directly, and cannot resume.
        input_paths: Files that `path` must not overwrite.
        flag: The flag that set `path`, for messages.

    Attributes:
        row_count: The number of rows so far, including those of the resumed job.
        state: The `state` that was written with the last batch, or None.
    """

    def __init__(self, path: Path, input_paths: Sequence[Path] = (), flag: str = "--output"):
        self.path = path
        self.row_count = 0
        self.state: Any = None
        self._input_paths = input_paths
        self._flag = flag
        self._resources = ExitStack()
        self._target: Path | None = None  # the resolved path, unless the output is a stream
        self._file: BinaryIO | None = None
        self._journal: BinaryIO | None = None
        self._checksum = 0

    def __enter__(self) -> Self:
        with report_output_errors(self.path, self._flag), ExitStack() as resources:
            if stream := open_stream(self.path):
                self._file = resources.enter_context(stream)
            else:
                self._target = resources.enter_context(lock_output_file(self.path, self._flag))
                for input_path in self._input_paths:
                    check_not_input(self.path, input_path)
                    check_not_input(get_partial_path(self._target), input_path)
            self._resources = resources.pop_all()
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error_type is not None:
            with suppress(OSError), self._resources:  # Closing repeats a failed write.
                self._keep_partial_rows()
            return
        with report_output_errors(self.path, self._flag), self._resources:
            self._open_file().close()
            if self._target:
                commit_file(self._target)
                _get_journal_path(self._target).unlink(missing_ok=True)

    def resume_job(self, identity: Mapping[str, object]) -> int:
        """Keep the intact rows of an interrupted job with the same `identity`.

        Call this once, before the first write. Without the call, the output is not resumable.

        Args:
            identity: Everything that the rows depend on. Each key is shown to the user if its
                value has changed. A value is a JSON value, a path or a dataclass of those.

        Returns:
            The number of rows that are already written, which is a batch boundary.
        """
        if self._target is None:
            return 0
        identity = {**identity, "version of megatron-ext": version("megatron-ext")}
        digests = {name: compute_digest(value) for name, value in identity.items()}
        header = _encode_line({"format_version": _FORMAT_VERSION, "job": digests})
        self._checksum = zlib.crc32(header)
        with report_output_errors(self.path, self._flag):
            file = self._file = self._resources.enter_context(open_partial_file(self._target))
            journal_path = _get_journal_path(self._target)
            journal = self._journal = self._resources.enter_context(journal_path.open("a+b"))
            journal.seek(0)
            stored_header = journal.readline()
            if stored_header == header:
                self._keep_intact_batches(file, journal)
            else:
                _log_changed_identity(get_partial_path(self._target), stored_header, digests)
                file.truncate(0)
                journal.truncate(0)
                journal.write(header)
                journal.flush()
        if self.row_count:
            logger.info(f"Resuming {self.path} after row {self.row_count:,}.", extra=ANY_RANK)
        return self.row_count

    def write_rows(self, rows: Iterable[Mapping[str, Any]], state: Any = None) -> None:
        """Append a batch of `rows`. See `write_lines` for `state`."""
        lines = (json.dumps(row, ensure_ascii=False, default=to_json_value) + "\n" for row in rows)
        self.write_lines(lines, state)

    def write_lines(self, lines: Iterable[str], state: Any = None) -> None:
        """Append a batch of serialized rows.

        Args:
            lines: One line of JSON per row, each with its newline.
            state: A JSON value, such as running totals, to restore if the job resumes here.
        """
        # Inside a JSON string, the escape of a lone surrogate is valid.
        content = "".join(lines).encode(errors="backslashreplace")
        checksum = zlib.crc32(content + _encode_line(state), self._checksum)
        with report_output_errors(self.path, self._flag):
            file = self._open_file()
            file.write(content)
            file.flush()
            if self._journal:
                self._journal.write(_encode_line([len(content), checksum, state]))
                self._journal.flush()
        self._record_batch(content, checksum, state)

    def _open_file(self) -> BinaryIO:
        if self._file is None:
            assert self._target
            self._file = self._resources.enter_context(open_partial_file(self._target))
            self._file.truncate(0)
        return self._file

    def _record_batch(self, content: bytes, checksum: int, state: Any) -> None:
        self.row_count += content.count(b"\n")
        self._checksum = checksum
        self.state = state

    def _keep_intact_batches(self, file: BinaryIO, journal: BinaryIO) -> None:
        """Truncate both files after the last batch that matches its journal entry."""
        file_size = file.seek(0, 2)
        intact_size = file.seek(0)
        intact_journal_size = journal.tell()
        with suppress(ValueError, TypeError):  # a truncated or corrupt entry
            for line in journal:
                size, checksum, state = json.loads(line)
                content = file.read(min(size, file_size))
                is_intact = checksum == zlib.crc32(content + _encode_line(state), self._checksum)
                if not is_intact or not line.endswith(b"\n"):
                    break
                self._record_batch(content, checksum, state)
                intact_size += len(content)
                intact_journal_size += len(line)
        file.truncate(file.seek(intact_size))
        journal.truncate(journal.seek(intact_journal_size))

    def _keep_partial_rows(self) -> None:
        """After a failure, report the rows that are written, or else remove the empty files."""
        if self._target is None or self._file is None:
            return
        partial_path = get_partial_path(self._target)
        if not self.row_count:
            partial_path.unlink()
            _get_journal_path(self._target).unlink(missing_ok=True)
            return
        advice = " Rerun the same command to resume." if self._journal else ""
        logger.info(
            f"The first {self.row_count:,} row(s) are in {partial_path}.{advice}", extra=ANY_RANK
        )


def _get_journal_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.journal")


def _encode_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _log_changed_identity(partial_path: Path, header: bytes, digests: dict[str, str]) -> None:
    if not partial_path.stat().st_size:
        return
    reason = "its journal is missing or unreadable"
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        stored_digests = json.loads(header)["job"]
        if names := [name for name in digests if stored_digests.get(name) != digests[name]]:
            reason = f"its job differs in: {', '.join(names)}"
    logger.info(f"Not resuming {partial_path}, since {reason}.", extra=ANY_RANK)
