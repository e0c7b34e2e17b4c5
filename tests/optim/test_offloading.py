"""`--optimizer-cpu-offload` changes where the optimizer runs, and nothing else."""

import os
import re
import sys
from pathlib import Path

import pytest

from megatron_ext.cli.main import main
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    assert_logs_match,
    assert_runs_match,
    create_tiny_flags,
    get_error_message,
    pretrain_bert,
    run_pretraining_job,
)

OFFLOAD = "--optimizer-cpu-offload"
DEEPSPEED = f"{OFFLOAD} --cpu-adam deepspeed"


def pretrain_with_ninja_on_path(argv):
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
    return pretrain_bert(argv)


def pretrain_without_deepspeed(argv):
    sys.modules["deepspeed"] = None
    return pretrain_bert(argv)


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (0, ""),
        (2, "--tensor-model-parallel-size 2 --sequence-parallel"),
        (4, "--pipeline-model-parallel-size 2 --use-distributed-optimizer"),
    ],
)
def test_offloading_does_not_change_results(corpus, one_process, world_size, layout):
    assert_runs_match(run_pretraining_job(world_size, corpus, f"{OFFLOAD} {layout}"), one_process())


@pytest.mark.timeout(400)  # DeepSpeed compiles its CPU Adam on first use
def test_deepspeed_resumes_fp16_run_and_skips_the_same_overflow_steps(
    corpus, one_process, tmp_path
):
    flags = "--fp16 --initial-loss-scale 1048576 --hysteresis 1"
    first_run = run_pretraining_job(0, corpus, f"{flags} --save {tmp_path} --exit-interval 1")
    resumed_run = run_pretraining_job(
        0,
        corpus,
        f"{flags} {DEEPSPEED} --load {tmp_path}",
        pretrain_with_ninja_on_path,
        seconds=300,
    )
    skipped_counts = resumed_run.column("skipped_iterations")
    assert skipped_counts[0] == 1 and skipped_counts[-1] == 0
    assert_logs_match(first_run.rows + resumed_run.rows, one_process(flags).rows, tolerance=1e-3)


@pytest.mark.timeout(400)
def test_deepspeed_resumes_from_torch_optimizer_state(corpus, one_process, tmp_path):
    first_run = run_pretraining_job(0, corpus, f"--save {tmp_path} --exit-interval 4")
    resumed_run = run_pretraining_job(
        0, corpus, f"{DEEPSPEED} --load {tmp_path}", pretrain_with_ninja_on_path, seconds=300
    )
    resumed_run.rows[:0] = first_run.rows
    assert_runs_match(resumed_run, one_process())


def test_deepspeed_errors_name_the_missing_extra_and_flag(corpus):
    assert "megatron-ext[deepspeed]" in get_error_message(
        0, corpus, DEEPSPEED, pretrain_without_deepspeed
    )
    assert f"needs {OFFLOAD}" in get_error_message(0, corpus, "--cpu-adam deepspeed")


def test_cuda_dry_run_excludes_offloaded_state(corpus):
    flags = create_tiny_flags(corpus, f"--dry-run --device cuda --bf16 --hidden-size 256 {OFFLOAD}")
    output = launch_ranks(0, main, ["pretrain-bert", *flags]).output
    parameter_count = int(re.search(r"\n0 +0-0 +4 +([\d,]+)", output)[1].replace(",", ""))
    resident_mib, peak_mib = map(
        float, re.search(r"\n0-0 +([\d.]+) MiB +([\d.]+) MiB", output).groups()
    )
    # Between steps the device holds only the bfloat16 parameters.
    assert resident_mib == pytest.approx(parameter_count * 2 / 2**20, rel=0.01)
    # The peak adds fp32 gradients, but no fp32 main parameters.
    assert parameter_count * (2 + 4) < peak_mib * 2**20 < parameter_count * (2 + 4 + 4)
