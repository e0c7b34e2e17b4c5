"""Helpers that run tiny training jobs and compare their logs and weights."""

import json
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_ext import pretrain
from megatron_ext.cli.failures import report_failures
from megatron_ext.parallel.shards import get_local_region, get_local_storage
from megatron_ext.tasks import bert, glm
from tests.helpers.ranks import launch_ranks

NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
T5 = (
    "--objective span-corruption --position-embedding-type relative --normalization RMSNorm "
    "--disable-bias-linear --unscaled-attention --norm-epsilon 1e-6"
)
FLAN_T5 = f"{T5} --gated-mlp --activation gelu_tanh --untie-embeddings-and-output-weights"
# --clip-grad is low enough that every step clips its gradients.
TINY_FLAGS = (
    "--device cpu --num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 32 "
    "--micro-batch-size 2 --global-batch-size 8 --lr 1e-3 --clip-grad 0.5 --split 8,1,1 "
    f"--log-interval 1 --eval-interval 5 --eval-iters 1 {NO_DROPOUT}"
)


@dataclass
class Run:
    """The logged metrics, final weights and console output of a training run."""

    rows: list  # the records of --metrics-file
    weights: dict  # unsharded tensors, by parameter name
    output: str

    def column(self, key, split="train"):
        """Return the value of `key` in each logged row of `split`."""
        return [row[key] for row in self.rows if row["split"] == split]


def create_tiny_flags(corpus, flags=""):
    """Return the argv of a ten-step run on `corpus`; `flags` override the defaults."""
    duration_flag = "" if "--train-samples" in flags else "--train-iters 10"
    return shlex.split(f"{TINY_FLAGS} {corpus} {duration_flag} {flags}")


def pretrain_bert(argv):
    """Pretrain a BERT model and return this rank's shards of the final weights."""
    providers = bert.dataset_provider, bert.model_provider, bert.get_batch, bert.forward_step
    return get_weight_shards(pretrain(*providers, replayable=True, argv=argv))


def pretrain_glm(argv):
    """Pretrain an encoder-decoder model and return this rank's shards of the final weights."""
    providers = glm.dataset_provider, glm.model_provider, glm.get_batch, glm.forward_step
    return get_weight_shards(pretrain(*providers, encoder_decoder=True, replayable=True, argv=argv))


def get_weight_shards(trainer):
    """Return (name, global shape, region, values) for each local parameter shard."""
    return [
        (
            weight.name,
            weight.main_param.shape,
            get_local_region(weight.main_param),
            get_local_storage(weight.main_param).cpu().numpy(),
        )
        for weight in trainer.weights.all
    ]


def run_pretraining_job(world_size, corpus, flags="", entry=pretrain_bert, seconds=120):
    """Run a tiny pretraining job on `world_size` ranks, assert success, and return its `Run`."""
    with tempfile.TemporaryDirectory() as directory:
        metrics_path = Path(directory) / "metrics.jsonl"
        argv = [*create_tiny_flags(corpus, flags), "--metrics-file", str(metrics_path)]
        outcome = launch_ranks(world_size, entry, argv, seconds=seconds)
        assert not any(outcome.exit_codes), outcome.output
        rows = [json.loads(line) for line in metrics_path.read_text().splitlines()]
    return Run(rows, merge_shards(outcome.results), outcome.output)


def get_error_message(world_size, corpus, flags="", entry=pretrain_bert):
    """Assert that the run fails with one error message and no traceback; return the message."""
    outcome = launch_ranks(world_size, entry, create_tiny_flags(corpus, flags))
    assert all(outcome.exit_codes), outcome.output
    assert "Traceback" not in outcome.output, outcome.output
    assert outcome.output.count("error: ") == 1, outcome.output
    return outcome.output.split("error: ")[1]


