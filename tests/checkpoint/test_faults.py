"""A run survives SIGKILL, a full disk and corrupt checkpoint files."""

import errno
import fcntl
import os
import random
import re
import resource
import shutil
import signal
import threading
import time
from concurrent.futures import wait
from types import SimpleNamespace

import pytest

from megatron_ext.checkpoint import directories, open_model, saver
from megatron_ext.training import checkpointing
from megatron_ext.training.trainer import Trainer
from tests.helpers.checkpoints import TENSOR_2, assert_identical, read_stored_weights
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    DROPOUT,
    create_tiny_flags,
    get_error_message,
    pretrain_bert,
    run_pretraining_job,
)

KILL_COUNT = int(os.environ.get("CHECKPOINT_KILLS", 5))


def kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)


def pretrain_and_kill_after_delay(argv, killed_rank, delay):
    """SIGKILL `killed_rank` `delay` seconds into the second step, during the first save."""
    step = Trainer.run_step
    timers = [threading.Timer(delay, kill_current_process), None]

    def run_step_with_timer(trainer, batches):
        if timers and (timer := timers.pop()) and trainer.mesh.rank == killed_rank:
            timer.start()
        return step(trainer, batches)

    Trainer.run_step = run_step_with_timer
    pretrain_bert(argv)


@pytest.mark.timeout(60 + 10 * KILL_COUNT)
def test_randomly_killed_run_matches_uninterrupted_run(corpus, tmp_path):
    rng = random.Random(0)
    model_flags = f"{TENSOR_2} {DROPOUT} --lr-decay-iters 1000 --eval-iters 0"
    flags = f"{model_flags} --load {tmp_path} --save {tmp_path} --save-interval 1 --keep-last 2"
    for _ in range(KILL_COUNT):
        argv = create_tiny_flags(corpus, f"{flags} --train-iters 100000")
        outcome = launch_ranks(
            2, pretrain_and_kill_after_delay, argv, rng.randrange(2), rng.uniform(0, 0.15)
        )
        assert -signal.SIGKILL in outcome.exit_codes and "error: " not in outcome.output
        for directory in tmp_path.glob("iter_*"):
            source = open_model(directory)  # Reading verifies every checksum.
            for tensor in (*source.weights.values(), *source.run.optimizer.values()):
                tensor.read()
    last_iteration = max(directories.list_iteration_directories(tmp_path), default=0)
    length_flag = f"--train-iters {last_iteration + 2}"
    run = run_pretraining_job(2, corpus, f"{flags} {length_flag}")
    assert run.column("iteration") == [last_iteration + 1, last_iteration + 2]
    assert_identical(
        run.weights, run_pretraining_job(2, corpus, f"{model_flags} {length_flag}").weights
    )
    assert len(list(tmp_path.glob("*iter_*"))) == 2


def pretrain_and_kill_in_third_save(argv, kill_point):
    module, name, trigger_argument = {
        "before the manifest": (saver, "write_manifest", ".iter_0000003.partial"),
        "before the tracker": (directories, "write_latest_tracker", 3),
        "while deleting": (shutil, "rmtree", ".iter_0000001.partial"),
    }[kill_point]
    original = getattr(module, name)

    def kill_or_call_original(path, *arguments, **options):
        if trigger_argument in (os.path.basename(path), *arguments):
            kill_current_process()
        return original(path, *arguments, **options)

    setattr(module, name, kill_or_call_original)
    pretrain_bert(argv)


@pytest.mark.parametrize(
    ("kill_point", "newest_iteration"),
    [("before the manifest", 2), ("before the tracker", 3), ("while deleting", 2)],
)
def test_run_killed_during_save_resumes_without_cleanup(
    kill_point, newest_iteration, corpus, one_process, tmp_path
):
    flags = f"--load {tmp_path} --save {tmp_path} --save-interval 1 --keep-last 1"
    outcome = launch_ranks(
        0, pretrain_and_kill_in_third_save, create_tiny_flags(corpus, flags), kill_point
    )
    assert outcome.exit_codes == [-signal.SIGKILL]
    run = run_pretraining_job(0, corpus, flags)
    assert f"Resuming from {tmp_path}/iter_000000{newest_iteration}" in run.output
    assert_identical(run.weights, one_process().weights)
    assert sorted(os.listdir(tmp_path)) == [
        directories.LOCK_FILE,
        "iter_0000010",
        directories.LATEST_TRACKER,
        "run_config.yaml",
        "run_info.json",
    ]


