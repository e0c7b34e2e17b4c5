"""Throughput, stragglers, traces, Weights & Biases and --skip-train."""

import gzip
import json
import os
import struct
import time
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_ext import pretrain
from megatron_ext.tasks import bert
from megatron_ext.training.monitoring.flops import get_peak_tflops
from megatron_ext.training.trainer import Trainer
from tests.helpers.classifier import create_finetune_runner
from tests.helpers.runs import (
    DROPOUT,
    FLAN_T5,
    get_error_message,
    get_weight_shards,
    pretrain_bert,
    pretrain_glm,
    run_pretraining_job,
)

SHORT_RUN = "--train-iters 2 --eval-iters 0 --log-interval 2"


@pytest.fixture(scope="module")
def runner(corpus, tmp_path_factory):
    return create_finetune_runner(corpus, tmp_path_factory)


def train_with_flop_counter(entry, argv):
    run_step = Trainer.run_step

    def run_counted_step(trainer, batches):
        with FlopCounterMode(display=False) as counter:
            result = run_step(trainer, batches)
        print(f"counted {counter.get_total_flops()}")
        return result

    Trainer.run_step = run_counted_step
    return entry(argv)


def assert_flops_match_counter(run):
    lines = run.output.splitlines()
    expected = sum(int(line.split()[1]) for line in lines if line.startswith("counted "))
    assert get_reported_flops(run) == pytest.approx(expected, rel=0.05)


def get_reported_flops(run, device_count=1):
    rows = zip(run.column("tflops_per_device"), run.column("seconds"), strict=True)
    return sum(1e12 * tflops * seconds * device_count for tflops, seconds in rows)


@pytest.mark.parametrize(
    ("entry", "flags"),
    [
        (pretrain_bert, DROPOUT),
        (pretrain_bert, "--hidden-size 16 --seq-length 128 --gated-mlp --attention-window 4"),
        (pretrain_glm, DROPOUT),
        (pretrain_glm, f"{FLAN_T5} --decoder-num-layers 2"),
    ],
)
def test_pretraining_flops_match_flop_counter(corpus, entry, flags):
    flags += f" {SHORT_RUN} --log-throughput"
    run = run_pretraining_job(0, corpus, flags, partial(train_with_flop_counter, entry))
    assert_flops_match_counter(run)
    assert "throughput per GPU (TFLOP/s/GPU)" in run.output and "mfu" not in run.rows[0]
    assert 1e8 < run.rows[0]["peak_memory_bytes"] < 1e10


def test_finetuning_flops_match_flop_counter(runner):
    entry = partial(train_with_flop_counter, runner.run_command)
    flags = "--log-throughput --exit-interval 2"
    assert_flops_match_counter(runner.run_finetuning_job(0, flags, entry))


def test_flops_are_divided_among_model_parallel_ranks(corpus):
    flags = f"{SHORT_RUN} --log-throughput --micro-batch-size 8"
    run = run_pretraining_job(2, corpus, f"{flags} --tensor-model-parallel-size 2")
    expected = get_reported_flops(run_pretraining_job(0, corpus, flags))
    assert get_reported_flops(run, device_count=2) == pytest.approx(expected, rel=0.05)


def test_peak_throughput_is_found_by_device_name():
    expected = {
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA A100-SXM4-40GB": 312,
        "NVIDIA A10": 125,
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
        "NVIDIA RTX A4000": None,
    }
    assert {name: get_peak_tflops(name) for name in expected} == expected


def pretrain_with_slow_rank(slow_function, argv):
    """Make each call of `slow_function` take 1,000 seconds on rank 1's clock."""
    clock = time.perf_counter
    delays = []
    time.perf_counter = lambda: clock() + sum(delays)

    def call_slowly(function, *arguments):
        if os.environ["RANK"] == "1" and function.__name__ == slow_function:
            delays.append(1000)
        return function(*arguments)

    providers = bert.dataset_provider, bert.model_provider
    steps = partial(call_slowly, bert.get_batch), partial(call_slowly, bert.forward_step)
    return get_weight_shards(pretrain(*providers, *steps, argv=argv))


