"""Compares one rank of a larger job, on a fake process group, with a single process.

    python benchmarks/rank_speed.py CORPUS.jsonl --tokenizer-model google-bert/bert-base-uncased

Collectives transfer no data. On a GPU this measures BERT-large's throughput per GPU. On a CPU the
layers are tiny, so it measures host overhead per micro-batch.
Unrecognized flags are passed to `pretrain-bert`.
"""

import argparse
import statistics

import torch
from harness import compute_median_throughput, run_in_subprocess, run_with_metrics

from megatron_ext.cli.main import main as run_command
from megatron_ext.ops.torch_versions import init_fake_process_group

MODEL_FLAGS = {
    "cpu": "--hidden-size 32 --num-attention-heads 2 --seq-length 16",
    "cuda": "--hidden-size 1024 --num-attention-heads 16 --seq-length 512 --bf16",
}
MICRO_BATCH_SIZES = {"cpu": [1], "cuda": [4, 32]}
MICRO_BATCHES_PER_STEP = 8
# (data-parallel size, tensor-parallel size, extra flags)
LAYOUTS = {
    "one-process": (1, 1, ""),
    "data-8": (8, 1, ""),
    "data-8-distributed-optimizer": (8, 1, "--use-distributed-optimizer"),
    "tensor-2": (1, 2, ""),
}


def measure_rank(world_size, flags):
    """Return the job's median tokens/s and seconds per step, without the first two intervals."""
    if world_size > 1:
        init_fake_process_group(0, world_size)
    _, rows = run_with_metrics(run_command, ["pretrain-bert", *flags])
    step_count = rows[0]["iteration"]
    return (
        compute_median_throughput(rows[2:]),
        statistics.median(row["seconds"] / step_count for row in rows[2:]),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("corpus")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--micro-batch-sizes", type=int, nargs="+")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options, other_flags = parser.parse_known_args()
    for size in options.micro_batch_sizes or MICRO_BATCH_SIZES[options.device]:
        print(
            f"Micro-batch size {size}, {MICRO_BATCHES_PER_STEP} micro-batches per step; "
            "ratios are relative to the first layout"
        )
        steps_per_interval = 5 if size < 16 else 1
        interval_count = 5 if options.device == "cuda" else 12
        baseline = None
        for name in options.layouts:
            data_size, tensor_size, layout_flags = LAYOUTS[name]
            world_size = data_size * tensor_size
            flags = (
                f"{MODEL_FLAGS[options.device]} --num-layers 24 --device {options.device} "
                f"--lr 1e-6 --split 1,0,0 --micro-batch-size {size} {layout_flags} "
                f"--global-batch-size {size * MICRO_BATCHES_PER_STEP * data_size} "
                f"--tensor-model-parallel-size {tensor_size} --log-interval {steps_per_interval} "
                f"--train-iters {steps_per_interval * interval_count}"
            ).split()
            flags += ["--data-path", options.corpus, *other_flags]
            job_throughput, seconds = run_in_subprocess(measure_rank, world_size, flags)
            throughput = job_throughput / world_size
            baseline = baseline or (throughput, seconds)
            print(
                f"  {name:<30}{throughput:>10,.0f} tokens/s per device "
                f"({throughput / baseline[0]:.0%})"
                f"{1e3 * seconds / MICRO_BATCHES_PER_STEP:>8.1f} ms per micro-batch "
                f"({seconds / baseline[1]:.2f}x)",
                flush=True,
            )


if __name__ == "__main__":
    main()
