"""Trains one task with megatron_ext and with `transformers`, and compares scores and rates.

    python benchmarks/tasks.py entities MODEL train.conll dev.conll      # WNUT-17: entity F1
    python benchmarks/tasks.py multi-label MODEL train.jsonl dev.jsonl   # NLU++: micro F1
    python benchmarks/tasks.py qa MODEL questions.jsonl                  # XQuAD: F1

For `qa`, every fifth title is held out. Each side runs in a new process, with the same
hyperparameters and allocator setting. The baseline groups its batches by length. Training time
includes loading the model and tokenizing, and prediction time includes tokenizing and decoding.
"""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import run_in_subprocess

from megatron_ext import finetune
from megatron_ext.data.readers.conll import ConllReader
from megatron_ext.ops.device import configure_cpu_allocator
from megatron_ext.tasks.spans.answers import score_answer
from megatron_ext.tasks.spans.entities import compute_entity_metrics

TASK_NAMES = {"entities": "token-classifier", "multi-label": "classifier", "qa": "qa"}
# megatron_ext's default batch size and learning rate for a model of hidden size 384.
DEFAULTS = {"entities": (16, 1e-4), "multi-label": (32, 2e-4), "qa": (16, 1e-4)}
SEQ_LENGTH = 384


def read_records(task, path):
    if task == "entities":
        keys = ("tokens", "tags")
        return [dict(zip(keys, row.values, strict=True)) for row in ConllReader(path, keys, keys)]
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_splits(options):
    records = read_records(options.task, options.train)
    if options.valid:
        return records[: options.rows], read_records(options.task, options.valid)[: options.rows]
    held_out = set(sorted({record["title"] for record in records})[::5])
    return [
        [record for record in records if (record["title"] in held_out) == is_valid][: options.rows]
        for is_valid in (False, True)
    ]


def compute_score(task, records, rows):
    pairs = list(zip(records, rows, strict=True))
    if task == "entities":
        return compute_entity_metrics(*([row["tags"] for row in x] for x in (records, rows)))[0][
            "f1"
        ]
    if task == "qa":
        return np.mean([score_answer(row["answer"], [r["answer"]])[1] for r, row in pairs])
    correct_count = sum(len(set(record["labels"]) & set(row["labels"])) for record, row in pairs)
    return 2 * correct_count / sum(len(row["labels"]) for row in records + rows)


def train_native(options, records):
    """Return a function from records to prediction rows."""
    return finetune(
        TASK_NAMES[options.task],
        pretrained_checkpoint=options.model,
        train_data=records,
        epochs=options.epochs,
        lr=options.lr,
        global_batch_size=options.batch_size,
        seq_length=SEQ_LENGTH,
        seed=options.seed,
        no_save_optim=True,
        device="cpu",
    ).predict


def measure_side(side, options):
    """Return the score, and the training and prediction rates in records per second."""
    train = train_native
    if side == "transformers":
        from tasks_peer import train_baseline

        train = partial(train_baseline, max_length=SEQ_LENGTH)
    train_records, valid_records = read_splits(options)
    torch.set_num_threads(options.threads)
    configure_cpu_allocator()
    start_time = time.perf_counter()
    predict = train(options, train_records)
    training_rate = options.epochs * len(train_records) / (time.perf_counter() - start_time)
    predict(valid_records[:8])  # warm-up
    start_time = time.perf_counter()
    rows = predict(valid_records)
    prediction_rate = len(rows) / (time.perf_counter() - start_time)
    return compute_score(options.task, valid_records, rows), training_rate, prediction_rate


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=TASK_NAMES)
    parser.add_argument("model")
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path, nargs="?")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--rows", type=int, help="use only the first ROWS records of each split")
    parser.add_argument("--threads", type=int, default=os.process_cpu_count())
    sides = ["megatron_ext", "transformers"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    options = parser.parse_args()
    options.batch_size = options.batch_size or DEFAULTS[options.task][0]
    options.lr = options.lr or DEFAULTS[options.task][1]
    results = []
    for side in options.sides:
        results.append(run_in_subprocess(measure_side, side, options))
        score, training_rate, prediction_rate = results[-1]
        print(
            f"{options.task}, {side}: F1 {score:.4f}, training {training_rate:,.1f} records/s, "
            f"prediction {prediction_rate:,.1f} records/s",
            flush=True,
        )
    if len(results) == 2:
        _, training_ratio, prediction_ratio = np.divide(*results)
        print(f"training {training_ratio:.2f}x, prediction {prediction_ratio:.2f}x")


if __name__ == "__main__":
    main()
