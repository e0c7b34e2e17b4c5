"""Training, gradient clipping and checkpointing of a model built from megatron-core layers."""

import runpy
from pathlib import Path

import pytest

from megatron_ext import pretrain
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    Run,
    assert_runs_match,
    create_tiny_flags,
    get_error_message,
    get_weight_shards,
    run_pretraining_job,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "pretrain_megatron_core.py"
FLAGS = "--num-layers 2 --train-iters 6 --bert-no-binary-head"


def pretrain_example(argv):
    example = runpy.run_path(str(EXAMPLE))
    names = "dataset_provider", "model_provider", "get_batch", "forward_step"
    return get_weight_shards(pretrain(*(example[name] for name in names), argv=argv))


def test_sharded_and_resumed_run_matches_one_process(corpus, tmp_path):
    expected = run_pretraining_job(0, corpus, FLAGS, pretrain_example)
    assert min(expected.column("grad_norm")) > 0.5, "gradient clipping must be active"
    checkpoint_flags = f"{FLAGS} --save {tmp_path} --load {tmp_path}"
    layout_flags = "--tensor-model-parallel-size 2 --use-distributed-optimizer --exit-interval 3"
    first = run_pretraining_job(4, corpus, f"{checkpoint_flags} {layout_flags}", pretrain_example)
    second = run_pretraining_job(0, corpus, checkpoint_flags, pretrain_example)
    assert_runs_match(Run(first.rows + second.rows, second.weights, ""), expected)


def test_verify_layout_passes(corpus):
    flags = create_tiny_flags(corpus, f"{FLAGS} --tensor-model-parallel-size 2 --verify-layout")
    assert "The layout matches one process" in launch_ranks(2, pretrain_example, flags).output


@pytest.mark.parametrize(
    "flag", ["--pipeline-model-parallel-size 2", "--sequence-parallel --model-parallel-size 2"]
)
def test_unsupported_layout_error_names_the_flag(corpus, flag):
    assert flag.split()[0] in get_error_message(2, corpus, f"{FLAGS} {flag}", pretrain_example)
