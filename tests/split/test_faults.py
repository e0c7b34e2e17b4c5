"""Split fine-tuning under crashes, signals, mismatched sides and invalid flags."""

import errno
import importlib.metadata
import os
import shutil
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch

from megatron_ext.checkpoint import open_model, saver
from megatron_ext.checkpoint.formats.native import open_native
from megatron_ext.cli.commands import split_finetune
from megatron_ext.split.edge_trainer import EdgeTrainer
from megatron_ext.training import checkpointing
from megatron_ext.utils.errors import UserError
from tests.helpers.checkpoints import create_huggingface_model, save_huggingface_model
from tests.helpers.runs import DROPOUT, assert_runs_match
from tests.helpers.split import (
    create_job_flags,
    get_error_message,
    launch_job,
    run_job,
    run_split_rank,
    run_unsplit,
    write_texts,
)

LOSSY_FLAGS = f"--split-layer 2 --split-method bottleneck --split-rank 16 --split-bits 4 {DROPOUT}"


@pytest.fixture(scope="module")
def job_flags(corpus, tmp_path_factory):
    model = create_huggingface_model("BertForPreTraining")
    return create_job_flags(tmp_path_factory.mktemp("job"), corpus, model)


@pytest.fixture(scope="module")
def reference_run(job_flags, tmp_path_factory):
    """An uninterrupted run with `LOSSY_FLAGS`, with its `save_directory`."""
    directory = tmp_path_factory.mktemp("reference")
    run = run_job(f"{job_flags} {LOSSY_FLAGS} --save {directory}")
    run.save_directory = directory
    return run


def format_checkpoint_flags(directory):
    return f"--save {directory} --load {directory} --save-interval 2"


def exit_before_commit(failing_rank, failing_iteration, argv, server_argv):
    """Kill one side after the other has committed a checkpoint, and before it commits its own."""
    from megatron_ext.checkpoint import directories
    from megatron_ext.cli import failures

    commit_checkpoint = directories.commit_checkpoint

    def commit_or_exit(side_directory, iteration):
        if (int(os.environ["RANK"]), iteration) == (failing_rank, failing_iteration):
            other_side = "edge" if failing_rank else "server"
            other_directory = next(side_directory.parent.parent.glob(f"*/{other_side}"))
            while not directories.get_iteration_directory(other_directory, iteration).exists():
                time.sleep(0.01)
            os._exit(0)  # With a non-zero status, the launcher would kill the other side.
        commit_checkpoint(side_directory, iteration)

    directories.commit_checkpoint = commit_or_exit
    failures._GRACE_SECONDS = 0
    run_split_rank(argv, server_argv)


@pytest.mark.parametrize(("rank", "iteration"), [(0, 4), (1, 8), (1, 2)])
def test_run_resumes_from_newest_paired_checkpoint(
    job_flags, reference_run, rank, iteration, tmp_path
):
    flags = f"{job_flags} {LOSSY_FLAGS} {format_checkpoint_flags(tmp_path / 'a')} --keep-last 1"
    server_flags = format_checkpoint_flags(tmp_path / "b")
    outcome = launch_job(flags, server_flags, partial(exit_before_commit, rank, iteration))
    assert outcome.exit_codes[1 - rank] == 1
    assert f"error: Rank {rank}, at 127.0.0.1, disconnected" in outcome.output

    resumed_run = run_job(flags, server_flags)
    assert resumed_run.column("loss") == reference_run.column("loss")[iteration - 2 :]
    torch.testing.assert_close(resumed_run.weights, reference_run.weights, rtol=0, atol=0)
    edge_checkpoints = {path.name for path in tmp_path.glob("a/*/iter_*")}
    assert edge_checkpoints == {path.name for path in tmp_path.glob("b/*/iter_*")}
    assert "iter_0000010" in edge_checkpoints
    assert len(edge_checkpoints) <= 2
    assert len(list(tmp_path.glob("*/*/unpaired_*"))) == 1


def fail_writes_at_iteration_4(failing_rank, argv, server_argv):
    write_shards = saver.write_shards
    failures = [OSError(errno.ENOSPC, "No space left on device")]

    def write_or_fail(directory, *arguments):
        if failures and int(os.environ["RANK"]) == failing_rank and "0004" in directory.name:
            raise failures.pop()
        return write_shards(directory, *arguments)

    saver.write_shards = write_or_fail
    checkpointing._BLOCKING_RETRY_SECONDS = (0,)
    return run_split_rank(argv, server_argv)


