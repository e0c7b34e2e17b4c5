"""Benchmarks split-finetune, one core per side, on an unlimited and a rate-limited link.

    python benchmarks/split.py --pretrained-checkpoint MODEL --train-data train.tsv \\
        --text-keys sentence --seq-length 66 --split-layer 2 [OTHER split-finetune FLAGS...]

The script runs in a new network namespace, and limits its loopback interface with `tc`. Both
directions share that bandwidth. The model must already be downloaded. The baseline is a
`transformers` BERT split as in the paper, by a rank-8 SVD in the same block. It pads to
--seq-length, and the two sides compute sequentially.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
from harness import run_on_ranks, run_with_metrics

from megatron_ext.cli.main import main
from megatron_ext.ops.device import configure_cpu_allocator

BATCH_SIZE = 32
SVD_RANK = 8
WARMUP_STEP_COUNT = 2


def measure_native_throughput(argv):
    """Return split-finetune's throughput in samples per second."""
    command = ["split-finetune", *argv, "--log-interval=1", "--device=cpu"]
    _, rows = run_with_metrics(partial(run_on_ranks, 2, main), command)
    rows = rows[WARMUP_STEP_COUNT:]
    return BATCH_SIZE * len(rows) / sum(row["seconds"] for row in rows)


def receive_tensor(source_rank, *shape, dtype=torch.float32):
    tensor = torch.empty(shape, dtype=dtype)
    dist.recv(tensor, source_rank)
    return tensor


def run_baseline_rank(options):
    """Run the baseline's edge (rank 0) or server (rank 1), and return its samples per second."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    configure_cpu_allocator()
    dist.init_process_group("gloo")
    model = AutoModelForSequenceClassification.from_pretrained(
        options.pretrained_checkpoint
    ).train()
    tokenizer = AutoTokenizer.from_pretrained(options.pretrained_checkpoint)
    with open(options.train_data, encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    bert = model.bert
    layer = options.split_layer
    length = options.seq_length
    split_block = bert.encoder.layer[layer - 1]
    u, singular_values, v = torch.linalg.svd(
        split_block.intermediate.dense.weight.detach(), full_matrices=False
    )
    u, singular_values, v = map(
        torch.nn.Parameter,
        (u[:, :SVD_RANK].clone(), singular_values[:SVD_RANK].diag(), v[:SVD_RANK].clone()),
    )
    # Only the parameters that this side uses get gradients, so only those are updated.
    optimizer = torch.optim.AdamW([*model.parameters(), u, singular_values, v], 2e-5, fused=True)

    def run_edge_step(batch):
        texts = [row[options.text_keys] for row in batch]
        inputs = tokenizer(
            texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        )
        hidden = bert.embeddings(inputs["input_ids"])
        mask = inputs["attention_mask"].bool()
        for block in bert.encoder.layer[: layer - 1]:
            hidden = block(hidden, mask[:, None, None])
        bottleneck = split_block.attention(hidden, mask[:, None, None])[0] @ v.T @ singular_values.T
        dist.send(bottleneck.detach(), 1)
        dist.send(mask, 1)
        logits = receive_tensor(1, BATCH_SIZE, 2).requires_grad_()
        labels = torch.tensor([int(row["label"]) for row in batch])
        torch.nn.functional.cross_entropy(logits, labels).backward()
        dist.send(logits.grad, 1)
        bottleneck.backward(receive_tensor(1, BATCH_SIZE, length, SVD_RANK))

    def run_server_step(_batch):
        bottleneck = receive_tensor(0, BATCH_SIZE, length, SVD_RANK).requires_grad_()
        mask = receive_tensor(0, BATCH_SIZE, length, dtype=torch.bool)
        intermediate = torch.nn.functional.gelu(
            bottleneck @ u.T + split_block.intermediate.dense.bias
        )
        hidden = split_block.output.LayerNorm(
            split_block.output.dropout(split_block.output.dense(intermediate))
        )
        for block in bert.encoder.layer[layer:]:
            hidden = block(hidden, mask[:, None, None])
        logits = model.classifier(model.dropout(bert.pooler(hidden)))
        dist.send(logits.detach(), 0)
        logits.backward(receive_tensor(0, BATCH_SIZE, 2))
        dist.send(bottleneck.grad, 0)

    step_seconds = []
    for step in range(options.baseline_iters):
        start_time = time.perf_counter()
        (run_server_step if dist.get_rank() else run_edge_step)(
            rows[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        )
        optimizer.step()
        optimizer.zero_grad()
        step_seconds.append(time.perf_counter() - start_time)
    return BATCH_SIZE / statistics.median(step_seconds[WARMUP_STEP_COUNT:])


if __name__ == "__main__":
    if "IN_OWN_NAMESPACE" not in os.environ:
        os.environ.update(IN_OWN_NAMESPACE="1", HF_HUB_OFFLINE="1")
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rate", default="10mbit")
    parser.add_argument("--baseline-iters", type=int, default=4)
    script_options, argv = parser.parse_known_args()
    for name in ("--pretrained-checkpoint", "--train-data", "--text-keys"):
        parser.add_argument(name, required=True)
    for name in ("--split-layer", "--seq-length"):
        parser.add_argument(name, type=int, required=True)
    options = parser.parse_known_args()[0]
    argv = ["--train-iters=10", *argv]

    subprocess.run(["ip", "link", "set", "lo", "up", "mtu", "1500"], check=True)
    unlimited = measure_native_throughput(argv)
    rate_limit_command = (
        f"tc qdisc add dev lo root tbf rate {script_options.rate} burst 4k latency 1s"
    )
    subprocess.run(rate_limit_command.split(), check=True)
    limited = measure_native_throughput(argv)
    baseline = run_on_ranks(2, run_baseline_rank, options)[0]
    print(
        f"Samples per second: {unlimited:.1f} on an unlimited link; at {script_options.rate}, "
        f"{limited:.1f} ({limited / unlimited:.0%}) against the baseline's {baseline:.1f} "
        f"({limited / baseline:.2f}x)."
    )
