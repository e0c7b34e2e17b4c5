"""Measures the training time that --recipe fast and two baselines need for a validation loss.

    python benchmarks/time_to_quality.py compare time --data corpus.jsonl --results runs.jsonl

Actions, which run in the order given:

    compare    Megatron's BERT and ModernBERT's recipe at three learning rates, and complete runs
               of the recipe at several fractions of their length
    ablate     The recipe with each ingredient removed, and with AdamW at three learning rates
    run        Each --variant, such as "wide window: fast attention_window=32 train_iters=600"
    time       The wall time of a step, for each kind of run so far. It requires an idle machine
    transfer   Each preset pretrained for the same time, then fine-tuned on --transfer-data. It
               requires the results of `compare` and `time`
    muon-cost  The time that Muon adds to a step of BERT-base. It requires an idle machine
    report     Only prints the tables of --results, and draws --plot, which requires matplotlib

Each finished run is appended to --results, and is not repeated. A run's time is its step count
times its step time, on one thread or a GPU. That includes the optimizer and the data loader, and
excludes start-up, compilation and validation.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from harness import FORKSERVER
from quality_report import (
    BASELINE_TIME_FRACTIONS,
    Record,
    get_final_loss,
    get_timing_key,
    read_records,
    report_results,
)
from quality_runs import (
    Fields,
    Variant,
    create_trainer,
    measure_muon_cost,
    measure_step_times,
    run_finetuning,
    run_pretraining,
)

LEARNING_RATE_FACTORS = (0.5, 1, 2)
ABLATIONS = {
    "No attention window": "attention_window=None global_attention_every=None",
    "Initial std 0.02": "init_method_std=0.02",
    "Learned positions": "position_embedding_type=None",
    "Plain MLP": "gated_mlp=False ffn_hidden_size=None",
    "No embedding norm": "embedding_norm=False skip_first_norm=False",
    "Biases": "disable_bias_linear=False disable_bias_norm=False",
    "Rotary base 10,000 in windows": "window_rotary_base=None",
    "Adam beta1 0.9": "adam_beta1=0.9",
    "Warm-up 5%": "lr_warmup_fraction=0.05",
    "Dropout 0.1": "hidden_dropout=0.1 attention_dropout=0.1",
    "Mask rate 15%": "mask_prob=0.15",
    "Mask rate 45% to 15%": "mask_prob=0.45 final_mask_prob=0.15",
    "Linear decay": "lr_decay_style=linear",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    actions = ["compare", "ablate", "run", "time", "transfer", "muon-cost", "report"]
    parser.add_argument("actions", nargs="+", choices=actions)
    parser.add_argument("--data", type=Path, help="A record file with a `text` field")
    parser.add_argument("--results", type=Path, required=True, help="JSON Lines file of runs")
    parser.add_argument("--plot", type=Path, help="Image file for the loss against time")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--num-layers", type=int, default=6)
    parser.add_argument("--hidden-size", type=int, default=384)
    parser.add_argument("--vocab-size", type=int, default=8192)
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3000, help="Length of the baselines' runs")
    parser.add_argument("--ablation-steps", type=int, help="Default: a fifth of --steps")
    parser.add_argument(
        "--fractions",
        type=float,
        nargs="+",
        default=[0.1, 0.16, 0.3, 0.5],
        help="Lengths of the recipe's runs, as fractions of --steps",
    )
    parser.add_argument("--megatron-lr", type=float, default=1e-3, help="Middle of three")
    parser.add_argument("--modernbert-lr", type=float, default=2e-3, help="Middle of three")
    parser.add_argument("--adamw-lr", type=float, default=2e-3, help="Middle of three")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--validation-samples", type=int, default=1024)
    parser.add_argument("--variant", type=Variant.parse, action="append", default=[])
    parser.add_argument("--jobs", type=int, default=1, help="Number of concurrent runs")
    parser.add_argument("--num-workers", type=int, help="Data loader processes of each run")
    parser.add_argument("--time-limit", type=float, help="Start no run after this many seconds")
    parser.add_argument("--transfer-data", type=Path, help="BANKING77's train.csv and test.csv")
    parser.add_argument(
        "--transfer-steps",
        type=int,
        help="ModernBERT's steps before fine-tuning (default: --steps)",
    )
    parser.add_argument("--transfer-epochs", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.data and arguments.actions != ["report"]:
        parser.error("--data is required")
    if "transfer" in arguments.actions and not arguments.transfer_data:
        parser.error("transfer requires --transfer-data")
    return arguments


def run_before_deadline(deadline: float, *arguments: Any) -> Record | None:
    """Call `run_pretraining` on one thread, unless `time.time()` has passed `deadline`."""
    torch.set_num_threads(1)
    return run_pretraining(*arguments) if time.time() < deadline else None


class Experiments:
    """Runs the actions in one setup: a corpus, a model size, a batch size and a device."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.deadline = time.time() + (arguments.time_limit or math.inf)
        self.setup = (
            f"{arguments.data.name}, {arguments.num_layers} layers of {arguments.hidden_size}, "
            f"steps of {arguments.batch_size} x {arguments.seq_length} tokens, {arguments.device}"
        )
        # These flags do not affect the loss, so they do not identify a run.
        self.local_fields: Fields = {"data_path": str(arguments.data)}
        if arguments.num_workers is not None:
            self.local_fields["num_workers"] = arguments.num_workers
        self.shared_fields = {
            "device": arguments.device,
            "bf16": arguments.device == "cuda",
            "num_layers": arguments.num_layers,
            "hidden_size": arguments.hidden_size,
            "num_attention_heads": max(2, arguments.hidden_size // 64),
            "vocab_size": arguments.vocab_size,
            "seq_length": arguments.seq_length,
            "micro_batch_size": arguments.batch_size,
            "train_iters": arguments.steps,
            "split": "95,5,0",
        }

    def run_variants(
        self, action: str, variants: Iterable[Variant], seeds: list[int]
    ) -> list[Record]:
        """Return a record for each variant and seed, running those that --results lacks."""
        records = []
        pending = []
        for variant in variants:
            for seed in seeds:
                key = self._create_key(action, variant, seed)
                if record := self._find_record(key):
                    records.append(record)
                else:
                    pending.append(key | {"name": variant.name, "preset": variant.preset})
        for record, result in self._run_pending(pending):
            if result:
                records.append(self._store_record(record | result))
                seed = record["fields"]["seed"]
                print(f"{record['name']}, seed {seed}: {get_final_loss(result):.4f}", flush=True)
        return records

    def compare_with_baselines(self) -> None:
        """Select each baseline's learning rate on the first seed, and repeat it on the others."""
        arguments = self.arguments
        recipes = list(map(self._create_recipe, arguments.fractions))
        baselines = chain.from_iterable(map(self._list_baselines, BASELINE_TIME_FRACTIONS))
        self.run_variants("compare", [*baselines, *recipes], arguments.seeds[:1])
        best_baselines = map(self._tune_baseline, BASELINE_TIME_FRACTIONS)
        self.run_variants("compare", [*best_baselines, *recipes], arguments.seeds[1:])

    def ablate_recipe(self) -> None:
        arguments = self.arguments
        definitions = {"The recipe": "", **ABLATIONS}
        for factor in LEARNING_RATE_FACTORS:
            learning_rate = factor * arguments.adamw_lr
            definitions[f"AdamW, lr {learning_rate:g}"] = f"optimizer=adam lr={learning_rate}"
        step_count = arguments.ablation_steps or arguments.steps // 5
        variants = [
            Variant.parse(f"{name}: fast train_iters={step_count} {overrides}")
            for name, overrides in definitions.items()
        ]
        self.run_variants("ablate", variants, arguments.seeds)

    def time_steps(self) -> None:
        runs = {
            get_timing_key(record): record["fields"]
            for record in read_records(self.arguments.results)
            if record["setup"] == self.setup and "curve" in record
        }.values()
        timings = measure_step_times([fields | self.local_fields for fields in runs])
        for fields, timing in zip(runs, timings, strict=True):
            self._store_record({"setup": self.setup, "action": "time", "fields": fields} | timing)

    def measure_transfer(self) -> None:
        """Pretrain each preset for the time of ModernBERT's --transfer-steps, and fine-tune it."""
        arguments = self.arguments
        variants = {preset: self._tune_baseline(preset) for preset in BASELINE_TIME_FRACTIONS}
        variants["fast"] = self._create_recipe(max(arguments.fractions))
        step_seconds = {}
        for preset, variant in variants.items():
            (record,) = self.run_variants("compare", [variant], arguments.seeds[:1])
            step_seconds[preset] = record.get("step_seconds", math.nan)
        if any(map(math.isnan, step_seconds.values())):
            raise SystemExit("transfer requires step times. Run the action `time` first.")
        seconds = (arguments.transfer_steps or arguments.steps) * step_seconds["modernbert"]
        for preset, variant in variants.items():
            overrides = variant.overrides | {"train_iters": round(seconds / step_seconds[preset])}
            key = self._create_key(
                "transfer", Variant(preset, preset, overrides), arguments.seeds[0]
            )
            if self._find_record(key):
                continue
            with tempfile.TemporaryDirectory() as directory:
                fields = key["fields"] | self.local_fields | {"save": directory}
                result = run_pretraining(fields, arguments.validation_samples)
                accuracies = run_finetuning(
                    directory, arguments.transfer_data, arguments.transfer_epochs, arguments.device
                )
            self._store_record(key | result | {"name": preset, "accuracies": accuracies})

    def measure_cost(self) -> None:
        fields = self.local_fields | {"device": self.arguments.device}
        record = {"setup": "BERT-base, steps of 131,072 tokens", "action": "muon-cost"}
        self._store_record(record | measure_muon_cost(fields))

    def _create_key(self, action: str, variant: Variant, seed: int) -> Record:
        fields = variant.resolve_fields(self.shared_fields | {"seed": seed})
        return {"setup": self.setup, "action": action, "fields": fields}

    def _find_record(self, key: Record) -> Record | None:
        records = read_records(self.arguments.results)
        return next((record for record in records if key.items() <= record.items()), None)

    def _create_recipe(self, fraction: float) -> Variant:
        step_count = round(fraction * self.arguments.steps)
        return Variant(f"fast, {step_count} steps", "fast", {"train_iters": step_count})

    def _list_baselines(self, preset: str) -> list[Variant]:
        middle = getattr(self.arguments, f"{preset}_lr")
        return [
            Variant(f"{preset}, lr {factor * middle:g}", preset, {"lr": factor * middle})
            for factor in LEARNING_RATE_FACTORS
        ]

    def _tune_baseline(self, preset: str) -> Variant:
        variants = self._list_baselines(preset)
        records = self.run_variants("compare", variants, self.arguments.seeds[:1])
        if len(records) < len(variants):
            raise SystemExit("--time-limit was reached. Repeat the command to continue.")
        best_name = min(records, key=get_final_loss)["name"]
        return next(variant for variant in variants if variant.name == best_name)

    def _run_pending(self, pending: list[Record]) -> Iterable[tuple[Record, Record | None]]:
        def get_arguments(record: Record) -> tuple:
            fields = record["fields"] | self.local_fields
            return self.deadline, fields, self.arguments.validation_samples

        if self.arguments.jobs == 1:
            yield from ((record, run_before_deadline(*get_arguments(record))) for record in pending)
            return
        if pending:  # index the corpus once, before the workers need it
            create_trainer(get_arguments(pending[0])[1] | {"device": "cpu"})
        with ProcessPoolExecutor(self.arguments.jobs, FORKSERVER) as pool:
            futures = {
                pool.submit(run_before_deadline, *get_arguments(record)): record
                for record in pending
            }
            for future in as_completed(futures):
                if error := future.exception():
                    print(f"{futures[future]['name']} failed: {error!r}", flush=True)
                else:
                    yield futures[future], future.result()

    def _store_record(self, record: Record) -> Record:
        with self.arguments.results.open("a") as file:
            file.write(json.dumps(record) + "\n")
        return record


def main() -> None:
    arguments = parse_arguments()
    if arguments.actions != ["report"]:
        torch.set_num_threads(1)
        experiments = Experiments(arguments)
        actions = {
            "compare": experiments.compare_with_baselines,
            "ablate": experiments.ablate_recipe,
            "run": lambda: experiments.run_variants("run", arguments.variant, arguments.seeds),
            "time": experiments.time_steps,
            "transfer": experiments.measure_transfer,
            "muon-cost": experiments.measure_cost,
        }
        for name in arguments.actions:
            if name in actions:
                actions[name]()
    report_results(arguments.results, arguments.plot)


if __name__ == "__main__":
    main()