@pytest.mark.parametrize("side", ["edge", "server"])
def test_failed_save_and_corrupt_half_lose_nothing(job_flags, reference_run, side, tmp_path):
    flags = f"{job_flags} {LOSSY_FLAGS} {format_checkpoint_flags(tmp_path)}"
    entry_point = partial(fail_writes_at_iteration_4, int(side == "server"))
    stopped_run = run_job(f"{flags} --exit-interval 4", entry_point=entry_point)
    assert "No space left on device" in stopped_run.output

    (tmp_path / side / "iter_0000004/rank_00000.safetensors").write_bytes(b"")
    resumed_run = run_job(flags)
    assert resumed_run.column("loss") == reference_run.column("loss")[2:]
    torch.testing.assert_close(resumed_run.weights, reference_run.weights, rtol=0, atol=0)
    assert len(list(tmp_path.glob("*/corrupt_iter_0000004"))) == 2


def test_skipped_iterations_match_unsplit_run(job_flags):
    flags = f"{job_flags} --iterations-to-skip 1 4"
    run = run_job(f"{flags} --split-layer 2")
    assert run.column("skipped_iterations") == [1, 0, 0, 1, 0, 0, 0, 0, 0, 0]
    expected_weights = run_job(flags, entry_point=run_unsplit).weights
    torch.testing.assert_close(run.weights, expected_weights, rtol=0, atol=1e-4)


def train_with_nan_loss_after_iteration_4(argv, server_argv):
    apply_update = EdgeTrainer.apply_update

    def update_with_nan_loss(trainer, result):
        if result.iteration > 4:
            result.values[1:] = torch.nan
        return apply_update(trainer, result)

    EdgeTrainer.apply_update = update_with_nan_loss
    return run_split_rank(argv, server_argv)


def test_divergence_rolls_back_both_sides(job_flags, reference_run, tmp_path):
    flags = f"{job_flags} {LOSSY_FLAGS} {format_checkpoint_flags(tmp_path)} --keep-last 1"
    outcome = launch_job(flags, None, train_with_nan_loss_after_iteration_4)
    assert f"last healthy checkpoint is {tmp_path}/edge/iter_0000002." in outcome.output
    assert run_job(flags).column("loss") == reference_run.column("loss")[2:]


def signal_server_at_iteration_2(signal_number, argv, _server_argv):
    from megatron_ext.training.trainer import Trainer

    apply_update = Trainer.apply_update

    def signal_and_update(trainer, result):
        if os.environ["RANK"] == "1" and result.iteration == 2:
            signal.raise_signal(signal_number)
        return apply_update(trainer, result)

    Trainer.apply_update = signal_and_update
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        split_finetune.run(argv)
    return []


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_to_server_saves_both_sides(job_flags, reference_run, signal_number, tmp_path):
    flags = f"{job_flags} {LOSSY_FLAGS} --save {tmp_path} --load {tmp_path}"
    stopped_run = run_job(flags, entry_point=partial(signal_server_at_iteration_2, signal_number))
    resumed_run = run_job(flags)
    assert stopped_run.column("iteration") == [1, 2, 3]
    resumed_run.rows[:0] = stopped_run.rows
    assert_runs_match(resumed_run, reference_run, tolerance=0)


def test_mismatched_checkpoints_are_rejected_and_left_unchanged(job_flags, reference_run, tmp_path):
    shutil.copytree(reference_run.save_directory / "edge", tmp_path / "a/edge")
    initial_paths = sorted(tmp_path.rglob("*"))
    flags = f"{job_flags} {LOSSY_FLAGS} {format_checkpoint_flags(tmp_path / 'a')}"
    message = get_error_message(flags, format_checkpoint_flags(tmp_path / "typo"))
    assert "checkpoints do not match" in message
    assert sorted(tmp_path.rglob("*")) == initial_paths
    with pytest.raises(UserError, match=r"half of a split model, and .*server.* is missing"):
        open_model(tmp_path / "a")

    run_job(f"{job_flags} {LOSSY_FLAGS} --seed 1 --save {tmp_path / 'other'}")
    shutil.copytree(tmp_path / "other/server", tmp_path / "a/server")
    with pytest.raises(UserError, match="different runs"):
        open_model(tmp_path / "a")


def test_unsplit_run_rejects_save_directory_of_split_run(job_flags, reference_run):
    flags = f"{job_flags} --save {reference_run.save_directory}"
    assert "a split model" in get_error_message(flags, entry_point=run_unsplit)


def test_resuming_in_place_on_server_only_is_rejected_before_pruning(
    job_flags, reference_run, tmp_path
):
    directory = shutil.copytree(reference_run.save_directory, tmp_path / "run")
    flags = f"{job_flags} {LOSSY_FLAGS} --epochs 3 --keep-last 1"
    flags += f" --load {directory} --save {tmp_path / 'new'}"
    message = get_error_message(flags, format_checkpoint_flags(directory))
    assert "Only the server was started with the same directory for --load and --save" in message
    assert (directory / "server/iter_0000010").is_dir()


