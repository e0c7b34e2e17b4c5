"""`verify-layout` accepts correct layouts, and names the mismatching tensor in faulty ones."""

import re
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from megatron_ext.parallel import TensorGroup
from megatron_ext.training.step.gradients import GradientSync
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import DROPOUT, create_tiny_flags, get_error_message, run_pretraining_job

SCRIPT = Path(__file__).parents[2] / "pretrain_bert.py"
TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"


def run_verify_layout(argv, target="pretrain-bert"):
    main(["verify-layout", str(target), *argv])


def verify_without_tied_gradient_all_reduce(argv):
    finish = GradientSync.finish_reduction
    GradientSync.finish_reduction = lambda self: (self._tied.clear(), finish(self))[1]
    run_verify_layout(argv)


def verify_without_tensor_parallel_all_reduce(argv):
    TensorGroup.copy_to_tensor_parallel_region = lambda self, x: x
    run_verify_layout(argv)


def assert_verification_passes(world_size, corpus, flags, target="pretrain-bert"):
    outcome = launch_ranks(world_size, run_verify_layout, create_tiny_flags(corpus, flags), target)
    assert not any(outcome.exit_codes), outcome.output
    assert outcome.output.count("The layout matches one process") == 1, outcome.output
    return outcome.output


def test_correct_layout_passes_and_writes_no_files(corpus, tmp_path):
    output_flags = f"--save {tmp_path}/run --load {tmp_path}/run --metrics-file {tmp_path}/metrics"
    layout = f"{TENSOR_2} {PIPELINE_2} --sequence-parallel --use-distributed-optimizer"
    output = assert_verification_passes(8, corpus, f"{layout} {DROPOUT} {output_flags}")
    assert 0 < float(re.search(r"gradients +(\S+) +in \w+\.", output)[1]) < 1e-4
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_half_precision_passes(corpus, precision):
    assert "float16's tolerance" in assert_verification_passes(4, corpus, f"{TENSOR_2} {precision}")


@pytest.mark.parametrize("precision", ["", "--bf16"])
def test_missing_tied_gradient_all_reduce_names_the_parameter(corpus, precision):
    message = get_error_message(
        2, corpus, f"{PIPELINE_2} {precision}", verify_without_tied_gradient_all_reduce
    )
    assert "in 1 of" in message
    assert "most in words.weight" in message


def test_missing_tensor_parallel_all_reduce_fails(corpus):
    message = get_error_message(2, corpus, TENSOR_2, verify_without_tensor_parallel_all_reduce)
    assert re.search(r"most in \w+\.", message)


def test_user_script_is_verified_with_its_modifications(corpus, tmp_path):
    assert_verification_passes(2, corpus, "", SCRIPT)
    # A mean over each micro-batch depends on how the global batch is partitioned.
    faulty_loss = "{k: v / batch.rows for k, v in model.losses(hidden, batch).items()}"
    faulty_script = tmp_path / "faulty.py"
    faulty_script.write_text(SCRIPT.read_text().replace("model.losses(hidden, batch)", faulty_loss))
    outcome = launch_ranks(
        2, run_verify_layout, create_tiny_flags(corpus, PIPELINE_2), faulty_script
    )
    assert all(outcome.exit_codes)
    assert "differs from one process" in outcome.output


def test_saved_run_provides_model_config_and_is_not_modified(corpus, tmp_path):
    output_flags = f"--save {tmp_path} --load {tmp_path}"
    run_pretraining_job(0, corpus, f"{output_flags} --ffn-hidden-size 48 --train-iters 1")
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert "iter_0000001" in assert_verification_passes(2, corpus, f"{output_flags} {TENSOR_2}")
    dry_run = launch_ranks(
        0, main, ["pretrain-bert", *create_tiny_flags("", f"{output_flags} --dry-run")]
    )
    assert "a vocabulary of 101 " in dry_run.output
    assert modification_times == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_hidden_size_is_reduced_when_model_exceeds_one_process(corpus):
    output = assert_verification_passes(
        2, corpus, f"{TENSOR_2} --hidden-size 128 --device-memory 0.015"
    )
    assert "Comparing it at --hidden-size 64" in output


def test_non_training_command_is_rejected():
    with pytest.raises(SystemExit, match="preprocess-data is neither"):
        run_verify_layout([], "preprocess-data")