def test_second_job_cannot_save_to_locked_directory(corpus, tmp_path, monkeypatch):
    flags = f"--load {tmp_path} --save {tmp_path}"
    step = Trainer.run_step
    messages = []

    def step_with_concurrent_job(trainer, batches):
        temporary_directory = tmp_path / ".iter_0000009.partial"
        temporary_directory.mkdir()
        messages.append(get_error_message(2, corpus, flags))
        temporary_directory.rmdir()
        return step(trainer, batches)

    monkeypatch.setattr(Trainer, "run_step", step_with_concurrent_job)
    pretrain_bert(create_tiny_flags(corpus, f"{flags} --exit-interval 1"))
    assert f"Another job is saving to --save {tmp_path}." in messages[0]
    assert run_pretraining_job(0, corpus, f"{flags} --exit-interval 1").column("iteration") == [2]


def pretrain_without_locks_and_with_busy_files(argv):
    def raise_os_error(code):
        raise OSError(code, os.strerror(code))

    remove_tree = shutil.rmtree
    fcntl.lockf = lambda *_: raise_os_error(errno.ENOSYS)
    shutil.rmtree = lambda path: (
        raise_os_error(errno.EBUSY) if "0002" in path.name else remove_tree(path)
    )
    return pretrain_bert(argv)


def test_unsupported_lock_and_failed_deletion_are_not_fatal(corpus, tmp_path):
    flags = f"--load {tmp_path} --save {tmp_path} --save-interval 2 --keep-last 1"
    run = run_pretraining_job(
        0, corpus, f"{flags} --exit-interval 6", pretrain_without_locks_and_with_busy_files
    )
    assert f"Cannot delete {tmp_path}/iter_0000002 yet" in run.output
    run_pretraining_job(0, corpus, flags)
    assert [path.name for path in tmp_path.glob("*iter_*")] == ["iter_0000010"]


def pretrain_with_file_size_limit_on_last_rank(argv):
    """A file size limit makes a write fail midway, like a full disk."""
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    checkpointing._BLOCKING_RETRY_SECONDS = (0,)
    pretrain_bert(argv)


@pytest.fixture(scope="module")
def saved_run(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved_run")
    run_pretraining_job(
        2, corpus, f"{TENSOR_2} --save {directory} --save-interval 1 --exit-interval 2"
    )
    return directory


@pytest.mark.parametrize(("world_size", "save_flags"), [(2, "--save-interval 1"), (1, "")])
def test_full_disk_stops_run_and_preserves_earlier_checkpoints(
    world_size, save_flags, corpus, saved_run, tmp_path
):
    run = shutil.copytree(saved_run, tmp_path / "run")
    flags = f"--load {run} --save {run} --keep-last 1 {save_flags}"
    message = get_error_message(
        world_size, corpus, flags, pretrain_with_file_size_limit_on_last_rank
    )
    assert f"Cannot write {run}/iter_00000" in message and "File too large" in message
    assert sorted(os.listdir(run)) == sorted(os.listdir(saved_run))
    assert_identical(read_stored_weights(run), read_stored_weights(saved_run))


def pretrain_with_failed_writes(argv, failure_count=2):
    """Fail the last rank's first writes, and wait for each save within its step."""
    write_shards = saver.write_shards
    failures = [OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))] * failure_count

    def write_or_fail(directory, rank, parts):
        if failures and rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            raise failures.pop()
        return write_shards(directory, rank, parts)

    saver.write_shards = write_or_fail
    checkpointing._MIN_RETRY_SECONDS = 0
    checkpointing._BLOCKING_RETRY_SECONDS = (0, 0)
    return pretrain_bert(argv)


@pytest.mark.parametrize(("world_size", "save_flags"), [(2, "--save-interval 3"), (0, "")])
def test_failed_save_is_retried(world_size, save_flags, corpus, tmp_path):
    flags = f"--save {tmp_path} {save_flags}"
    run = run_pretraining_job(world_size, corpus, flags, pretrain_with_failed_writes)
    assert run.output.count("No space left on device") == 2
    assert_identical(read_stored_weights(tmp_path), run.weights)
    assert not list(tmp_path.glob(".*partial"))


def pretrain_with_three_minute_steps(argv):
    """Advance only rank 0's clock, so that the other ranks must follow its timer."""
    run_step = Trainer.run_step
    elapsed_seconds = [0]
    checkpointing.time = SimpleNamespace(monotonic=lambda: elapsed_seconds[0], sleep=time.sleep)
    get_local_flags = checkpointing.Checkpoints.get_local_flags

    def run_slow_step(trainer, batches):
        elapsed_seconds[0] += 180 * (trainer.mesh.rank == 0)
        return run_step(trainer, batches)

    def get_flags_after_write(checkpoints):
        wait(filter(None, [checkpoints._pending_save]))
        return get_local_flags(checkpoints)

    Trainer.run_step = run_slow_step
    checkpointing.Checkpoints.get_local_flags = get_flags_after_write
    return pretrain_bert(argv)


