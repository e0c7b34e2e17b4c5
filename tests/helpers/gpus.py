"""Markers, tolerances and helpers for the `gpu` tests."""

import os

import pytest
import torch

MARKS = [pytest.mark.gpu, pytest.mark.timeout(600)]  # each run compiles its kernels
# For each precision flag, the tolerance between a tiny model's GPU and fp32 CPU results.
TOLERANCES = {"": 1e-4, "--bf16": 5e-2, "--fp16": 1e-2}
DTYPES = {"": torch.float32, "--bf16": torch.bfloat16, "--fp16": torch.float16}

parametrize_precision = pytest.mark.parametrize(
    "precision", TOLERANCES, ids=["fp32", "bf16", "fp16"]
)
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def report_replays(entry, argv):
    """Run `entry`, and print a line with this rank's index for each CUDA graph that it replays."""
    replay = torch.cuda.CUDAGraph.replay

    def replay_and_report(graph):
        os.write(1, f"rank {os.environ.get('RANK', 0)} replayed\n".encode())
        replay(graph)

    torch.cuda.CUDAGraph.replay = replay_and_report
    return entry(argv)
