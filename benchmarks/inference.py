"""Benchmarks sharded inference on one-core ranks: `inference.py CASE --model MODEL`.

speed      one rank, two ranks, and two ranks of `transformers` modules in the same pipeline
slow       the automatic partition against an even one, with two busy loops on rank 1's core
quant      unquantized against 8-bit activations; run it on a rate-limited link
predict    the prediction of `profile` and `schedule` against a run; then for 16 devices at 1 Gbit/s
memory     the peak memory of a rank with half the layers, for few inputs and for many
scheduler  scheduling time for 128 layers on 16 devices of 4 types

Without --texts FILE, the inputs are synthetic images. Throughput includes reading, filling and
draining the pipeline, and writing, but not loading the model.
"""

import argparse
import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from harness import (
    FORKSERVER,
    pin_to_core,
    read_memory_status,
    run_on_ranks,
    time_call,
    write_text_records,
)
from inference_peer import run_baseline
from PIL import Image

from megatron_ext.base.inference_config import InputConfig, PlacementConfig, ShardConfig
from megatron_ext.cli.main import main as run_command
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.edge import open_sharded
from megatron_ext.edge.inference import infer_to_file
from megatron_ext.edge.partition.scheduler import DeviceType, Workload, find_best_plan
from megatron_ext.edge.results import Report

FORKSERVER.set_forkserver_preload(["__main__", "megatron_ext.edge.inference", "inference_peer"])


def _run_native(
    model: str, input_config: InputConfig, placement: PlacementConfig
) -> tuple[Any, int]:
    """Return the report, and the peak memory beyond the interpreter and library code."""
    initial_bytes = read_memory_status("RssAnon")
    report = infer_to_file(ShardConfig(load=model), input_config, Path("out.jsonl"), placement)
    return report, read_memory_status("VmHWM") - read_memory_status("RssFile") - initial_bytes


class InferenceBenchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.model = options.model
        self.layer_count = open_sharded(options.model).layer_count
        self.even_partition = (
            f"1,{self.layer_count // 2},{self.layer_count // 2 + 1},{self.layer_count}"
        )

    def write_inputs(self, fraction: float = 1) -> Path:
        count = round(self.options.count * fraction)
        if self.options.texts:
            texts = itertools.cycle(
                record.values[0] for record in RecordReader(self.options.texts, [self.options.key])
            )
            return write_text_records(Path(f"{count}.jsonl"), itertools.islice(texts, count))
        path = Path(str(count))
        path.mkdir(exist_ok=True)
        for index in range(count):
            pixels = np.random.default_rng(index).integers(256, size=(30, 40, 3), dtype=np.uint8)
            Image.fromarray(pixels).resize((500, 375)).save(path / f"{index:05}.jpg")
        return path

    def run_inference(
        self, title: str, world_size: int, fraction: float = 1, **placement: Any
    ) -> Report:
        input_config = InputConfig(
            input=self.write_inputs(fraction), micro_batch_size=self.options.batch_size
        )
        results = run_on_ranks(
            world_size, _run_native, self.model, input_config, PlacementConfig(**placement)
        )
        report = results[0][0]
        self.peak_bytes = [peak for _, peak in results]
        predicted = (
            f", predicted {report.predicted_throughput:,.2f}" if report.predicted_throughput else ""
        )
        print(f"\n{title}: {report.throughput:,.2f} inputs/s{predicted}\n{report}", flush=True)
        return report

    def read_outputs(self) -> np.ndarray:
        rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
        return np.array([row.get("logits") or row["embedding"] for row in rows])

    def measure_speedup(self) -> None:
        one_rank = self.run_inference("One rank", 1, 0.5).throughput
        two_ranks = self.run_inference("Two ranks", 2).throughput
        print(f"\nSpeedup of two ranks over one: {two_ranks / one_rank:.2f}x")
        batch_sizes = self.options.peer_batch_sizes
        native_outputs = self.read_outputs()
        runs = (
            run_on_ranks(2, run_baseline, self.model, self.write_inputs(0.2), batch_sizes)[0]
            if batch_sizes
            else {}
        )
        for name, (throughput, baseline_outputs) in runs.items():
            error = abs(baseline_outputs - native_outputs[: len(baseline_outputs)]).max()
            print(
                f"{name}: {throughput:,.2f} inputs/s; speedup {two_ranks / throughput:.2f}x; "
                f"max difference {error:.1e}"
            )

    def measure_slow_rank(self) -> None:
        with run_busy_loops(core_index=1, count=2):
            even = self.run_inference("Even partition", 2, 0.5, partition=self.even_partition)
            automatic = self.run_inference("Automatic partition", 2)
        print(f"\nSpeedup over the even partition: {automatic.throughput / even.throughput:.2f}x")

    def measure_quantization(self) -> None:
        exact = self.run_inference("Unquantized", 2, partition=self.even_partition)
        expected = self.read_outputs()
        quantized = self.run_inference("8 bits", 2, partition=self.even_partition, quant="8,0")
        print(
            "\n8 bits: "
            f"{exact.statistics.link_bytes[1] / quantized.statistics.link_bytes[1]:.2f}x fewer "
            f"bytes, {quantized.throughput / exact.throughput:.2f}x the throughput, and the same "
            f"prediction for {(self.read_outputs().argmax(1) == expected.argmax(1)).mean():.2%}."
        )

    def compare_prediction(self) -> None:
        flags = ["--load", self.model, "--input", str(self.write_inputs()), "--hosts", "a,b"]
        run_on_ranks(1, run_command, ["profile", *flags])
        run_command(["schedule"])
        self.run_inference("Measured", 2, schedule=Path("schedule.yml"), hosts="a,b")
        Path("devices.yml").write_text(f"a: {[f'host{index}' for index in range(16)]}")
        run_command(["schedule"])

    def measure_memory(self) -> None:
        sizes = open_sharded(self.model).compute_weight_bytes()
        weights = sum(sizes[: self.layer_count // 2]), sum(sizes[self.layer_count // 2 :])
        for fraction in 0.1, 1:
            self.run_inference("Even partition", 2, fraction, partition=self.even_partition)
            for weight_bytes, peak in zip(weights, self.peak_bytes, strict=True):
                print(f"{weight_bytes / 2**20:,.0f} MB of weights; peak {peak / 2**20:,.0f} MB")


CASES = {
    "speed": InferenceBenchmark.measure_speedup,
    "slow": InferenceBenchmark.measure_slow_rank,
    "quant": InferenceBenchmark.measure_quantization,
    "predict": InferenceBenchmark.compare_prediction,
    "memory": InferenceBenchmark.measure_memory,
}


@contextlib.contextmanager
def run_busy_loops(core_index: int, count: int) -> Iterator[None]:
    processes = [
        FORKSERVER.Process(target=_run_busy_loop, args=[core_index], daemon=True)
        for _ in range(count)
    ]
    try:
        for process in processes:
            process.start()
        yield
    finally:
        for process in processes:
            process.kill()


def _run_busy_loop(core_index: int) -> None:
    pin_to_core(core_index)
    while True:
        pass


def time_scheduler() -> None:
    rng = np.random.default_rng(0)
    names = "abcd"
    types = [
        DeviceType(
            name, [name] * 4, 40, rng.uniform(1, 2 + index, 128), dict.fromkeys(names, index + 1)
        )
        for index, name in enumerate(names)
    ]
    workload = Workload(np.ones(128), np.ones(129), rng.uniform(0, 30, 129))
    seconds, plan = time_call(find_best_plan, workload, types)
    print(f"{len(plan)} stages in {seconds:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=[*CASES, "scheduler"])
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--texts", type=lambda name: Path(name).resolve(), help="Record file")
    parser.add_argument("--key", default="sentence")
    parser.add_argument("--count", type=int, default=1744, help="Number of inputs per run")
    parser.add_argument(
        "--batch-size", type=int, help="megatron_ext's batch size (default: that of `infer`)"
    )
    parser.add_argument("--peer-batch-sizes", type=int, nargs="*", default=[4, 8, 16])
    options = parser.parse_args()
    if options.case == "scheduler":
        time_scheduler()
        return
    if Path(options.model).exists():
        options.model = os.path.abspath(options.model)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        CASES[options.case](InferenceBenchmark(options))


if __name__ == "__main__":
    main()
