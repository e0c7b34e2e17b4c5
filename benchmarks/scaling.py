"""Compares the throughput of two one-core ranks with one such rank, on the same batches.

    python benchmarks/scaling.py [--kinds data tensor pipeline] [TRAINING FLAGS...]

With `--objective`, the model is a GLM. Each rank is pinned to its own core. Throughput counts
non-padding tokens and excludes the first step.
"""

import argparse
from functools import partial

from harness import compute_median_throughput, run_on_ranks, run_with_metrics

from megatron_ext.cli.main import main
from megatron_ext.data.demo_corpus import prepare_demo_corpus

MODEL_FLAGS = (
    "--device cpu --num-layers 12 --hidden-size 768 --num-attention-heads 12 --seq-length 128 "
    "--vocab-size 8192 --train-iters 3 --lr 1e-4 --log-interval 1 --eval-iters 0"
)
BATCH_FLAGS = {
    "data": "--micro-batch-size 8 --global-batch-size 64",
    "tensor": "--micro-batch-size 8 --global-batch-size 64",
    "pipeline": "--micro-batch-size 2 --global-batch-size 32",
}


def measure_throughput(world_size: int, argv: list[str]) -> float:
    command = "pretrain-glm" if "--objective" in argv else "pretrain-bert"
    _, rows = run_with_metrics(partial(run_on_ranks, world_size, main), [command, *argv])
    return compute_median_throughput(rows[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--kinds", nargs="+", choices=BATCH_FLAGS, default=list(BATCH_FLAGS))
    options, extra_flags = parser.parse_known_args()
    corpus = str(prepare_demo_corpus(None))
    one_rank_throughputs = {}
    for kind in options.kinds:
        batch_flags = BATCH_FLAGS[kind]
        flags = [*MODEL_FLAGS.split(), *batch_flags.split(), "--data-path", corpus, *extra_flags]
        if batch_flags not in one_rank_throughputs:
            one_rank_throughputs[batch_flags] = measure_throughput(1, flags)
        two_ranks = measure_throughput(
            2, flags if kind == "data" else [*flags, f"--{kind}-model-parallel-size=2"]
        )
        one_rank = one_rank_throughputs[batch_flags]
        print(f"{kind} 2: {one_rank:.0f} to {two_ranks:.0f} tokens/s, {two_ranks / one_rank:.2f}x")
