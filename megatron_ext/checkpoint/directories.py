"""A run's directory of `iter_*` checkpoints. Each is created or deleted by one atomic rename."""

import fcntl
import os
import re
import shutil
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from safetensors import SafetensorError

from megatron_ext.checkpoint.formats.megatron_files import is_megatron_checkpoint
from megatron_ext.checkpoint.formats.native import MANIFEST
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import atomic_write, flush_to_disk
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Tracker files: each holds an iteration number or, from Megatron-LM, the word "release".
LATEST_TRACKER = "latest_checkpointed_iteration.txt"
BEST_TRACKER = "best_checkpointed_iteration.txt"
LOCK_FILE = ".lock"
# Empty marker files in a checkpoint: the timer saved it, and its validation is not yet logged.
TIMER_MARKER = "saved_by_timer"
VALIDATION_MARKER = "validation_pending"


def is_native_checkpoint(directory: Path) -> bool:
    """Return whether `directory` is a native checkpoint, even a corrupt one."""
    return (directory / MANIFEST).exists() or any(directory.glob("rank_[0-9]*.safetensors"))


def get_iteration_directory(run_directory: Path, iteration: int) -> Path:
    """Return the path of the checkpoint of `iteration`, which need not exist."""
    return run_directory / f"iter_{iteration:07d}"


def list_iteration_directories(run_directory: Path) -> dict[int, Path]:
    """Return the non-empty `iter_*` directories of any format by iteration, oldest first."""
    paths = (path for path in run_directory.glob("iter_*") if re.fullmatch(r"iter_\d+", path.name))
    return dict(sorted((_parse_iteration(path), path) for path in paths if any(path.glob("*"))))


def list_native_checkpoints(run_directory: Path) -> dict[int, Path]:
    """Return the native checkpoints by iteration, oldest first."""
    return {
        iteration: path
        for iteration, path in list_iteration_directories(run_directory).items()
        if is_native_checkpoint(path)
    }


def find_newest_checkpoint(directory: Path) -> Path | None:
    """Return the newest checkpoint of a run, or `directory` if it is itself a checkpoint."""
    if is_native_checkpoint(directory) or is_megatron_checkpoint(directory):
        return directory
    # A native checkpoint is complete once renamed, even if the tracker was not updated.
    complete = list_native_checkpoints(directory)
    tracked = read_tracker(directory, LATEST_TRACKER)
    if tracked and any(tracked.glob("*")):
        complete[-1 if tracked.name == "release" else _parse_iteration(tracked)] = tracked
    elif not tracked and (directory / LATEST_TRACKER).is_file():  # the tracker is damaged
        candidates = {-1: directory / "release"} | list_iteration_directories(directory)
        complete |= {key: path for key, path in candidates.items() if is_megatron_checkpoint(path)}
    if tracked and not complete:
        raise UserError(
            f"{directory / LATEST_TRACKER} names {tracked.name}, which is missing. Restore it."
        )
    return complete[max(complete)] if complete else None


def find_best_checkpoint(run_directory: Path) -> Path | None:
    """Return the checkpoint that `BEST_TRACKER` names. Warns and returns None if it names none."""
    best = read_tracker(run_directory, BEST_TRACKER)
    if best and best.is_dir():
        return best
    if (run_directory / BEST_TRACKER).is_file():
        problem = f"names {best.name}, which is missing" if best else "is damaged"
        logger.warning(f"{run_directory / BEST_TRACKER} {problem}, so it is ignored.")
    return None


def read_tracker(run_directory: Path, tracker_name: str) -> Path | None:
    """Return the checkpoint that a tracker file names, or None if the file is absent or damaged."""
    try:
        text = (run_directory / tracker_name).read_text().strip()
    except OSError, UnicodeError:
        return None
    if text == "release":
        return run_directory / text
    is_iteration = re.fullmatch(r"[0-9]{1,18}", text)
    return get_iteration_directory(run_directory, int(text)) if is_iteration else None


def write_tracker(run_directory: Path, tracker_name: str, iteration: int) -> None:
    """Atomically replace a tracker file."""
    with atomic_write(run_directory / tracker_name) as file:
        file.write(str(iteration).encode())


