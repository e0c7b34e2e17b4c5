"""Non-finite steps are skipped, divergence stops a run, and healthy noise does neither."""

import json
import math
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from megatron_ext import pretrain
from megatron_ext.base.data_config import DataConfig
from megatron_ext.checkpoint import directories
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.tasks import bert
from megatron_ext.training.loop import _is_stationary
from megatron_ext.training.monitoring.divergence import DivergenceDetector
from megatron_ext.training.trainer import StepResult, Trainer
from tests.helpers.checkpoints import assert_identical
from tests.helpers.runs import (
    assert_logs_match,
    get_error_message,
    get_weight_shards,
    pretrain_glm,
    run_pretraining_job,
)

MODEL = SimpleNamespace(vocab_size=30_000, labels=("negative", "positive"))
SMALL_RUN = "--num-layers 1 --global-batch-size 2 --eval-iters 0"


def follow_losses(losses, name, target_count, is_stationary=True, restart_interval=None):
    """Feed `losses` to a detector, which is saved and restored every `restart_interval` steps."""
    detector = DivergenceDetector(MODEL)
    for iteration, loss in enumerate(losses, 1):
        if restart_interval and iteration % restart_interval == 0:
            state = json.loads(json.dumps(detector.state_dict(), allow_nan=False))
            detector = DivergenceDetector(MODEL)
            detector.load_state_dict(state)
        detector.is_stationary = is_stationary
        result = StepResult(iteration, 1, 1, {name: 1.0}, None, False, {name: target_count})
        detector.add_step(result, loss)
        if detector.cause:
            return detector
    detector.finish_job(iteration, is_run_complete=True)
    return detector


def sample_pretraining_loss(rng, step):
    return 2 + 8.3 * math.exp(-step / 200) + rng.gauss(0, 0.1)


def sample_classifier_loss(rng, error_rate):
    return rng.uniform(1, 12) if rng.random() < error_rate else rng.expovariate(1000)


# The loss name, the targets per step, whether the stream is stationary, and the loss of a step.
HEALTHY_RUNS = {
    "pretraining": ("lm_loss", 500, True, sample_pretraining_loss),
    "spikes": (
        "lm_loss",
        500,
        True,
        lambda rng, step: 40 if 500 < step % 700 < 530 else sample_pretraining_loss(rng, step),
    ),
    "domain shift": ("lm_loss", 500, False, lambda rng, step: 0.1 if step < 300 else 11.0),
    "non-finite batches": ("lm_loss", 500, True, lambda rng, _: rng.choice([3] * 9 + [math.inf])),
    "two sources": ("lm_loss", 5, True, lambda rng, _: 6 if rng.random() < 0.7 else 0.1),
    "one sample per step": ("label_loss", 1, True, lambda rng, _: sample_classifier_loss(rng, 0.3)),
    "loss near zero": ("label_loss", 32, True, lambda rng, step: 1e-6 if step < 50 else 0.7),
    "squared error": ("error", 1, True, lambda rng, _: rng.gauss(0, 10) ** 2),
    "sparse targets": ("task_loss", 32, True, lambda rng, _: rng.choice([0, 400, 500, 600])),
    "negative loss": ("likelihood", 32, True, lambda rng, step: -step / 100 + rng.gauss(0, 1)),
}


@pytest.mark.parametrize("kind", HEALTHY_RUNS)
def test_healthy_run_never_diverges(kind):
    name, target_count, is_stationary, sample_loss = HEALTHY_RUNS[kind]
    for seed in range(10):
        rng = random.Random(seed)
        losses = [sample_loss(rng, step) for step in range(2500)]
        detector = follow_losses(losses, name, target_count, is_stationary)
        assert detector.cause is None
        assert detector.healthy_iteration > 1500 or kind == "loss near zero"


@pytest.mark.parametrize(
    ("diverged_loss", "cause"),
    [
        (lambda step: math.inf, "not finite in every step from iteration 1001 to 1020"),
        (lambda step: math.inf if step % 4 else 3, "not been finite in most steps"),
        (lambda step: 50, "now 50, has been far above its initial value"),
        (lambda step: 7, "to 7, and has not recovered"),
    ],
)
def test_divergence_is_detected_across_restarts(diverged_loss, cause):
    rng = random.Random(0)
    losses = [sample_pretraining_loss(rng, step) for step in range(1000)]
    losses += map(diverged_loss, range(1100))
    detector = follow_losses(losses, "lm_loss", 500)
    assert cause in detector.cause
    assert 950 < detector.healthy_iteration < 1000
    assert follow_losses(losses, "lm_loss", 500, restart_interval=7).cause == detector.cause


def pretrain_with_scaled_loss(iterations, factor, argv):
    """Multiply the last rank's losses by `factor` in `iterations`."""
    run_step = Trainer.run_step
    factors = []

    def select_factor_and_run_step(trainer, batches):
        is_affected = trainer.mesh.rank == trainer.mesh.size - 1
        factors[:] = [factor] * (is_affected and trainer.progress.iteration + 1 in iterations)
        return run_step(trainer, batches)

    def forward_step(*arguments):
        output = bert.forward_step(*arguments)
        if factors and torch.is_grad_enabled():
            return {name: loss * factors[0] for name, loss in output.items()}
        return output

    Trainer.run_step = select_factor_and_run_step
    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, forward_step
    return get_weight_shards(pretrain(*providers, argv=argv))


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [
        (0, ""),
        (0, "--fp16 --loss-scale 8"),
        (4, "--pipeline-model-parallel-size 2"),
        (2, "--optimizer muon --use-distributed-optimizer"),
    ],
)
def test_non_finite_step_equals_skipped_iteration(corpus, world_size, flags):
    flags += " --lr-decay-style constant --log-interval 5 --train-iters 5"
    run = run_pretraining_job(
        world_size, corpus, flags, partial(pretrain_with_scaled_loss, [3], math.nan)
    )
    assert run.output.count("not finite at iteration 3.") == 1
    assert run.column("nan_iterations") == run.column("skipped_iterations") == [1]
    skipping_run = run_pretraining_job(world_size, corpus, f"{flags} --iterations-to-skip 3")
    assert skipping_run.column("skipped_iterations") == [1]
    assert skipping_run.column("consumed_samples") == [40]
    assert run.column("loss") == skipping_run.column("loss")
    assert_identical(run.weights, skipping_run.weights)


