"""Measures the time that the training loop spends between steps, relative to the steps.

    python benchmarks/guard_cost.py
    python benchmarks/guard_cost.py --ranks 2

That time is an upper bound on the cost of the guards: it holds the stop and save checks, reading
the losses and divergence detection, but also all logging. Other flags are passed to pretraining.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import run_on_ranks, write_text_records

from megatron_ext.cli.pretrain import parse_pretraining_flags
from megatron_ext.data.loader import StepLoader
from megatron_ext.tasks import bert
from megatron_ext.training.startup import run_training
from megatron_ext.training.trainer import Trainer

_FLAGS = (
    "--device cpu --num-layers 2 --hidden-size 128 --num-attention-heads 4 --vocab-size 100 "
    "--seq-length 64 --micro-batch-size 8 --lr 1e-4 --eval-iters 0 --num-workers 0"
)
_CLOCKS = {"wall": time.perf_counter, "CPU": time.thread_time}


def measure_loop(argv: list[str]) -> dict[str, tuple[float, float]]:
    """Return, for each clock, the seconds within steps and the seconds between them."""
    totals: Counter[tuple[str, str]] = Counter()
    last_times: dict[str, float] = {}

    def add_elapsed_time(phase: str) -> None:
        for name, clock in _CLOCKS.items():
            now = clock()
            totals[name, phase] += now - last_times.get(name, now)
            last_times[name] = now

    def time_phase(function: Callable[..., Any]) -> Callable[..., Any]:
        def run_timed(*arguments: Any) -> Any:
            add_elapsed_time("between")
            result = function(*arguments)
            add_elapsed_time("step")
            return result

        return run_timed

    Trainer.run_step = time_phase(Trainer.run_step)
    StepLoader.__getitem__ = time_phase(StepLoader.__getitem__)
    run_training(bert.TASK, parse_pretraining_flags("guard_cost.py", argv))
    return {name: (totals[name, "step"], totals[name, "between"]) for name in _CLOCKS}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--log-intervals", type=int, nargs="+", default=[100, 1])
    options, extra_flags = parser.parse_known_args()
    text = "The ferry left at dawn. By noon the islands were gone. " * 20
    for log_interval in options.log_intervals:
        with TemporaryDirectory() as directory:
            corpus = write_text_records(Path(directory) / "text.jsonl", 8 * [text])
            argv = [
                *_FLAGS.split(),
                f"--train-data-path={corpus}",
                f"--data-cache-path={directory}",
                f"--save={directory}/run",
                f"--metrics-file={directory}/metrics.jsonl",
                f"--train-iters={options.steps}",
                f"--log-interval={log_interval}",
                *extra_flags,
            ]
            results = run_on_ranks(options.ranks, measure_loop, argv)[0]
        for name, (step_seconds, between_seconds) in results.items():
            print(
                f"--log-interval {log_interval}, {name} time: "
                f"{1e3 * step_seconds / options.steps:.1f} ms per step, "
                f"{1e3 * between_seconds / options.steps:.3f} ms between steps "
                f"({between_seconds / step_seconds:.2%})"
            )


if __name__ == "__main__":
    main()
