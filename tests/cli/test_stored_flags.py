"""A run resumes with --load alone, and repeats from its stored flags."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from megatron_ext.cli.main import main
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.indexed.outputs import get_part_prefix
from megatron_ext.utils.errors import UserError
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import DROPOUT, create_tiny_flags
from tests.helpers.split import create_huggingface_classifier, create_job_flags


def run_in_directory(directory, argv):
    os.chdir(directory)
    main(argv)


def run_command(world_size, directory, command_line):
    outcome = launch_ranks(world_size, run_in_directory, directory, shlex.split(command_line))
    assert not any(outcome.exit_codes), outcome.output
    return outcome.output


def read_losses(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [(row["split"], row["iteration"], row["loss"]) for row in rows]


@pytest.mark.parametrize("command", ["pretrain-t5", "finetune-classifier", "split-finetune"])
def test_resumed_and_repeated_runs_log_the_uninterrupted_losses(command, corpus, tmp_path):
    world_size = 2 * (command == "split-finetune")
    if command == "pretrain-t5":
        flags = shlex.join(create_tiny_flags(corpus, "--num-layers 1 --recipe fast"))
    else:
        flags = create_job_flags(tmp_path, corpus, create_huggingface_classifier())
        flags += " --device cpu --epochs 2 --micro-batch-size 8 --log-interval 1"
        flags += " --split-layer 1" * bool(world_size)
    flags = flags.replace(str(tmp_path.parent), "..")  # relative paths
    command_line = f"{command} {flags} {DROPOUT} --seed 7"
    run_command(world_size, tmp_path, f"{command_line} --metrics-file expected.jsonl")
    expected = read_losses(tmp_path / "expected.jsonl")
    stop_flags = "--save run --metrics-file run/metrics.jsonl --exit-interval 3"
    run_command(world_size, tmp_path, f"{command_line} {stop_flags}")

    other_directory = tmp_path / "other"
    other_directory.mkdir()
    run = shutil.move(tmp_path / "run", other_directory / "moved")
    output = run_command(world_size, other_directory, f"{command} --load moved")
    assert "after iteration 3" in output
    assert "Changed" not in output and "Overriding" not in output
    assert list(run.rglob("iter_0000010"))

    config_path = run / ("edge" * bool(world_size)) / "run_config.yaml"
    flags = f"--config {config_path} --metrics-file repeated.jsonl"
    run_command(world_size, other_directory, f"{command} {flags}")
    assert read_losses(other_directory / "repeated.jsonl") == expected
    assert read_losses(run / "metrics.jsonl") == expected
    info = json.loads(config_path.with_name("run_info.json").read_text())
    assert info["versions"]["torch"] == torch.__version__
    assert info["settings"]["seed"] == 7


@pytest.fixture
def run(tmp_path):
    text = "seq-length: 32\nglobal-batch-size: 8\ntrain-iters: 10\nlr: 0.001\nbf16: true\n"
    text += "data-path: [/corpus]\ntensor-model-parallel-size: 2\n"
    (tmp_path / "run_config.yaml").write_text(text)
    info = {"command": "pretrain-bert", "output_flags": {"--metrics-file": "metrics.jsonl"}}
    (tmp_path / "run_info.json").write_text(json.dumps(info))
    return tmp_path


def parse_settings(flags, command="pretrain-bert"):
    return parse_pretraining_flags(command, shlex.split(flags)).settings


def test_overrides_are_listed_and_a_layout_that_does_not_fit_is_dropped(run, capsys):
    settings = parse_settings(f"--load {run} --train-samples 800 --lr 1e-3 --weight-decay 0")
    assert (settings.batch.train_iters, settings.batch.train_samples) == (None, 800)
    assert (settings.checkpoints.save, settings.parallel.tensor_size) == (run, 1)
    output = capsys.readouterr().out
    assert "needs a multiple of 2 ranks" in output
    assert output.endswith(
        "--train-iters from 10 to unset; --train-samples from unset to 800; "
        "--weight-decay from unset to 0.\n"
    )


@pytest.mark.parametrize("flags", ["/iter_0000005", " --save other", " --dry-run"])
def test_only_a_run_that_resumes_in_place_writes_to_its_directory(run, flags):
    settings = parse_settings(f"--load {run}{flags}")
    assert settings.precision.bf16
    assert settings.checkpoints.save != run and settings.logging.metrics_file is None


def test_checkpoint_resumes_without_the_stored_save_timer(run):
    with (run / "run_config.yaml").open("a") as file:
        file.write("save-interval-in-mins: 5\n")
    assert parse_settings(f"--load {run}").checkpoints.save_interval_in_mins == 5
    assert parse_settings(f"--load {run}/iter_0000005").checkpoints.save_interval_in_mins is None


def test_branch_without_a_checkpoint_does_not_restart_from_random_weights(corpus, tmp_path):
    flags = shlex.join(create_tiny_flags(corpus, "--num-layers 1 --save trunk --exit-interval 2"))
    run_command(0, tmp_path, f"pretrain-bert {flags}")
    run_command(0, tmp_path, "pretrain-bert --load trunk --save branch --exit-interval 3")
    shutil.rmtree(tmp_path / "branch/iter_0000003")  # as if the job was killed before it saved
    (tmp_path / "branch/latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(UserError, match="its last job started after iteration 2"):
        parse_settings(f"--load {tmp_path}/branch")
    flags = "--load trunk --config branch/run_config.yaml --save branch --exit-interval 3"
    assert "after iteration 2" in run_command(0, tmp_path, f"pretrain-bert {flags}")


def test_prefix_of_a_dataset_in_parts_is_stored_as_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(f"{get_part_prefix(Path('corpus'), 0, 2)}.idx").touch()
    argv = create_tiny_flags("--data-path 0.5 corpus")
    flags = parse_pretraining_flags("pretrain-bert", argv).invocation.flags
    assert flags["--data-path"] == ["0.5", str(tmp_path / "corpus")]


def test_complete_command_line_does_not_use_the_stored_flags(run):
    settings = parse_settings(shlex.join(create_tiny_flags("--data-path a", f"--load {run}")))
    assert not settings.precision.bf16 and settings.checkpoints.save is None


def test_run_of_another_command_is_rejected(run):
    with pytest.raises(UserError, match="is a run of pretrain-bert"):
        parse_settings(f"--load {run}", "pretrain-glm")


def test_damaged_run_info_does_not_block_resuming(run):
    (run / "run_info.json").write_text('{"comm')
    assert parse_settings(f"--load {run}").checkpoints.save == run


def test_finetune_source_is_stored_as_the_pretrained_checkpoint(run):
    argv = create_tiny_flags("", f"--load {run} --finetune --save new --local-rank 0")
    flags = parse_pretraining_flags("pretrain-bert", argv).invocation.flags
    assert flags["--pretrained-checkpoint"] == str(run)
    assert not flags.keys() & {"--load", "--finetune", "--save", "--local-rank"}
