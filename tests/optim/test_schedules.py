"""WSD, --step-batch-size-schedule and --final-mask-prob are functions of consumed samples."""

import random

import numpy as np
import pytest
import torch

from megatron_ext.base.training_config import BatchConfig, OptimizerConfig
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.step_plan import BatchSizeSchedule
from megatron_ext.optim.lr_schedule import LearningRateSchedule
from megatron_ext.tasks import bert, glm
from megatron_ext.training.startup import set_up_training
from megatron_ext.utils.errors import UserError
from tests.helpers.runs import (
    assert_logs_match,
    assert_runs_match,
    create_tiny_flags,
    run_pretraining_job,
)

WSD = "--lr-decay-style WSD --lr-warmup-iters 2"
MASK_SCHEDULE = "--mask-prob 0.5 --final-mask-prob 0.1"


def set_up_run(corpus, flags):
    is_glm = "--objective" in flags
    argv = create_tiny_flags(corpus, f"--num-layers 1 {flags}")
    run_config = parse_pretraining_flags("pretrain", argv, encoder_decoder=is_glm)
    return set_up_training(glm.TASK if is_glm else bert.TASK, run_config)


@pytest.mark.parametrize("style", [None, "linear", "cosine", "minus_sqrt"])
def test_wsd_matches_megatron_core(style):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    config = OptimizerConfig(
        lr=1e-3,
        min_lr=1e-4,
        lr_decay_style="WSD",
        lr_decay_iters=80,
        lr_warmup_iters=8,
        lr_wsd_decay_iters=30,
        lr_wsd_decay_style=style,
    )
    batch_config = BatchConfig(seq_length=8, micro_batch_size=4, train_iters=100)
    schedule = LearningRateSchedule(config, BatchSizeSchedule(batch_config, data_size=1))
    adam = torch.optim.AdamW([torch.zeros(1)])
    megatron_schedule = OptimizerParamScheduler(
        *(adam, 0, 1e-3, 1e-4, 32, 320, "WSD", 0.01, 0.01, 400, "constant"),
        wsd_decay_steps=120,
        lr_wsd_decay_style=style or "exponential",
    )
    for step in range(100):
        assert schedule.get_learning_rate(4 * step) == pytest.approx(adam.param_groups[0]["lr"])
        megatron_schedule.step(4)


def test_batch_sizes_match_megatron_core():
    from megatron.core.num_microbatches_calculator import StepBatchsizeNumMicroBatchesCalculator

    rng = random.Random(0)
    for _ in range(200):
        thresholds = [0, *rng.sample(range(1, 30), rng.randint(0, 4))]
        text = " ".join(f"{value / 4}K:{2 * rng.randint(1, 20)}" for value in thresholds)
        calculator = StepBatchsizeNumMicroBatchesCalculator(2, 1, False, 1, text, seq_length=24)
        train_samples = rng.randint(1, 400)
        expected = []
        consumed_samples = 0
        while consumed_samples + calculator.current_global_batch_size <= train_samples:
            size = calculator.current_global_batch_size
            expected.append((len(expected) + 1, range(consumed_samples, consumed_samples + size)))
            consumed_samples += size
            calculator.update(consumed_samples, consistency_check=True)
        config = BatchConfig(
            seq_length=24,
            micro_batch_size=2,
            train_samples=train_samples,
            step_batch_size_schedule=text,
        )
        sizes = BatchSizeSchedule(config, data_size=1)
        assert list(sizes.iterate_steps(0, 0)) == expected
        for iteration, indices in expected:
            assert sizes.count_samples(iteration) == indices.stop
            assert sizes.get_last_iteration(iteration, indices.stop) == len(expected)


def test_wsd_counts_steps_under_a_batch_size_schedule():
    batch_config = BatchConfig(
        seq_length=10, micro_batch_size=2, train_iters=8, step_batch_size_schedule="0:2 120:6"
    )
    sizes = BatchSizeSchedule(batch_config, data_size=1)
    config = OptimizerConfig(lr=1, lr_decay_style="WSD", lr_warmup_iters=2, lr_wsd_decay_iters=3)
    schedule = LearningRateSchedule(config, sizes)
    rates = [schedule.get_learning_rate(sizes.count_samples(step)) for step in range(9)]
    assert rates[:6] == [0, 0.5, 1, 1, 1, 1]
    assert 1 > rates[6] > rates[7] > rates[8] == 0