@pytest.mark.parametrize(
    ("world_size", "factor", "cause"), [(0, 100, "far above"), (2, math.nan, "not finite")]
)
def test_diverged_run_keeps_healthy_checkpoint_and_same_command_resumes_it(
    corpus, tmp_path, world_size, factor, cause
):
    flags = f"{SMALL_RUN} --micro-batch-size 1 --train-iters 500 --log-interval 100"
    flags += f" --save {tmp_path} --load {tmp_path} --save-interval 5 --keep-last 1"
    entry = partial(pretrain_with_scaled_loss, range(13, 501), factor)
    message = get_error_message(world_size, corpus, flags, entry)
    assert cause in message and f"healthy checkpoint is {tmp_path}/iter_0000010." in message
    assert list(directories.list_native_checkpoints(tmp_path)) == [10]
    assert len(list(tmp_path.glob("diverged_iter_*"))) == 1
    resumed = run_pretraining_job(0, corpus, f"{flags} --log-interval 1 --exit-interval 12")
    assert resumed.column("iteration") == [11, 12]


def test_collapsed_run_keeps_healthy_checkpoint_after_resuming_with_another_lr(corpus, tmp_path):
    flags = f"{SMALL_RUN} --train-iters 70 --save {tmp_path} --load {tmp_path} --keep-last 1"
    flags += " --save-interval 10"
    entry = partial(pretrain_with_scaled_loss, range(25, 71), 1.7)
    run_pretraining_job(0, corpus, f"{flags} --exit-interval 40", entry)
    run_pretraining_job(0, corpus, f"{flags} --lr 1e-4", entry)
    assert list(directories.list_native_checkpoints(tmp_path)) == [20, 70]


def test_resuming_with_a_larger_loss_weight_is_not_a_divergence(corpus, tmp_path):
    flags = f"{SMALL_RUN} --train-iters 35 --save {tmp_path} --load {tmp_path}"
    run_pretraining_job(0, corpus, f"{flags} --exit-interval 3", pretrain_glm)
    run = run_pretraining_job(0, corpus, f"{flags} --decoder-loss-weight 10", pretrain_glm)
    assert run.column("iteration")[-1] == 35


def test_stream_whose_loss_may_rise_is_not_stationary():
    built_in_stream = SimpleNamespace(spans=())
    assert _is_stationary(built_in_stream, DataConfig(mask_prob=0.3, final_mask_prob=0.15))
    assert not _is_stationary(built_in_stream, DataConfig(mask_prob=0.1, final_mask_prob=0.8))
    assert _is_stationary(EpochSamples([], seed=0), DataConfig())
    assert not _is_stationary(EpochSamples([]), DataConfig())


def test_short_run_without_a_finite_step_fails_unless_the_check_is_disabled(corpus):
    entry = partial(pretrain_with_scaled_loss, range(4), math.nan)
    flags = f"{SMALL_RUN} --train-iters 3"
    assert "No checkpoint is from before" in get_error_message(0, corpus, flags, entry)
    run = run_pretraining_job(0, corpus, f"{flags} --ignore-divergence", entry)
    assert run.column("loss") == [None] * 3


def pretrain_with_targets_in_some_batches(argv):
    def get_batch(job, samples):
        batch = bert.get_batch(job, samples)
        if sum(len(sample["tokens"]) for sample in samples) % 2:
            batch.counts["lm_loss"] = 0
        batch.counts["unused_loss"] = 0
        batch.extras["has_targets"] = torch.tensor(batch.counts["lm_loss"] > 0)
        return batch

    def forward_step(job, model, batch, received):
        losses = bert.forward_step(job, model, batch, received)
        lm_loss = losses["lm_loss"] * batch.extras["has_targets"]
        return losses | {"lm_loss": lm_loss, "unused_loss": 0 * lm_loss}

    providers = bert.dataset_provider, bert.model_provider, get_batch, forward_step
    return get_weight_shards(pretrain(*providers, argv=argv))


def test_loss_without_targets_is_left_out_of_the_mean(corpus):
    flags = f"{SMALL_RUN} --eval-iters 4 --eval-interval 10"
    entry = pretrain_with_targets_in_some_batches
    step_run = run_pretraining_job(0, corpus, flags, entry)
    step_losses = [loss for loss in step_run.column("lm_loss") if loss is not None]
    assert 0 < len(step_losses) < 10 and min(step_losses) > 4
    run = run_pretraining_job(0, corpus, f"{flags} --log-interval 10", entry)
    assert run.column("lm_loss") == pytest.approx([sum(step_losses) / len(step_losses)])
    assert run.column("unused_loss") == run.column("unused_loss", "valid") == [None]
    assert_logs_match(run.rows[1:], step_run.rows[10:], tolerance=0)
    assert run.rows[1]["loss"] == pytest.approx(run.rows[1]["lm_loss"] + run.rows[1]["sop_loss"])
