"""Tiny classifiers and their data, and fine-tuning runs in one process or split over two ranks."""

import json
import os
import random
import shlex
import tempfile
from functools import partial
from pathlib import Path

from megatron_ext.cli.commands import split_finetune
from megatron_ext.cli.failures import report_failures
from megatron_ext.cli.finetuning import run_finetuning
from tests.helpers.checkpoints import create_huggingface_model, save_huggingface_model
from tests.helpers.ranks import launch_ranks
from tests.helpers.runs import (
    NO_DROPOUT,
    Run,
    get_weight_shards,
    merge_shards,
    run_finetune_command,
)

LABELS = ["apricot", "bilberry", "cloudberry"]
# Ten steps over two epochs, each with a short last batch, and with gradient clipping active.
# The key bias has a zero gradient; --adam-eps keeps Adam from amplifying its rounding errors.
_TRAINING_FLAGS = (
    "--device cpu --epochs 2 --global-batch-size 8 --lr 1e-3 --clip-grad 0.5 --log-interval 1 "
    f"--adam-eps 1e-6 --show-samples 0 --distributed-timeout-minutes 1 {NO_DROPOUT}"
)


def write_texts(path, row_count, seed, labels=LABELS):
    """Write random texts as JSON Lines, cycling through `labels`, and return `path`."""
    rng = random.Random(seed)
    rows = [
        {
            "text": " ".join(f"w{rng.randrange(80)}" for _ in range(rng.randint(1, 20))),
            "label": labels[index % len(labels)],
        }
        for index in range(row_count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def create_huggingface_classifier(family="Bert", **settings):
    labels = {"id2label": dict(enumerate(LABELS))}
    return create_huggingface_model(f"{family}ForSequenceClassification", **labels | settings)


def create_job_flags(directory, corpus, model):
    """Save `model` and labelled data in `directory`, and return the flags that select them."""
    model_directory = directory / "model"
    save_huggingface_model(model, model_directory, corpus)
    train_path = write_texts(directory / "train.jsonl", 34, 0)
    valid_path = write_texts(directory / "valid.jsonl", 9, 1)
    return (
        f"--pretrained-checkpoint {model_directory} --train-data {train_path} "
        f"--valid-data {valid_path}"
    )


def run_unsplit(argv, _server_argv):
    """The entry point of a reference run with `finetune-classifier`."""
    return run_finetune_command(partial(run_finetuning, "classifier"), argv)


def run_split_rank(argv, server_argv):
    """The entry point of one rank of `split-finetune`."""
    with report_failures():
        uses_server_argv = os.environ["RANK"] == "1" and server_argv is not None
        return get_weight_shards(split_finetune.run(server_argv if uses_server_argv else argv))


def launch_job(
    flags, server_flags=None, entry_point=run_split_rank, metrics_path=None, timeout=120
):
    """Run a job and return its outcome. Without `server_flags`, both ranks get `flags`."""
    argv = shlex.split(f"{_TRAINING_FLAGS} {flags}")
    if metrics_path:
        argv += ["--metrics-file", str(metrics_path)]
    server_argv = None if server_flags is None else shlex.split(f"--device cpu {server_flags}")
    world_size = 0 if entry_point is run_unsplit else 2
    return launch_ranks(world_size, entry_point, argv, server_argv, seconds=timeout)


def run_job(flags, server_flags=None, entry_point=run_split_rank, timeout=120):
    """Run a job that must succeed. The `Run` also has `weight_names_by_rank` and `traffic`."""
    with tempfile.TemporaryDirectory() as directory:
        metrics_path = Path(directory) / "metrics.jsonl"
        outcome = launch_job(flags, server_flags, entry_point, metrics_path, timeout)
        assert not any(outcome.exit_codes), outcome.output
        rows = [json.loads(line) for line in metrics_path.read_text().splitlines()]
    run = Run(rows, merge_shards(outcome.results), outcome.output)
    run.weight_names_by_rank = [{name for name, *_ in shards} for shards in outcome.results]
    run.traffic = [
        (row.pop("bytes_sent"), row.pop("bytes_received")) for row in rows if "bytes_sent" in row
    ]
    return run


def get_error_message(flags, server_flags=None, entry_point=run_split_rank):
    """Run a job, assert that it reports exactly one error, and return the message."""
    outcome = launch_job(flags, server_flags, entry_point)
    assert all(outcome.exit_codes) and "Traceback" not in outcome.output, outcome.output
    assert outcome.output.count("error: ") == 1, outcome.output
    return outcome.output.split("error: ")[1]
