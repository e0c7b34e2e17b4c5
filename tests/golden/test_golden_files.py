"""Files and scripts of version 0.1.0 open, resume and run, with that version's results."""

import json
import os
import runpy
import shlex
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch
import yaml

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.cli.main import main
from megatron_ext.embedding import Embeddings
from tests.golden.golden_commands import (
    EMBED_COMMAND,
    FILES_DIRECTORY,
    GOLDEN_DIRECTORY,
    NEAREST_NEIGHBOURS_COMMAND,
    PREPROCESS_COMMAND,
    PROFILE_COMMAND,
    RUNS,
    SAVED_ITERATION,
    SCHEDULE_COMMAND,
    SCRIPTS_DIRECTORY,
    hash_exported_tensors,
    read_output,
)
from tests.helpers.checkpoints import assert_logits_match, compute_native_logits
from tests.helpers.ranks import launch_ranks

FP32_TOLERANCE = 1e-4
FP16_TOLERANCE = 4 * torch.finfo(torch.float16).eps  # fp16 kernels round differently on each CPU


@pytest.fixture
def files(tmp_path):
    """A writable copy of the golden files."""
    return shutil.copytree(FILES_DIRECTORY, tmp_path / "files")


def read_expected(name):
    return json.loads((GOLDEN_DIRECTORY / "expected" / f"{name}.json").read_text())


def run_on_rank(directory, arguments):
    os.chdir(directory)
    program, *flags = arguments
    if program.endswith(".py"):
        sys.argv = [str(SCRIPTS_DIRECTORY / program), *flags]
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        main(arguments)
    sys.stdout.flush()


def run_command(directory, command, world_size=0):
    """Run a command or a script under `scripts/` in `directory`, and return its output."""
    outcome = launch_ranks(world_size, run_on_rank, directory, shlex.split(command))
    assert not any(outcome.exit_codes), outcome.output
    return outcome.output


def resume_run(directory, name, program=None, extra_flags="", world_size=None):
    """Resume the golden run `name` in place, and return its metrics and its output."""
    run = RUNS[name]
    command = f"{program or run.program} {run.flags} --load {name} --save {name} {extra_flags}"
    output = run_command(
        directory, f"{command} --metrics-file metrics.jsonl", world_size or run.world_size
    )
    return read_output(directory / "metrics.jsonl"), output