def run_without_shared_launcher(argv, server_argv):
    del os.environ["LOCAL_RANK"]
    return run_split_rank(argv, server_argv)


def test_server_uses_the_edge_plan_and_logs_its_progress(job_flags, tmp_path):
    checkpoint_flags = format_checkpoint_flags(tmp_path)
    flags = f"{job_flags} --split-layer 2 {checkpoint_flags} --fp16 --exit-interval 2"
    flags += " --no-save-optim"
    server_flags = f"{checkpoint_flags} --bf16 --split-layer 3"
    run = run_job(
        f"{flags} --split-rank 4 --split-bits 8", server_flags, run_without_shared_launcher
    )
    for expected_line in [
        "--split-rank has no effect",
        "The edge's plan overrules --split-layer, --bf16.",
        "Serving --split-layer 2 --split-method exact --split-bits 8, in float16 on cpu",
        "Served iteration 2 of 10.",
        f"Saved {tmp_path}/server/iter_0000002.",
    ]:
        assert expected_line in run.output
    assert not open_native(tmp_path / "server/iter_0000002").run.optimizer

    flags += " --no-load-optim"
    resumed_run = run_job(flags, server_flags)
    assert "Changed since the checkpoint: --split-bits, from 8 to 0" in resumed_run.output
    message = get_error_message(f"{flags} --split-method svd --split-rank 4", checkpoint_flags)
    assert "was saved with --split-method exact --split-layer 2" in message


def run_in_working_directories(directories, argv, server_argv):
    os.chdir(directories[int(os.environ["RANK"])])
    return run_split_rank(argv, server_argv)


def test_model_missing_on_server_suggests_pretrained_checkpoint_flag(job_flags, tmp_path):
    edge_directory = Path(job_flags.split()[1]).parent
    flags = f"{job_flags} --split-layer 2 --pretrained-checkpoint ./model"
    entry_point = partial(run_in_working_directories, [edge_directory, tmp_path])
    assert "the server its own --pretrained-checkpoint" in get_error_message(flags, "", entry_point)


def run_with_older_server_version(argv, server_argv):
    if os.environ["RANK"] == "1":
        importlib.metadata.version = lambda _: "0.0.1"
    return run_split_rank(argv, server_argv)


def test_different_versions_models_or_save_flags_are_rejected(job_flags, corpus, tmp_path):
    flags = f"{job_flags} --split-layer 2"
    assert "0.0.1" in get_error_message(flags, entry_point=run_with_older_server_version)

    model = create_huggingface_model("BertForPreTraining")
    model.bert.encoder.layer[1].output.dense.weight.data *= 1.01
    other_directory = save_huggingface_model(model, tmp_path / "other", corpus)
    message = get_error_message(flags, f"--pretrained-checkpoint {other_directory}")
    assert "different models" in message
    assert str(other_directory) in message

    message = get_error_message(f"{flags} --save {tmp_path / 'run'}", "")
    assert "Only the edge was started with --save" in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--split-layer 0", "--split-layer 0 is out of range: the model has 4 blocks"),
        ("--split-layer 5", "choose from 1 to 4"),
        ("--split-layer 1 --split-method svd --split-rank 33", "--split-rank 33 is out of range"),
        ("--split-layer 1 --split-method bottleneck", "requires --split-rank"),
        ("--split-layer 1 --tensor-model-parallel-size 2", "Remove the parallel sizes"),
        ("--split-layer 1 --save {run}", "resume with --load {run} and"),
        ("--split-layer 2 --load {run}/edge/iter_0000010", "is not a split run"),
        ("--split-layer 2 --load {run}", "trained with --split-method bottleneck --split-layer 2"),
        ("--split-layer 1 --valid-data {new_labels}", "dewberry"),
    ],
)
def test_invalid_flags_are_reported_once(job_flags, reference_run, flags, message, tmp_path):
    paths = {
        "run": reference_run.save_directory,
        "new_labels": write_texts(tmp_path / "new.jsonl", 3, 0, ["apricot", "dewberry"]),
    }
    assert message.format(**paths) in get_error_message(f"{job_flags} {flags.format(**paths)}")


def test_resumed_run_keeps_parsing_special_tokens(job_flags, tmp_path):
    train_path = write_texts(tmp_path / "texts.jsonl", 16, 0)
    train_path.write_text(train_path.read_text().replace('"text": "', '"text": "[MASK] '))
    flags = f"{job_flags} --train-data {train_path} --split-layer 2 --parse-special-tokens"
    flags += f" {format_checkpoint_flags(tmp_path / 'run')}"
    run_job(f"{flags} --exit-interval 2")
    output = run_job(flags).output
    assert "Resuming from" in output
    assert "Changed since the checkpoint" not in output