def lock_run_directory(run_directory: Path, owner: object) -> None:
    """Prevent other jobs from saving to `run_directory` until `owner` is garbage-collected."""
    with suppress(OSError):  # Some cluster file systems do not support locks.
        descriptor = os.open(run_directory / LOCK_FILE, os.O_WRONLY | os.O_CREAT, 0o666)
        weakref.finalize(owner, os.close, descriptor)
        try:
            # Use lockf: data loader workers would inherit an flock and hold it after a kill.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another job is saving to --save {run_directory}. Wait for it to exit, or pass "
                "another directory."
            ) from None


def get_temporary_directory(checkpoint: Path) -> Path:
    """Return the path that `checkpoint` has while it is being written or deleted."""
    return checkpoint.with_name(f".{checkpoint.name}.partial")


def remove_temporary_directories(run_directory: Path) -> None:
    """Delete the temporary directories and tracker files that an interrupted job left."""
    for path in run_directory.glob(".iter_*.partial"):
        _delete_checkpoint(path)
    for path in run_directory.glob(".*_checkpointed_iteration.txt.*.partial"):
        path.unlink()


def commit_checkpoint(run_directory: Path, iteration: int) -> None:
    """Rename the temporary directory of `iteration` to its final name, and update the tracker."""
    checkpoint = get_iteration_directory(run_directory, iteration)
    flush_to_disk(get_temporary_directory(checkpoint))
    get_temporary_directory(checkpoint).rename(checkpoint)
    with suppress(OSError):  # the checkpoint is complete, so the save must not count as failed
        flush_to_disk(run_directory)
    write_latest_tracker(run_directory, iteration)


def write_latest_tracker(run_directory: Path, iteration: int) -> None:
    """Write `iteration` to `LATEST_TRACKER`, unless the file names a Megatron-LM checkpoint."""
    tracked = read_tracker(run_directory, LATEST_TRACKER)
    if tracked and is_megatron_checkpoint(tracked):
        return
    try:
        write_tracker(run_directory, LATEST_TRACKER, iteration)
    except OSError as error:  # resuming does not depend on the tracker
        logger.warning(f"Cannot write {run_directory / LATEST_TRACKER}: {error.strerror}.")


def exclude_checkpoint(checkpoint: Path, reason: str) -> Path:
    """Rename `checkpoint` to `REASON_iter_*`, which is never loaded or deleted automatically.

    Returns:
        The new path.
    """
    run_directory = checkpoint.parent
    name = f"{reason}_{checkpoint.name}"
    names = chain([name], (f"{name}_{number}" for number in count(2)))
    new_path = next(path for path in map(run_directory.joinpath, names) if not path.exists())
    with report_write_errors(checkpoint):
        for tracker_name in (LATEST_TRACKER, BEST_TRACKER):
            if read_tracker(run_directory, tracker_name) == checkpoint:
                (run_directory / tracker_name).unlink()
        return checkpoint.rename(new_path)


def delete_checkpoints_except(run_directory: Path, iterations: Collection[int]) -> None:
    """Delete the native checkpoints other than `iterations`, the best one and symbolic links."""
    for iteration, path in list_native_checkpoints(run_directory).items():
        if iteration in iterations or path.is_symlink():
            continue
        if path != read_tracker(run_directory, BEST_TRACKER):
            _delete_checkpoint(path)


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an I/O error to a `UserError` that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = str(error).rpartition("I/O error: ")[2]
        raise UserError(
            f"Cannot write {path}: {reason}. Earlier checkpoints are intact. Free disk space, or "
            "pass another --save directory."
        ) from None


def _parse_iteration(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("iter_"))


def _delete_checkpoint(directory: Path) -> None:
    """Delete `directory`. Failures are only logged, because NFS cannot delete open files."""
    try:
        if directory.suffix == ".partial":
            shutil.rmtree(directory)
        else:
            shutil.rmtree(directory.rename(get_temporary_directory(directory)))
    except OSError as error:
        logger.info(f"Cannot delete {directory} yet: {error.strerror}.")
