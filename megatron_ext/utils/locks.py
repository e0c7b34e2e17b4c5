"""Exclusive locks between processes that write the same path."""

import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO
from weakref import WeakSet

from megatron_ext.utils.errors import UserError

# How long to wait for a process that makes no progress. A job's mesh sets its own timeout.
stall_timeout_seconds = ContextVar("stall_timeout_seconds", default=600.0)

_POLL_SECONDS = 0.2
_HEARTBEAT_SECONDS = 0.6
# Some cluster file systems do not support locks.
_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_open_lock_files: WeakSet[BinaryIO] = WeakSet()


class LockHeldError(Exception):
    """Another process holds the lock."""


def get_lock_path(target: Path) -> Path:
    """Return the path of the lock file that guards `target`."""
    return target.with_name(f".{target.name}.lock")


@contextmanager
def hold_lock(lock_path: Path) -> Iterator[None]:
    """Create and lock `lock_path`, and remove it at exit. Process termination releases the lock.

    Raises:
        LockHeldError: Another process holds the lock.
    """
    while True:
        with lock_path.open("ab") as file:
            _open_lock_files.add(file)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LockHeldError(lock_path) from None
            except OSError as error:
                if error.errno not in _UNSUPPORTED_ERRNOS:
                    raise
            if not _is_same_file(lock_path, file.fileno()):
                continue  # The previous holder removed the lock file.
            try:
                yield
                return
            finally:
                lock_path.unlink(missing_ok=True)


@contextmanager
def lock_shared_path(target: Path) -> Iterator[None]:
    """Hold the lock for writing `target`, waiting for as long as its holder makes progress.

    Raises:
        UserError: The holder made no progress for `stall_timeout_seconds`, or an `OSError`
            occurred while locking or inside the context.
    """
    lock_path = get_lock_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _wait_for_lock(lock_path), _send_heartbeats(lock_path):
            yield
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error}. Check the directory's permissions and free space."
        ) from None


@contextmanager
def _send_heartbeats(lock_path: Path) -> Iterator[None]:
    """Update the modification time of `lock_path` whenever this thread has made progress."""
    from megatron_ext.utils.stalls import StallDetector  # psutil is slow to import

    detector = StallDetector()
    is_finished = threading.Event()

    def send_heartbeats() -> None:
        while not is_finished.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                if not detector.measure_stalled_seconds():
                    os.utime(lock_path)

    threading.Thread(target=send_heartbeats, daemon=True).start()
    try:
        yield
    finally:
        is_finished.set()


def _wait_for_lock(lock_path: Path) -> ExitStack:
    timeout_seconds = stall_timeout_seconds.get()
    # Modification times are only compared with each other, since the hosts' clocks may differ.
    last_heartbeat = None
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(LockHeldError):
            lock = ExitStack()
            lock.enter_context(hold_lock(lock_path))
            return lock
        with suppress(FileNotFoundError), lock_path.open("rb") as file:  # NFS revalidates on open.
            if (heartbeat := os.fstat(file.fileno()).st_mtime_ns) != last_heartbeat:
                last_heartbeat = heartbeat
                deadline = time.monotonic() + timeout_seconds
        time.sleep(_POLL_SECONDS)
    raise UserError(
        f"Timed out: the job that holds {lock_path} has made no progress for "
        f"{timeout_seconds:,.0f} s. Resume or end that job."
    )


def _is_same_file(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False


def _close_inherited_lock_files() -> None:
    """Keep a forked worker from holding its parent's locks after the parent is killed."""
    for file in _open_lock_files:
        file.close()


os.register_at_fork(after_in_child=_close_inherited_lock_files)
