"""Atomic output files and directories, and locks that wait only while their holder progresses."""

import multiprocessing
import os
import signal
import time
from contextvars import copy_context

import pytest

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.locks import lock_shared_path, stall_timeout_seconds
from megatron_ext.utils.outputs import write_output_directory, write_output_file

FORK = multiprocessing.get_context("fork")


def write_directory(path, is_killed=False):
    with write_output_directory(path) as directory:
        (directory / "first").write_text("1")
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        (directory / "second").write_text("2")


@pytest.mark.parametrize("is_existing", [False, True])
def test_killed_directory_is_absent_and_a_rerun_completes_it(tmp_path, is_existing):
    path = tmp_path / "out"
    if is_existing:
        path.mkdir()
    process = FORK.Process(target=write_directory, args=(path, True))
    process.start()
    process.join()
    assert not (path / "first").exists()
    write_directory(path)
    assert os.listdir(tmp_path) == ["out"] and sorted(os.listdir(path)) == ["first", "second"]
    with pytest.raises(UserError, match="is not empty"):
        write_directory(path)
    assert sorted(os.listdir(path)) == ["first", "second"]


@pytest.mark.parametrize("write_output", [write_output_directory, write_output_file])
def test_second_writer_is_rejected(tmp_path, write_output):
    with (
        write_output(tmp_path / "out"),
        pytest.raises(UserError, match="Another job is writing"),
        write_output(tmp_path / "out"),
    ):
        pass
    assert os.listdir(tmp_path) == ["out"]


def test_failed_write_keeps_the_earlier_file(tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(UserError, match="No space"), write_output_file(tmp_path / "out") as file:
        file.write(b"new")
        raise OSError(28, "No space left on device")
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "earlier"


def hold_shared_lock(path, is_locked, sleep_seconds):
    with lock_shared_path(path):
        is_locked.set()
        for seconds in sleep_seconds:
            time.sleep(seconds)
        path.write_text("complete")


def wait_for_holder(path, sleep_seconds):
    stall_timeout_seconds.set(3)
    is_locked = FORK.Event()
    holder = FORK.Process(target=hold_shared_lock, args=(path, is_locked, sleep_seconds))
    holder.start()
    try:
        assert is_locked.wait(60)
        with lock_shared_path(path):
            return path.read_text()
    finally:
        holder.kill()
        holder.join()


def test_slow_lock_holder_is_waited_for(tmp_path):
    assert copy_context().run(wait_for_holder, tmp_path / "entry", [0.2] * 25) == "complete"


def test_stalled_lock_holder_causes_a_timeout(tmp_path):
    with pytest.raises(UserError, match="has made no progress for 3 s"):
        copy_context().run(wait_for_holder, tmp_path / "entry", [3600])