@pytest.mark.parametrize("slow_function", ["get_batch", "forward_step"])
def test_slowest_rank_and_data_wait_are_reported(corpus, slow_function):
    flags = f"{SHORT_RUN} --micro-batch-size 4 --log-straggler --log-throughput"
    run = run_pretraining_job(2, corpus, flags, partial(pretrain_with_slow_rank, slow_function))
    (row,) = run.rows
    assert row["slowest_rank"] == 1 and "slowest rank: 1" in run.output
    assert row["median_rank_seconds"] < 1000 < row["slowest_rank_seconds"]
    assert (row["data_wait_seconds"] > 1000) == (slow_function == "get_batch")


def test_profile_traces_chosen_steps_of_chosen_ranks(corpus, tmp_path):
    flags = "--train-iters 4 --eval-iters 0 --num-layers 1 --profile --profile-step-start 1"
    run_pretraining_job(2, corpus, f"{flags} --profile-ranks 1 --profile-dir {tmp_path}")
    (path,) = tmp_path.iterdir()
    assert path.name == "rank_00001_iterations_2-3.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    names = [event.get("name") for event in events]
    assert names.count("aten::_fused_adamw_") == 4  # two parameter groups in each step


def pretrain_with_wandb(home, argv):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=str(home))
    return pretrain_bert(argv)


def read_wandb_history(path):
    """Return the logged rows of an offline run, whose file has the format of a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    offset = header_size = 7
    rows = []
    message = b""
    while offset + header_size <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, offset)
        offset += header_size + size
        message += content[offset - size : offset]
        if kind in (1, 4):  # an entire record, or its last fragment
            items = Record.FromString(message).history.item
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            rows += [row] if row else []
            message = b""
        if (remainder := -offset % 2**15) < header_size:  # the padding of a block
            offset += remainder
    return rows


def test_wandb_records_metrics_and_resumed_run_keeps_its_id(corpus, tmp_path):
    directory = tmp_path / "run"
    flags = f"--wandb-project test --save {directory} --load {directory} --exit-interval 5"
    entry = partial(pretrain_with_wandb, tmp_path)
    first, second = (run_pretraining_job(0, corpus, flags, entry) for _ in range(2))
    assert "Cannot log" not in first.output + second.output
    paths = sorted(directory.glob("wandb/offline-run-*/*.wandb"))
    assert len(paths) == 2 and paths[0].name == paths[1].name
    rows = [row for path in paths for row in read_wandb_history(path)]
    for key, split in (("lm loss", "train"), ("lm loss validation", "valid")):
        expected = [row for row in first.rows + second.rows if row["split"] == split]
        assert [(row["iteration"], row[key]) for row in rows if key in row] == [
            (row["iteration"], row["lm_loss"]) for row in expected
        ]


def test_failing_wandb_client_costs_one_warning(corpus, tmp_path):
    flags = f"{SHORT_RUN} --wandb-project invalid/name --wandb-save-dir {tmp_path}"
    run = run_pretraining_job(0, corpus, flags, partial(pretrain_with_wandb, tmp_path))
    assert run.output.count("warning: Cannot log to Weights & Biases") == 1
    assert run.column("iteration") == [2]


def list_files(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_skip_train_evaluates_a_pretraining_run_and_changes_nothing(corpus, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path}"
    trained = run_pretraining_job(0, corpus, f"{flags} --exit-interval 5 --no-save-optim")
    files = list_files(tmp_path)
    run = run_pretraining_job(0, corpus, f"{flags} --skip-train")
    assert [row["split"] for row in run.rows] == ["valid", "test"]
    assert run.rows[0] == trained.rows[-1]
    assert list_files(tmp_path) == files


def test_skip_train_evaluates_a_finetuning_run(runner, tmp_path):
    trained = runner.run_finetuning_job(0, f"--save {tmp_path} --epochs 1")
    run = runner.run_finetuning_job(0, f"--load {tmp_path} --skip-train")
    assert run.rows == trained.rows[-1:]
    torch.testing.assert_close(run.weights, trained.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--skip-train", "Pass --load or --pretrained-checkpoint"),
        ("--wandb-exp-name run", "--wandb-exp-name requires --wandb-project"),
        ("--profile-step-start 0", "--profile-step-start requires --profile"),
        ("--profile --profile-step-end 5", "must exceed --profile-step-start 10"),
        ("--profile", "the run ends at iteration 10"),
        ("--profile --profile-step-start 1 --profile-ranks 1", "--profile-ranks 1 is not a rank"),
        ("--save-interval-in-mins 5", "requires --save"),
    ],
)
def test_flags_without_effect_are_rejected(corpus, flags, message):
    assert message in get_error_message(0, corpus, flags)
