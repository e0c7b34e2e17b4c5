"""`finetune-seq2seq` and optimizer offloading on a GPU match the CPU results."""

from functools import partial

import pytest
import torch

from megatron_ext.cli.finetuning import run_finetuning
from tests.helpers import gpus
from tests.helpers.runs import assert_runs_match, read_predictions, run_finetune_command
from tests.helpers.seq2seq import create_finetune_runner

pytestmark = gpus.MARKS

NO_VALIDATION = "--eval-iters 0 --label-smoothing 0.1"
OFFLOAD = "--optimizer-cpu-offload"


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


@pytest.fixture(scope="module")
def cpu_run(runner):
    return runner.run_finetuning_job(0, NO_VALIDATION)


def finetune_on_gpu(runner, world_size, flags, entry=None):
    return runner.run_finetuning_job(world_size, f"--device cuda {flags}", entry, seconds=500)


def finetune_with_device_logging(argv):
    replay = torch.cuda.CUDAGraph.replay
    step = torch._fused_adamw_

    def log_device_and_step(*tensor_lists, **options):
        print("stepped on", *{tensor.device.type for tensors in tensor_lists for tensor in tensors})
        step(*tensor_lists, **options)

    torch.cuda.CUDAGraph.replay = lambda graph: (print("replayed"), replay(graph))
    torch._fused_adamw_ = log_device_and_step
    return run_finetune_command(partial(run_finetuning, "seq2seq"), argv)


def test_fp32_losses_metrics_and_text_match_cpu(runner, tmp_path):
    run = finetune_on_gpu(runner, 0, f"--save {tmp_path}/gpu", finetune_with_device_logging)
    assert "replayed" in run.output
    assert_runs_match(run, runner.run_finetuning_job(0, f"--save {tmp_path}/cpu"))
    for row, expected_row in zip(
        *(read_predictions(tmp_path / name) for name in ("gpu", "cpu")), strict=True
    ):
        assert row == pytest.approx(expected_row, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ("--bf16", 2e-2),
        ("--fp16 --loss-scale 1024", 3e-3),
        (f"--bf16 {OFFLOAD}", 2e-2),
        (f"--fp16 --loss-scale 1024 {OFFLOAD}", 3e-3),
    ],
)
def test_half_precision_losses_match_fp32(runner, cpu_run, flags, tolerance):
    run = finetune_on_gpu(runner, 0, f"{NO_VALIDATION} {flags}")
    assert run.column("loss") == pytest.approx(cpu_run.column("loss"), rel=tolerance)


@pytest.mark.gpu_smoke_case("plain")
@pytest.mark.parametrize(
    ("world_size", "layout"),
    [(0, ""), (2, ""), (2, "--use-distributed-optimizer"), (2, "--tensor-model-parallel-size 2")],
    ids=["plain", "data", "sharded", "tensor"],
)
def test_the_offloaded_optimizer_steps_on_the_host(runner, cpu_run, world_size, layout):
    flags = f"{NO_VALIDATION} {OFFLOAD} --distributed-backend gloo {layout}"
    run = finetune_on_gpu(runner, world_size, flags, finetune_with_device_logging)
    assert "stepped on" in run.output and "stepped on cuda" not in run.output
    assert_runs_match(run, cpu_run)
