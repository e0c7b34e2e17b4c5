"""Atomic, locked output files and directories.

An output is written under a temporary name and renamed once it is complete and on disk, so a
failed job never changes an earlier result. A lock rejects a second job with the same output. A
symbolic link is followed, and a pipe or device is written directly.
"""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import flush_to_disk
from megatron_ext.utils.locks import LockHeldError, get_lock_path, hold_lock

_STDOUT_DESCRIPTOR = 1
# Inside an output directory that already exists:
_INNER_LOCK_NAME = ".output.lock"
_INNER_PARTIAL_NAME = ".output.partial"
_INNER_COMPLETE_NAME = ".output.complete"


@contextmanager
def report_output_errors(path: Path, flag: str) -> Iterator[None]:
    """Convert an `OSError` or a `LockHeldError` to a `UserError` that names `flag` and `path`."""
    try:
        yield
    except LockHeldError:
        raise UserError(
            f"Another job is writing {flag} {path}. Wait for it to exit, or pass another path."
        ) from None
    except BrokenPipeError:
        raise UserError(f"Cannot write {flag} {path}: its reader closed the pipe.") from None
    except OSError as error:
        raise UserError(
            f"Cannot write {flag} {path}: {error.strerror or error}. Check the path, its "
            "permissions and the free disk space, then rerun the command."
        ) from None


def reserve_standard_output(path: Path | None) -> None:
    """If `path` is standard output, send all that this process prints later to standard error.

    A command calls this function on every rank, before its first log message.
    """
    if path and _find_descriptor(path) == _STDOUT_DESCRIPTOR:
        sys.stdout.flush()
        sys.stdout = sys.stderr


def open_stream(path: Path) -> BinaryIO | None:
    """Open `path` if it is a pipe, a device or a descriptor such as /dev/stdout, else return None.

    Calls `reserve_standard_output` first.
    """
    reserve_standard_output(path)
    if (descriptor := _find_descriptor(path)) is not None:
        return open(descriptor, "wb", closefd=False)  # Reopening would truncate `>> file`.
    if path.exists() and not path.is_file() and not path.is_dir():
        return path.open("wb")
    return None


@contextmanager
def lock_output_file(path: Path, flag: str) -> Iterator[Path]:
    """Lock the regular file `path`, which need not exist, and yield its resolved path."""
    if path.is_dir():
        raise UserError(f"Cannot write {flag} {path}: it is not a regular file. Pass a file path.")
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with hold_lock(get_lock_path(target)):
        yield target


def get_partial_path(target: Path) -> Path:
    """Return the path that the output file `target` has until it is complete."""
    return target.with_name(f"{target.name}.partial")


def commit_file(target: Path) -> None:
    """Flush the partial file of `target` to disk, and rename it to `target`."""
    flush_to_disk(get_partial_path(target))
    get_partial_path(target).replace(target)
    flush_to_disk(target.parent)


def open_partial_file(target: Path) -> BinaryIO:
    """Open the partial file of `target` for appending, with the permissions of `target`."""
    file = get_partial_path(target).open("a+b")
    with suppress(OSError):  # `target` may not exist, and some file systems have no permissions.
        os.fchmod(file.fileno(), target.stat().st_mode | 0o600)
    return file


@contextmanager
def write_output_file(path: Path, flag: str = "--output") -> Iterator[BinaryIO]:
    """Yield a file whose content replaces `path` if the context exits without an error.

    Args:
        path: The output path. Its parent directories are created.
        flag: The flag that set `path`, for error messages.
    """
    with report_output_errors(path, flag):
        if stream := open_stream(path):
            with stream:
                yield stream
            return
        with lock_output_file(path, flag) as target:
            try:
                with open_partial_file(target) as file:
                    file.truncate(0)
                    yield file
                commit_file(target)
            finally:
                get_partial_path(target).unlink(missing_ok=True)


@contextmanager
def write_output_directory(path: Path, flag: str = "--save") -> Iterator[Path]:
    """Yield an empty directory whose content appears at `path` if the context exits normally.

    Args:
        path: The output directory, which must be absent or empty.
        flag: The flag that set `path`, for error messages.
    """
    with report_output_errors(path, flag), ExitStack() as stack:
        target = path.resolve()
        # An existing directory may be a mount point or a shell's working directory, so it is
        # filled rather than replaced.
        is_existing = target.exists()
        if is_existing:
            if not target.is_dir():
                raise UserError(f"{flag} {path} is not a directory. Pass a new directory.")
            stack.enter_context(hold_lock(target / _INNER_LOCK_NAME))
            _finish_moving_entries(target)
            if set(os.listdir(target)) - {_INNER_LOCK_NAME, _INNER_PARTIAL_NAME}:
                raise UserError(f"{flag} {path} is not empty. Pass a new directory.")
            partial_directory = target / _INNER_PARTIAL_NAME
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(hold_lock(get_lock_path(target)))
            partial_directory = target.with_name(f".{target.name}.partial")
        shutil.rmtree(partial_directory, ignore_errors=True)  # left by a killed job
        partial_directory.mkdir()
        stack.callback(shutil.rmtree, partial_directory, ignore_errors=True)
        yield partial_directory
        for entry in (*partial_directory.rglob("*"), partial_directory):
            flush_to_disk(entry)
        partial_directory.rename(target / _INNER_COMPLETE_NAME if is_existing else target)
        _finish_moving_entries(target)
        flush_to_disk(target if is_existing else target.parent)


def _finish_moving_entries(target: Path) -> None:
    """Move a complete output from its subdirectory of `target` into `target`, if there is one."""
    complete_directory = target / _INNER_COMPLETE_NAME
    if complete_directory.is_dir():
        # The largest entry is last, so that an interrupted move never leaves a loadable model.
        for entry in sorted(complete_directory.iterdir(), key=lambda entry: entry.stat().st_size):
            entry.rename(target / entry.name)
        complete_directory.rmdir()


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that `path` names through /dev/fd, or None."""
    descriptor_directory = Path("/dev/fd").resolve()
    visited_paths = set()
    while (path := path.parent.resolve() / path.name) not in visited_paths:
        visited_paths.add(path)
        if path.parent == descriptor_directory and path.name.isdecimal():
            return int(path.name)
        if path.is_symlink():
            path = path.parent / path.readlink()
    return None
