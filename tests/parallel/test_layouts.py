"""Every parallel layout gives the same losses, gradient norms and weights as one process."""

import pytest
import torch

from tests.helpers.runs import DROPOUT, assert_logs_match, assert_runs_match, run_pretraining_job

TENSOR_2 = "--tensor-model-parallel-size 2"
PIPELINE_2 = "--pipeline-model-parallel-size 2"


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (2, TENSOR_2),
        (4, "--tensor-model-parallel-size 4"),
        (2, PIPELINE_2),
        (3, "--pipeline-model-parallel-size 3"),
        (2, ""),
        (4, f"{TENSOR_2} {PIPELINE_2}"),
        (8, f"{TENSOR_2} {PIPELINE_2}"),
        (0, "--micro-batch-size 1"),
        (0, "--micro-batch-size 4"),
        (0, "--num-workers 2"),
        (4, "--pipeline-model-parallel-size 4 --micro-batch-size 8"),  # fewer batches than stages
        (2, f"{TENSOR_2} --sequence-parallel"),
        (2, f"{PIPELINE_2} --num-layers-per-virtual-pipeline-stage 1"),
        (4, f"{TENSOR_2} --use-distributed-optimizer"),
        (2, "--use-torch-fsdp2"),
    ],
)
def test_layout_matches_one_process(corpus, one_process, world_size, layout):
    expected = one_process()
    assert min(expected.column("grad_norm")) > 0.5, "gradient clipping must be active"
    assert_runs_match(run_pretraining_job(world_size, corpus, layout), expected)


@pytest.mark.parametrize(
    ("model", "world_size", "layout"),
    [
        ("--num-layers 5", 2, PIPELINE_2),
        ("--bert-no-binary-head --post-norm --embedding-norm", 4, f"{TENSOR_2} {PIPELINE_2}"),
        (
            "--position-embedding-type rope --gated-mlp --attention-window 3 --disable-bias-linear "
            "--global-attention-every 2 --normalization RMSNorm",
            2,
            f"{TENSOR_2} --sequence-parallel",
        ),
    ],
)
def test_other_models_match_one_process(corpus, one_process, model, world_size, layout):
    assert_runs_match(
        run_pretraining_job(world_size, corpus, f"{model} {layout}"), one_process(model)
    )


@pytest.mark.parametrize("layout", [TENSOR_2, f"{TENSOR_2} --sequence-parallel"])
def test_dropout_keeps_replicas_equal_and_recomputation_exact(corpus, one_process, layout):
    # `train` asserts that the replicas of each weight are identical on all ranks.
    expected = run_pretraining_job(2, corpus, f"{layout} {DROPOUT}")
    assert expected.column("loss") != pytest.approx(one_process().column("loss"), abs=1e-3)
    for granularity in ("full", "selective"):
        recomputed = run_pretraining_job(
            2, corpus, f"{layout} {DROPOUT} --recompute-granularity {granularity}"
        )
        assert all(
            torch.equal(recomputed.weights[name], expected.weights[name])
            for name in expected.weights
        )


@pytest.mark.parametrize(
    ("world_size", "layout"), [(0, ""), (2, ""), (4, f"{TENSOR_2} {PIPELINE_2}")]
)
def test_bf16_matches_fp32_within_tolerance(corpus, one_process, world_size, layout):
    run = run_pretraining_job(world_size, corpus, f"--bf16 {layout}")
    assert_logs_match(run.rows, one_process().rows, tolerance=2e-2)
    # The main parameters keep more precision than bfloat16.
    word_embedding = run.weights["words.weight"]
    assert not torch.equal(word_embedding, word_embedding.bfloat16().float())
