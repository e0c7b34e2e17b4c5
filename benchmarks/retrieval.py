"""Compares finetune-embedder with sentence-transformers on BANKING77, and measures its memory.

    python benchmarks/retrieval.py quality --train-data train.csv --test-data test.csv
    python benchmarks/retrieval.py speed --train-data train.csv --test-data test.csv
    python benchmarks/retrieval.py memory --train-data train.csv

The files have the fields `text` and `category`. A training pair is two questions of one category.
Recall at 1 ranks each test question against one training question per category.

quality: Both libraries train on the same batches with the same hyperparameters.
speed: Their steps alternate. The baseline's batches are grouped by length, and tokenized already.
memory: The peak resident memory of two steps at two global batch sizes, each in a new process.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from harness import (
    capture_stdout,
    describe_device,
    read_memory_status,
    run_in_subprocess,
    run_with_metrics,
)

from megatron_ext.cli.finetuning import run_finetuning
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.embedding import BertEmbedder, EmbedderConfig
from megatron_ext.training.trainer import create_loader

WARMUP_FRACTION = 0.1
WEIGHT_DECAY = 0.01
PREDICTION_REPEAT_COUNT = 3


def read_questions(path):
    """Return the questions of each category."""
    questions = defaultdict(list)
    for _, (text, category) in RecordReader(path, ["text", "category"]):
        questions[category].append(text)
    return questions


def create_pairs(questions, pair_count):
    rng = random.Random(0)
    pairs = []
    for texts in questions.values():
        texts = rng.sample(texts, len(texts))
        pairs += zip(texts, [*texts[1:], texts[0]], strict=True)
    return rng.sample(pairs, pair_count)


def create_test_pairs(options, questions):
    """Return test questions, each with the first training question of its category."""
    pairs = [
        (text, questions[category][0])
        for category, texts in read_questions(options.test_data).items()
        for text in texts
    ]
    return random.Random(0).sample(pairs, min(options.query_count, len(pairs)))


def build_argv(options, pairs, directory):
    path = directory / "train.jsonl"
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"query": q, "positive": p}) + "\n" for q, p in pairs)
    return [
        f"--pretrained-checkpoint={options.model}",
        f"--train-data={path}",
        f"--global-batch-size={options.batch_size}",
        f"--lr={options.lr}",
        f"--lr-warmup-fraction={WARMUP_FRACTION}",
        f"--weight-decay={WEIGHT_DECAY}",
        f"--seed={options.seed}",
        "--epochs=1",
        "--device=cpu",
    ]


class Baseline:
    """sentence-transformers' model and loss, with the optimizer settings of its trainer."""

    def __init__(self, name):
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        self.model = SentenceTransformer(name, device="cpu")
        self.loss = MultipleNegativesRankingLoss(self.model)
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)

    def tokenize_pairs(self, pairs):
        return [self.model.preprocess(list(texts)) for texts in zip(*pairs, strict=True)]

    def run_step(self, columns, learning_rate):
        self.model.train()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.loss(columns, None).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def compute_recall_at_1(encode, pairs):
    passages = sorted({passage for _, passage in pairs})
    vectors = encode(passages)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    nearest = (encode([query for query, _ in pairs]) @ vectors.T).argmax(1)
    return np.mean([passages[i] == passage for i, (_, passage) in zip(nearest, pairs, strict=True)])


def measure_cpu_seconds(function, *arguments):
    start_time = time.process_time()
    function(*arguments)
    return time.process_time() - start_time


def measure_quality(options, questions, directory):
    pairs = create_pairs(questions, options.pair_count)
    test_pairs = create_test_pairs(options, questions)
    untuned = compute_recall_at_1(BertEmbedder(options.model).embed_text_dataset, test_pairs)
    print(f"Recall at 1 of {len(test_pairs):,} queries. Untuned: {untuned:.4f}", flush=True)
    with capture_stdout():
        argv = [*build_argv(options, pairs, directory), f"--save={directory}/run"]
        run_finetuning("embedder", argv)
        recall = compute_recall_at_1(BertEmbedder(directory / "run").embed_text_dataset, test_pairs)
    print(f"megatron_ext, after {len(pairs):,} pairs: {recall:.4f}", flush=True)

    torch.manual_seed(options.seed)
    baseline = Baseline(options.model)
    ordered_pairs = EpochSamples(pairs, options.seed).take(np.arange(len(pairs)))
    for step, batch in enumerate(batched(ordered_pairs, options.batch_size, strict=False)):
        progress = step * options.batch_size / len(pairs)
        factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        baseline.run_step(baseline.tokenize_pairs(batch), options.lr * factor)
    print(f"sentence-transformers: {compute_recall_at_1(baseline.model.encode, test_pairs):.4f}")


