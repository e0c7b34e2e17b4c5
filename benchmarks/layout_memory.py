"""Compares each rank's measured memory with the `--dry-run` prediction, in several CPU layouts.

    python benchmarks/layout_memory.py [MODEL FLAGS...]

Memory is glibc's allocated byte count, sampled after every operation, minus its value before the
model was built. This measurement is independent of the dry run's accounting.
"""

import ctypes
import re
import sys
from pathlib import Path

# The tests import this module as `benchmarks.layout_memory`, so `harness` is imported by package.
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import capture_stdout, run_in_subprocess, run_on_ranks
from megatron_ext.cli.main import main
from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.demo_corpus import prepare_demo_corpus
from megatron_ext.diagnostics.memory_estimation import LongestSamples
from megatron_ext.parallel.shards import get_local_storage
from megatron_ext.tasks import bert
from megatron_ext.training.startup import set_up_training
from megatron_ext.training.trainer import Trainer, create_loader

MIB = 2**20
MODEL_FLAGS = (
    "--device cpu --num-layers 12 --hidden-size 256 --num-attention-heads 4 --seq-length 128 "
    "--micro-batch-size 8 --global-batch-size 32 --train-iters 2 --lr 1e-4"
)
LAYOUTS = [
    (1, ""),
    (1, "--recompute-granularity full"),
    (1, "--recompute-granularity selective"),
    (2, "--tensor-model-parallel-size 2"),
    (2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    (2, "--pipeline-model-parallel-size 2"),
    (2, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 3"),
    (2, ""),
    (2, "--use-distributed-optimizer"),
    (2, "--use-torch-fsdp2"),
]


class _MallInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


_mallinfo = ctypes.CDLL(None).mallinfo2
_mallinfo.restype = _MallInfo


def get_allocated_mib() -> float:
    counts = _mallinfo().counts
    return (counts[4] + counts[7]) / MIB  # hblkhd (mmapped) + uordblks (in use on the heaps)


class PeakMemoryTracker(TorchDispatchMode):
    peak = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.peak = max(self.peak, get_allocated_mib())
        return result


def measure(argv: list[str]) -> dict[str, float]:
    """Return this rank's memory in MiB. `activations` is what one forward pass retains."""
    warmup_trainer, (samples, _, _), _ = set_up_training(
        bert.TASK, parse_pretraining_flags("measure", argv)
    )
    loader = create_loader(warmup_trainer, LongestSamples(samples))
    step = loader[1, range(warmup_trainer.sizes.final_size)]
    with PeakMemoryTracker():
        warmup_trainer.run_step(step)  # fill library caches, which are not part of a layout's cost
    initial_mib = get_allocated_mib()
    trainer = Trainer(warmup_trainer.job, warmup_trainer.task, warmup_trainer.mesh)
    state_mib = get_allocated_mib() - initial_mib - trainer.weights.gradient_bytes / MIB
    activation_mib = []
    trainer.weights.initialize(0)
    trainer.weights.copy_main_params_to_model_params()
    for module in trainer.modules:
        module.model.register_forward_pre_hook(
            lambda *_: activation_mib.append(-get_allocated_mib())
        )
        module.model.register_forward_hook(
            lambda *_: activation_mib.append(activation_mib.pop() + get_allocated_mib())
        )
    with PeakMemoryTracker() as tracker:
        trainer.run_step(step)
    moments = [tensor for _, tensor in trainer.optimizer.named_state()]
    optimizer_mib = sum(get_local_storage(moment).nbytes for moment in moments) / MIB
    return {
        "state": state_mib,
        "adam": optimizer_mib,
        "activations": activation_mib[-1],
        "peak": tracker.peak - initial_mib,
    }


def _capture_dry_run(argv: list[str]) -> str:
    with capture_stdout() as output:
        try:
            main(["pretrain-bert", *argv, "--dry-run"])
        except SystemExit as error:
            if error.code:
                raise
    return output.getvalue()


def predict_peak_memory(world_size: int, argv: list[str]) -> list[float]:
    """Return each rank's peak memory in MiB, parsed from the output of `--dry-run`."""
    output = run_in_subprocess(_capture_dry_run, [*argv, f"--world-size={world_size}"])
    rows = re.findall(r"^\d+-\d+ +\S+ .iB +(\S+) (.)iB", output, re.MULTILINE)
    peaks = [float(size) * (1024 if unit == "G" else 1) for size, unit in rows]
    return np.repeat(peaks, world_size // len(peaks)).tolist()


if __name__ == "__main__":
    flags = [*MODEL_FLAGS.split(), f"--data-path={prepare_demo_corpus(None)}", "--vocab-size=4096"]
    flags += ["--attention-window=2", "--embedding-norm", "--mask-prob=0.25", *sys.argv[1:]]
    print("| Ranks | Layout | Rank | State | Adam | Activations | Peak | Dry run | Error |")
    for world_size, layout in LAYOUTS:
        argv = flags + layout.split()
        rows = zip(
            run_on_ranks(world_size, measure, argv),
            predict_peak_memory(world_size, argv),
            strict=True,
        )
        for rank, (row, predicted) in enumerate(rows):
            cells = " | ".join(f"{value:.0f}" for value in [*row.values(), predicted])
            error = predicted / row["peak"] - 1
            print(f"| {world_size} | {layout} | {rank} | {cells} | {error:+.1%} |")