@pytest.mark.parametrize("objective", ["", "--objective palm", "--objective blank-infilling"])
def test_scheduled_sample_equals_the_sample_at_a_constant_rate(corpus, objective):
    schedule = "--mask-prob 0.5 --final-mask-prob 0.25 --mask-prob-decay-samples 64"
    _, (scheduled, _, _), _ = set_up_run(corpus, f"{objective} {schedule}")
    for index, mask_prob in ((0, 0.5), (16, 0.4375), (32, 0.375), (70, 0.25)):
        _, (constant, _, _), _ = set_up_run(corpus, f"{objective} --mask-prob {mask_prob}")
        (actual,), (expected,) = (
            stream.take(np.array([index])) for stream in (scheduled, constant)
        )
        assert all(np.array_equal(actual[key], expected[key]) for key in expected)


@pytest.mark.parametrize("objective", ["", "--objective span-corruption"])
def test_mask_rate_is_linear_in_training_and_final_in_validation(corpus, objective):
    flags = f"{objective} --seq-length 64 --short-seq-prob 0 --train-iters 250"
    flags += " --decoder-seq-length 64" * bool(objective)

    def measure_mask_rate(samples):
        if "masked_labels" in samples[0]:
            return sum(len(s["masked_labels"]) for s in samples) / sum(
                int((s["tokens"] > 3).sum()) for s in samples
            )
        targets, sources = (
            sum(int(((sample[key] > 4) & (sample[key] < 101)).sum()) for sample in samples)
            for key in ("decoder_labels", "tokens")
        )
        return targets / (targets + sources)

    _, (training, validation, _), _ = set_up_run(corpus, f"{flags} {MASK_SCHEDULE}")
    for start, expected in ((0, 0.49), (950, 0.3), (1900, 0.11), (4000, 0.1)):
        indices = np.arange(start, start + 100)
        samples = training.take(indices)
        assert measure_mask_rate(samples) == pytest.approx(expected, abs=0.03)
        lengths = [len(s["tokens"]) + len(s.get("decoder_tokens", ())) for s in samples]
        assert training.lengths(indices).tolist() == lengths
        assert max(len(sample["tokens"]) for sample in samples) <= 64
    _, (_, constant, _), _ = set_up_run(corpus, f"{flags} --mask-prob 0.1")
    indices = np.arange(20)
    for actual, expected in zip(validation.take(indices), constant.take(indices), strict=True):
        assert all(np.array_equal(actual[key], expected[key]) for key in expected)


def test_schedules_resume_in_another_layout(corpus, tmp_path):
    flags = (
        f"--num-layers 1 {WSD} --lr-wsd-decay-iters 4 {MASK_SCHEDULE} "
        "--step-batch-size-schedule '0:4 0.5K:8'"
    )
    expected = run_pretraining_job(0, corpus, flags)
    assert expected.column("consumed_samples") == [4, 8, 12, 16, 24, 32, 40, 48, 56, 64]
    run_pretraining_job(0, corpus, f"{flags} --save {tmp_path} --exit-interval 3")
    resumed = run_pretraining_job(2, corpus, f"{flags} --load {tmp_path}")
    assert_logs_match(resumed.rows, expected.rows[3:])


def test_decay_branched_from_a_longer_run_equals_a_shorter_run(corpus, tmp_path):
    flags = f"--num-layers 1 {WSD} --lr-wsd-decay-iters 4"
    run_pretraining_job(0, corpus, f"{flags} --train-iters 99 --save {tmp_path} --exit-interval 6")
    branch = run_pretraining_job(0, corpus, f"{flags} --load {tmp_path}")
    expected = run_pretraining_job(0, corpus, flags)
    expected.rows = [row for row in expected.rows if row["iteration"] > 6]
    assert_runs_match(branch, expected, tolerance=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr-decay-style WSD", "exactly one of --lr-wsd-decay-iters"),
        ("--lr-wsd-decay-style cosine", "pass --lr-decay-style WSD"),
        (f"{WSD} --lr-wsd-decay-iters 11", "Lower --lr-wsd-decay-iters"),
        ("--step-batch-size-schedule '0:4 1K:16'", "Remove --global-batch-size"),
        ("--step-batch-size-schedule '0:3 1K:8'", "schedule: batch size 3 is not a multiple"),
        ("--step-batch-size-schedule '1K:8'", "lacks the initial batch size"),
        ("--step-batch-size-schedule ''", "lacks the initial batch size"),
        ("--step-batch-size-schedule '0:0 1K:8'", "invalid entry '0:0'"),
        ("--step-batch-size-schedule '0:4 1X:8'", "invalid entry '1X:8'"),
        ("--step-batch-size-schedule '0:4 16:8'", "Thresholds count tokens"),
        ("--final-mask-prob 0", "nothing to predict"),
        ("--mask-prob-decay-samples 8", "requires --final-mask-prob"),
    ],
)
def test_invalid_schedules_are_rejected(corpus, flags, message):
    with pytest.raises(UserError, match=message):
        set_up_run(corpus, flags)
