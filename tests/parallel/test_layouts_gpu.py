"""Compares NCCL layouts with one CPU process. Ranks share a GPU if there are too few."""

from functools import partial

import pytest
import torch

from megatron_ext.models.block import Block
from tests.helpers import gpus
from tests.helpers.runs import (
    DROPOUT,
    T5,
    Run,
    assert_logs_match,
    assert_runs_match,
    pretrain_bert,
    pretrain_glm,
    run_pretraining_job,
)

pytestmark = gpus.MARKS

TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"
INTERLEAVED = f"{PIPELINE_2} --num-layers-per-virtual-pipeline-stage 1"
OPTIMIZER = "--use-distributed-optimizer"
MODELS = {
    "bert": (pretrain_bert, ""),
    "glm": (pretrain_glm, "--objective palm --num-layers 2"),
    "t5": (pretrain_glm, f"{T5} --activation gelu --num-layers 2"),
}
LAYOUTS = {
    "data": ("bert", 2, ""),
    "optimizer": ("bert", 3, f"{OPTIMIZER} --global-batch-size 12"),
    "fsdp": ("bert", 2, "--use-torch-fsdp2"),
    "tensor": ("bert", 2, TENSOR_2),
    "sequence": ("bert", 2, f"{TENSOR_2} --sequence-parallel --recompute-granularity full"),
    "pipeline": ("bert", 4, "--pipeline-model-parallel-size 4"),
    "interleaved": ("bert", 2, INTERLEAVED),
    "t5-pipeline": ("t5", 2, PIPELINE_2),
    "glm-interleaved-data": ("glm", 4, INTERLEAVED),
}


def train_on_gpus(rank_count, corpus, flags, entry=pretrain_bert):
    entry = partial(gpus.report_replays, entry)
    return run_pretraining_job(rank_count, corpus, f"--device cuda {flags}", entry, seconds=500)


def assert_every_rank_replayed(run, rank_count):
    # The simulated GPU sends over gloo, whose tensor-parallel collectives cannot be captured.
    if torch.cuda.get_device_name() != "Simulated GPU" or "tensor 1 " in run.output:
        assert all(f"rank {rank} replayed" in run.output for rank in range(rank_count))


@pytest.mark.gpu_smoke_case("glm-interleaved-data")
@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_matches_one_process(corpus, name):
    model, rank_count, layout = LAYOUTS[name]
    entry, model_flags = MODELS[model]
    run = train_on_gpus(rank_count, corpus, f"{model_flags} {layout}", entry)
    batch_flags = "--global-batch-size 12" if name == "optimizer" else ""
    assert_runs_match(run, run_pretraining_job(0, corpus, f"{model_flags} {batch_flags}", entry))
    if name != "fsdp":
        assert_every_rank_replayed(run, rank_count)


def train_with_slow_backward_passes(argv):
    forward = Block.forward

    def forward_with_delay(*arguments):
        output = forward(*arguments)
        if output.requires_grad:
            output.register_hook(lambda _: torch.cuda._sleep(10**7))  # cycles
        return output

    Block.forward = forward_with_delay
    return pretrain_bert(argv)


def test_a_reduction_waits_for_the_replayed_backward_pass(corpus, one_process):
    if torch.cuda.get_device_name() == "Simulated GPU":
        pytest.skip("the simulated GPU runs all streams in order")
    run = train_on_gpus(2, corpus, "", train_with_slow_backward_passes)
    assert_every_rank_replayed(run, 2)
    assert_runs_match(run, one_process())


def test_eight_ranks_resume_and_save(corpus, one_process, tmp_path):
    checkpoint_flags = f"--save {tmp_path} --load {tmp_path} --exit-interval"
    layout = f"{TENSOR_2} {PIPELINE_2} --sequence-parallel {OPTIMIZER}"
    first = run_pretraining_job(0, corpus, f"{checkpoint_flags} 2")
    second = train_on_gpus(8, corpus, f"{layout} {checkpoint_flags} 8")
    third = run_pretraining_job(0, corpus, f"{checkpoint_flags} 10")
    assert_runs_match(Run(first.rows + second.rows + third.rows, third.weights, ""), one_process())
    assert_every_rank_replayed(second, 8)


@pytest.mark.parametrize("layout", [OPTIMIZER, TENSOR_2, PIPELINE_2], ids=lambda flags: flags[2:8])
def test_bf16_matches_fp32_within_tolerance(corpus, one_process, layout):
    run = train_on_gpus(2, corpus, f"--bf16 {layout}")
    assert_logs_match(run.rows, one_process().rows, tolerance=2e-2)


def test_resuming_a_pipeline_with_dropout_is_exact(corpus, tmp_path):
    """The resumed run computes eagerly where the uninterrupted one replays graphs."""
    flags = f"--bf16 {DROPOUT} {PIPELINE_2} --num-layers 2 --train-iters 6"
    expected = train_on_gpus(2, corpus, f"{flags} --save {tmp_path} --save-interval 4")
    resumed = train_on_gpus(2, corpus, f"{flags} --load {tmp_path}/iter_0000004")
    assert len(resumed.column("loss")) == 2
    assert all(
        torch.equal(resumed.weights[name], weight) for name, weight in expected.weights.items()
    )