@dataclass(frozen=True)
class FinetuneRunner:
    """A fine-tuning command and a directory with `model`, `train.jsonl` and `valid.jsonl`."""

    command: Callable
    default_flags: str
    directory: Path
    model: str

    def build_argv(self, extra_flags=""):
        files = (
            f"--train-data {self.directory}/train.jsonl --valid-data {self.directory}/valid.jsonl"
        )
        model = f"--pretrained-checkpoint {self.directory}/{self.model}"
        return shlex.split(f"{self.default_flags} {files} {model} {extra_flags}")

    def run_command(self, argv):
        return run_finetune_command(self.command, argv)

    def run_finetuning_job(self, world_size, extra_flags="", entry=None, seconds=120):
        """Fine-tune on `world_size` ranks, assert success, and return the `Run`."""
        with tempfile.TemporaryDirectory() as directory:
            metrics_path = Path(directory) / "metrics.jsonl"
            argv = self.build_argv(f"{extra_flags} --metrics-file {metrics_path}")
            outcome = launch_ranks(world_size, entry or self.run_command, argv, seconds=seconds)
            assert not any(outcome.exit_codes), outcome.output
            return Run(read_rows(metrics_path), merge_shards(outcome.results), outcome.output)

    def get_error_message(self, world_size, extra_flags):
        """Assert that the run fails before its first step with one error; return the message."""
        outcome = launch_ranks(world_size, self.run_command, self.build_argv(extra_flags))
        assert all(outcome.exit_codes), outcome.output
        assert "Traceback" not in outcome.output and " iteration " not in outcome.output
        (message,) = outcome.output.split("error: ")[1:]
        return message


def run_finetune_command(command, argv):
    """Run a fine-tuning command and return this rank's shards of the final weights."""
    with report_failures():
        return get_weight_shards(command(argv))


def read_predictions(run_directory):
    """Return the rows of `predictions.jsonl` in the run's last checkpoint."""
    return read_rows(max(run_directory.glob("iter_*")) / "predictions.jsonl")


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def merge_shards(shards_by_rank):
    """Merge all ranks' shards into full tensors, asserting that replicas are bitwise equal."""
    shards_by_name = defaultdict(list)
    for shards in shards_by_rank:
        for name, *shard in shards:
            shards_by_name[name].append(shard)
    full_tensors = {}
    for name, shards in shards_by_name.items():
        full_tensor = torch.full(shards[0][0], torch.nan)
        for _, region, values in shards:
            full_tensor[region] = torch.from_numpy(values)
        for _, region, values in shards:
            assert torch.equal(full_tensor[region], torch.from_numpy(values)), (
                f"replicas of {name} differ"
            )
        assert full_tensor.isfinite().all(), name
        full_tensors[name] = full_tensor
    return full_tensors


def assert_tensors_match(actual, expected, tolerance=1e-4, name=""):
    """Assert equality within `tolerance`, relative to the largest magnitude in `expected`."""
    assert actual.shape == expected.shape, name
    difference = (actual.double().cpu() - expected.double().cpu()).abs().max()
    assert difference <= tolerance * expected.abs().max().item(), f"{name}: {difference}"


def assert_logs_match(actual, expected, tolerance=1e-4):
    """Compare metrics rows. `tolerance` is absolute for values below 1 and relative above."""
    assert len(actual) == len(expected) > 0
    for row, expected_row in zip(actual, expected, strict=True):
        assert row.keys() == expected_row.keys()
        for key, value in expected_row.items():
            if key.endswith(("loss", "grad_norm")) and value is not None:
                max_difference = tolerance * max(1, abs(value))
                assert abs(row[key] - value) <= max_difference, (key, row, expected_row)
            elif key != "seconds":
                assert row[key] == value, (key, row, expected_row)


def assert_runs_match(actual, expected, tolerance=1e-4):
    """Assert that two runs have the same logs and final weights, within `tolerance`."""
    assert_logs_match(actual.rows, expected.rows, tolerance)
    assert actual.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        assert (actual.weights[name] - weight).abs().max() <= tolerance, name
