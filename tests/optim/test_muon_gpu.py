"""Muon on a GPU matches the CPU, and does not synchronize with the host."""

from functools import partial

import pytest

from tests.helpers import gpus
from tests.helpers.runs import assert_logs_match, assert_runs_match, pretrain_bert
from tests.training.test_gpu import train_on_gpu, train_with_sync_check

pytestmark = gpus.MARKS

MUON = "--optimizer muon --muon-nesterov --gated-mlp --num-layers 1 --train-iters 4"


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (0, ""),
        (2, "--distributed-backend gloo --tensor-model-parallel-size 2"),
        (2, "--distributed-backend gloo --use-distributed-optimizer --optimizer-cpu-offload"),
    ],
    ids=["plain", "tensor", "offloaded"],
)
def test_fp32_matches_cpu(corpus, one_process, world_size, layout):
    assert_runs_match(train_on_gpu(world_size, corpus, f"{MUON} {layout}"), one_process(MUON))


@pytest.mark.gpu_smoke
def test_bf16_step_matches_cpu_without_synchronizing(corpus, one_process):
    run = train_on_gpu(0, corpus, f"{MUON} --bf16", partial(train_with_sync_check, pretrain_bert))
    assert_logs_match(run.rows, one_process(MUON).rows, tolerance=2e-2)
