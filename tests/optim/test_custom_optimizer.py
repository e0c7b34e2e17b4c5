"""An optimizer defined in one file outside the package: examples/sgd_optimizer.py."""

import runpy
from pathlib import Path

import pytest
import torch

from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.optim.optimizer import Optimizer
from megatron_ext.optim.registry import register_optimizer
from megatron_ext.tasks import bert
from megatron_ext.training.startup import set_up_training
from megatron_ext.training.trainer import create_loader
from tests.helpers.ranks import launch_ranks, run_on_ranks
from tests.helpers.runs import (
    assert_logs_match,
    assert_runs_match,
    create_tiny_flags,
    get_error_message,
    pretrain_bert,
    run_pretraining_job,
)

EXAMPLE = Path(__file__).parents[2] / "examples/sgd_optimizer.py"
SGD = "--optimizer sgd --sgd-momentum 0.8 --lr 0.05 --lr-decay-style constant --eval-iters 0"


def pretrain_with_sgd_registered(argv):
    runpy.run_path(EXAMPLE)
    return pretrain_bert(argv)


def pretrain_with_stateless_optimizer(argv):
    @register_optimizer("plain")
    class PlainSgd(Optimizer):
        def update_shard(self, shard, grad, state, learning_rate):
            shard.values.sub_(grad, alpha=learning_rate)

    return pretrain_bert(argv)


def train_with_torch_sgd(argv):
    """Compute gradients with the trainer, but clip and update with torch's own functions."""
    trainer, (samples, _, _), _ = set_up_training(bert.TASK, parse_pretraining_flags("test", argv))
    parameters = dict(trainer.modules[0].model.named_parameters())
    groups = [
        {"params": [p for p in parameters.values() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in parameters.values() if p.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.8)
    for step in create_loader(trainer, samples).iterate_steps(trainer.sizes.iterate_steps(0, 0)):
        trainer.compute_gradients(step)
        torch.nn.utils.clip_grad_norm_(parameters.values(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in parameters.items()}


@pytest.fixture(scope="module")
def reference(corpus):
    return run_pretraining_job(0, corpus, SGD, pretrain_with_sgd_registered)


def test_matches_torch_sgd(corpus, reference):
    (expected,) = run_on_ranks(0, train_with_torch_sgd, create_tiny_flags(corpus))
    torch.testing.assert_close(reference.weights, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "resumed_layout", ["--use-distributed-optimizer", "--use-torch-fsdp2 --optimizer-cpu-offload"]
)
def test_checkpoint_moves_between_layouts(corpus, reference, tmp_path, resumed_layout):
    flags = f"{SGD} --save {tmp_path} --load {tmp_path}"
    layout = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"
    first = run_pretraining_job(
        4, corpus, f"{flags} {layout} --exit-interval 5", pretrain_with_sgd_registered
    )
    second = run_pretraining_job(
        2, corpus, f"{flags} {resumed_layout}", pretrain_with_sgd_registered
    )
    second.rows[:0] = first.rows
    assert_runs_match(second, reference)


def test_resuming_with_another_optimizer_is_rejected(corpus, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path}"
    run_pretraining_job(0, corpus, f"{flags} --exit-interval 1")
    message = get_error_message(0, corpus, f"{flags} {SGD}", pretrain_with_sgd_registered)
    assert "holds the state of --optimizer adam, not sgd" in message


def test_stateless_optimizer_resumes(corpus, tmp_path):
    flags = "--optimizer plain --lr 0.05 --eval-iters 0 --train-iters 4"
    expected = run_pretraining_job(0, corpus, flags, pretrain_with_stateless_optimizer)
    flags += f" --save {tmp_path} --load {tmp_path} --exit-interval 2"
    first = run_pretraining_job(0, corpus, flags, pretrain_with_stateless_optimizer)
    second = run_pretraining_job(0, corpus, flags, pretrain_with_stateless_optimizer)
    assert_logs_match(first.rows + second.rows, expected.rows, tolerance=0)


def test_dry_run_counts_the_optimizer_state(corpus):
    def get_resting_mib(flags):
        argv = create_tiny_flags(corpus, f"--dry-run --hidden-size 256 {flags}")
        output = launch_ranks(0, pretrain_with_sgd_registered, argv).output
        return float(output.split("traffic\n")[1].split()[1])

    # Weights and one buffer, against weights and Adam's two moments.
    assert get_resting_mib(SGD) / get_resting_mib("") == pytest.approx(2 / 3, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--optimizer lion", "--optimizer lion is not registered. Choose from adam, muon, sgd"),
        ("--sgd-momentum 0.5", "--sgd-momentum requires --optimizer sgd"),
    ],
)
def test_invalid_optimizer_flags_are_rejected(corpus, flags, expected):
    assert expected in get_error_message(0, corpus, flags, pretrain_with_sgd_registered)