def assert_outputs_match(actual, expected, tolerance=FP32_TOLERANCE, path=""):
    """Compare JSON values. Floats are absolute below 1 and relative above; keys may be added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_outputs_match(actual[key], value, tolerance, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected) > 0, path
        for index, value in enumerate(expected):
            assert_outputs_match(actual[index], value, tolerance, f"{path}[{index}]")
    elif path.endswith(".learning_rate"):
        assert actual == pytest.approx(expected), path
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance), path
    else:
        assert actual == expected, path


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in nested JSON values."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if not isinstance(value, dict):
        return {prefix}
    return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}.{key}")}


def read_checkpoint_schema(checkpoint_directory):
    """Return the keys of `checkpoint.json`, and the shape of each tensor by its stored name."""
    manifest = json.loads((checkpoint_directory / "checkpoint.json").read_text())
    del manifest["sizes"]  # its keys are file names, which depend on the layout
    shapes = {piece["name"]: piece["whole_shape"] for piece in manifest["pieces"]}
    return list_key_paths(manifest), shapes


@pytest.mark.parametrize("name", RUNS)
def test_run_resumes_and_saves_the_same_schema(name, files):
    metrics, output = resume_run(files, name)
    tolerance = FP16_TOLERANCE if "--fp16" in RUNS[name].flags else FP32_TOLERANCE
    assert_outputs_match(metrics, read_expected(name)["metrics"], tolerance)
    assert f"after iteration {SAVED_ITERATION}" in output
    assert "Changed since the checkpoint" not in output

    golden_checkpoints = list((files / name).rglob(f"iter_{SAVED_ITERATION:07d}"))
    assert golden_checkpoints
    for checkpoint in golden_checkpoints:
        golden_keys, golden_shapes = read_checkpoint_schema(checkpoint)
        saved_keys, saved_shapes = read_checkpoint_schema(checkpoint.with_name("iter_0000008"))
        assert golden_keys <= saved_keys
        assert saved_shapes == golden_shapes


def test_expected_metrics_depend_on_the_optimizer_state(files):
    metrics, _ = resume_run(files, "bert", extra_flags="--no-load-optim")
    expected = read_expected("bert")["metrics"]
    assert_outputs_match(metrics[0], expected[0])
    with pytest.raises(AssertionError, match="loss"):
        assert_outputs_match(metrics, expected, FP16_TOLERANCE)


@pytest.mark.parametrize("name", ["bert", "glm"])
def test_released_pretraining_script_resumes_on_four_ranks(name, files):
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    metrics, _ = resume_run(files, name, f"pretrain_{name}.py", layout, world_size=4)
    assert_outputs_match(metrics, read_expected(name)["metrics"])


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("bert", "pretrain_bert.py"),
        ("glm", "pretrain_glm.py"),
        ("own_task", "examples/own_task.py"),
        ("megatron_core_layers", "examples/pretrain_megatron_core.py"),
    ],
)
def test_released_script_trains_from_scratch(name, script, files):
    run = RUNS[name]
    command = f"{script} {run.flags} --train-iters 40 --metrics-file metrics.jsonl"
    run_command(files, command, run.world_size)
    rows = read_output(files / "metrics.jsonl")
    losses = [row["lm_loss"] for row in rows if row["split"] == "train"]
    assert len(losses) == 40
    assert np.mean(losses[-10:]) < np.mean(losses[:10])


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if run.inference_command])
def test_model_computes_the_expected_outputs(name, files):
    run_command(files, f"{RUNS[name].inference_command} --load {name} --output output")
    assert_outputs_match(read_output(files / "output"), read_expected(name)["inference"])


@pytest.mark.parametrize("name", [name for name, run in RUNS.items() if run.is_exportable])
def test_model_exports_the_same_tensors(name, files):
    run_command(files, f"convert-checkpoint --load {name} --save export --to huggingface")
    assert hash_exported_tensors(files / "export") == read_expected(name)["export_sha256"]


def test_preprocessing_writes_the_same_indexed_data(files):
    run_command(files, f"{PREPROCESS_COMMAND} --output-prefix rewritten/corpus")
    for suffix in ("bin", "idx"):
        name = f"corpus_text_sentence.{suffix}"
        assert (files / "rewritten" / name).read_bytes() == (files / "indexed" / name).read_bytes()
    golden, rewritten = (
        json.loads((files / directory / "corpus_text_sentence.manifest").read_text())
        for directory in ("indexed", "rewritten")
    )
    assert golden.keys() <= rewritten.keys()
    # `job` is a fingerprint that includes the input's path and modification time.
    assert (rewritten["tokenizer"], rewritten["bytes"]) == (golden["tokenizer"], golden["bytes"])


def test_embedding_directory_opens():
    directory = FILES_DIRECTORY / "embeddings"
    expected = read_expected("embeddings")["vectors"]
    assert Embeddings(directory)[:].tolist() == expected
    assert list(Embeddings(directory, "ids")[:]) == [f"row-{index}" for index in range(10)]
    with h5py.File(directory / "embeddings.h5", locking=False) as file:
        assert file["data"][:].tolist() == expected


def test_embedding_job_resumes_and_keeps_finished_blocks(files):
    directory = files / "embeddings"
    first, missing, last = sorted(directory.glob("*.hdf5"))
    missing.unlink()
    (directory / "embeddings.h5").unlink()
    timestamps = [path.stat().st_mtime_ns for path in (first, last)]
    run_command(files, EMBED_COMMAND)
    assert [path.stat().st_mtime_ns for path in (first, last)] == timestamps
    assert_outputs_match(read_output(directory), read_expected("embeddings")["vectors"])
    with (
        h5py.File(missing, locking=False) as rewritten,
        h5py.File(FILES_DIRECTORY / "embeddings" / missing.name, locking=False) as golden,
    ):
        assert rewritten.keys() == golden.keys()
        assert_outputs_match(
            json.loads(rewritten.attrs["megatron_ext"]), json.loads(golden.attrs["megatron_ext"])
        )


def test_released_nearest_neighbours_script_searches_the_embeddings(files):
    lines = run_command(files, NEAREST_NEIGHBOURS_COMMAND).splitlines()[-3:]
    for line, expected in zip(
        lines, read_expected("embeddings")["nearest_neighbours"], strict=True
    ):
        score, *row = line.split()
        expected_score, *expected_row = expected.split()
        assert row == expected_row
        assert float(score) == pytest.approx(float(expected_score), abs=1.5e-3)  # three decimals


def test_profiles_give_the_same_schedule(files):
    run_command(files, f"{SCHEDULE_COMMAND} --output schedule.yml")
    assert (files / "schedule.yml").read_text() == (files / "profiles/schedule.yml").read_text()


def test_profiling_adds_to_the_profiles(files):
    run_command(files, f"{PROFILE_COMMAND} --hosts gamma")

    def read_profiles(directory):
        names = ("models", "device_types", "devices")
        return [yaml.safe_load((directory / f"profiles/{name}.yml").read_text()) for name in names]

    golden_models, golden_types, golden_devices = read_profiles(FILES_DIRECTORY)
    models, device_types, devices = read_profiles(files)
    assert models == golden_models
    assert devices == golden_devices | {"gamma": ["gamma"]}
    assert list_key_paths(device_types.pop("gamma")) == list_key_paths(golden_types["alpha"])
    assert device_types == golden_types


def test_schedule_runs_on_two_ranks(files):
    assert len(yaml.safe_load((files / "profiles/schedule.yml").read_text())) == 2
    flags = "--load classifier --schedule profiles/schedule.yml --hosts alpha,beta --output output"
    run_command(files, f"{RUNS['classifier'].inference_command} {flags}", world_size=2)
    assert_outputs_match(read_output(files / "output"), read_expected("classifier")["inference"])


def test_megatron_core_0_16_checkpoint_gives_its_logits():
    checkpoint = FILES_DIRECTORY / "megatron_core_0.16"
    assert (checkpoint / "iter_0000006/common.pt").exists()
    expected = read_expected("megatron_core_0.16")
    samples = [{key: np.array(ids) for key, ids in row.items()} for row in expected["samples"]]
    tokenizer = TokenizerConfig(vocab_file=FILES_DIRECTORY / "inputs/vocab.txt")
    logits = compute_native_logits(checkpoint, samples, 1, tokenizer)
    assert_logits_match(logits, [torch.tensor(values) for values in expected["logits"]], 1e-5)