@pytest.mark.parametrize(
    ("world_size", "flags", "saved", "kept"),
    [
        (2, "", [4, 8, 10], [8, 10]),
        (0, "--save-interval 7", [7, 10], [7, 10]),
        (0, "--save-interval 3 --save-interval-in-mins 5", [2, 3, 5, 6, 8, 9, 10], [3, 6, 9, 10]),
    ],
)
def test_timer_saves_by_default_and_replaces_its_own_checkpoints(
    world_size, flags, saved, kept, corpus, tmp_path
):
    flags = f"--save {tmp_path} {flags}"
    run = run_pretraining_job(world_size, corpus, flags, pretrain_with_three_minute_steps)
    assert list(map(int, re.findall(r"Saved \S+iter_(\d+)", run.output))) == saved
    assert list(directories.list_native_checkpoints(tmp_path)) == kept


def test_only_long_run_without_save_is_warned_before_its_first_step(corpus, one_process):
    output = run_pretraining_job(0, corpus, "--train-iters 5000 --exit-interval 1").output
    assert "warning: --save is not set" in output.partition(" iteration ")[0]
    assert "--save" not in one_process().output


def flip_bit(path, relative_offset):
    content = bytearray(path.read_bytes())
    content[int(len(content) * relative_offset)] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "removed": lambda path: path.unlink(),
    "bit flip near start": lambda path: flip_bit(path, 0.001),
    "bit flip near end": lambda path: flip_bit(path, 0.9),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    "name", ["rank_00001.safetensors", "checkpoint.json", "tokenizer/tokenizer.json"]
)
def test_corrupt_checkpoint_is_named_and_kept_and_previous_one_resumes(
    name, corruption, corpus, saved_run, tmp_path
):
    run = shutil.copytree(saved_run, tmp_path / "run")
    CORRUPTIONS[corruption](run / "iter_0000002" / name)
    resumed = run_pretraining_job(0, corpus, f"--load {run} --save {run} --exit-interval 2")
    assert re.search(f"warning: .*{run}/iter_0000002/{name}.* Falling back to", resumed.output)
    assert resumed.column("iteration") == [2]
    assert (run / "corrupt_iter_0000002/rank_00000.safetensors").exists()
    assert_identical(read_stored_weights(run), resumed.weights)


def test_all_ranks_fall_back_exactly_if_one_finds_corruption(corpus, saved_run, tmp_path):
    run = shutil.copytree(saved_run, tmp_path / "run")
    flip_bit(run / "iter_0000002/rank_00001.safetensors", 0.9)
    flags = f"{TENSOR_2} --load {run} --save {run} --exit-interval 2"
    resumed = run_pretraining_job(2, corpus, flags)
    assert resumed.output.count("Falling back") == 1
    assert_identical(resumed.weights, read_stored_weights(saved_run))


@pytest.mark.parametrize(("load", "corrupted"), [("iter_0000002", [2]), ("", [1, 2])])
def test_corruption_without_fallback_is_an_error_and_renames_nothing(
    load, corrupted, corpus, saved_run, tmp_path
):
    run = shutil.copytree(saved_run, tmp_path / "run")
    for iteration in corrupted:
        flip_bit(run / f"iter_000000{iteration}/rank_00001.safetensors", 0.9)
    message = get_error_message(0, corpus, f"--load {run / load} --save {run}")
    assert f"{run}/iter_0000002/rank_00001.safetensors" in message
    assert sorted(os.listdir(run)) == sorted(os.listdir(saved_run))


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"-2", b"9" * 5000, b"7"], ids=range(5))
def test_damaged_trackers_block_nothing(content, corpus, saved_run, tmp_path):
    run = shutil.copytree(saved_run, tmp_path / "run")
    for tracker in (directories.LATEST_TRACKER, directories.BEST_TRACKER):
        (run / tracker).write_bytes(content)
    assert open_model(run).name.endswith("iter_0000002")
    flags = f"--load {run} --save {run} --exit-interval 3 --keep-last 1"
    assert run_pretraining_job(0, corpus, flags).column("iteration") == [3]
    assert (run / directories.LATEST_TRACKER).read_text() == "3"