def measure_speed(options, questions, directory):
    pairs = create_pairs(questions, options.step_count * options.batch_size)
    with capture_stdout():  # one step as a warm-up
        argv = [*build_argv(options, pairs, directory), "--exit-interval=1"]
        trainer = run_finetuning("embedder", argv)
    loader = create_loader(trainer, trainer.task.dataset_provider(trainer.job)[0])
    baseline = Baseline(options.model)
    pairs.sort(key=lambda pair: max(map(len, baseline.model.tokenizer(list(pair)).input_ids)))
    batches = list(map(baseline.tokenize_pairs, batched(pairs, options.batch_size, strict=True)))
    baseline.run_step(baseline.tokenize_pairs(pairs[:2]), options.lr)
    training_seconds = np.zeros(2)
    for step, columns in zip(trainer.sizes.iterate_steps(0, 0), batches, strict=True):
        training_seconds += [
            measure_cpu_seconds(lambda step=step: trainer.run_step(loader[step])),
            measure_cpu_seconds(baseline.run_step, columns, options.lr),
        ]
    print_rates("Training", "pairs", len(pairs) / training_seconds)

    texts = [query for query, _ in create_test_pairs(options, questions)]
    embedder = BertEmbedder(EmbedderConfig(load=options.model))
    encoders = embedder.embed_text_dataset, baseline.model.encode  # both sort by length
    seconds = [
        [measure_cpu_seconds(encode, texts) for encode in encoders]
        for _ in range(PREDICTION_REPEAT_COUNT)
    ]
    print_rates("Prediction", "texts", len(texts) / np.median(seconds, axis=0))


def print_rates(name, unit, rates):
    native, baseline = rates
    print(
        f"{name}, in {unit} per CPU second: megatron_ext {native:,.1f}, sentence-transformers "
        f"{baseline:,.1f}: {native / baseline:.2f}x"
    )


def measure_peak_memory(argv):
    _, rows = run_with_metrics(lambda flags: run_finetuning("embedder", flags), argv)
    assert np.isfinite(statistics.mean(row["loss"] for row in rows))
    return read_memory_status("VmHWM")


def measure_memory(options, questions, directory):
    if options.layer_count:
        from sentence_transformers import SentenceTransformer

        sizes = {"num_hidden_layers": options.layer_count}
        model = SentenceTransformer(options.model, device="cpu", config_kwargs=sizes)
        options.model = str(directory / "model")
        model.save(options.model, create_model_card=False)
    argv = build_argv(options, create_pairs(questions, 2 * 4096), directory)
    argv += [f"--micro-batch-size={options.batch_size}", "--exit-interval=2"]
    small, large = (
        run_in_subprocess(measure_peak_memory, [*argv, f"--global-batch-size={size}"])
        for size in (64, 4096)
    )
    print(
        f"Peak memory at --micro-batch-size {options.batch_size}: {small / 1e6:,.0f} MB for 64 "
        f"pairs, {large / 1e6:,.0f} MB for 4,096: {large / small:.2f}x"
    )


def main():
    measurements = {"quality": measure_quality, "speed": measure_speed, "memory": measure_memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--train-data", type=Path, required=True)
    parser.add_argument("--test-data", type=Path, help="Required, except for memory")
    parser.add_argument("--pair-count", type=int, default=1600, help="Training pairs, for quality")
    parser.add_argument("--query-count", type=int, default=1000, help="Test questions to use")
    parser.add_argument("--step-count", type=int, default=16, help="Timed steps, for speed")
    parser.add_argument("--layer-count", type=int, help="Keep only these blocks, for memory")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=1234)
    options = parser.parse_args()
    if options.measurement != "memory" and not options.test_data:
        parser.error(f"{options.measurement} requires --test-data")
    print(describe_device(torch.device("cpu")))
    with tempfile.TemporaryDirectory() as directory:
        questions = read_questions(options.train_data)
        measurements[options.measurement](options, questions, Path(directory))


if __name__ == "__main__":
    main()
