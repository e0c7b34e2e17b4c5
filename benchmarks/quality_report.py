"""The results file of time_to_quality.py, and its tables and plot."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quality_runs import PRESETS

Record = dict[str, Any]  # one row of --results

BASELINE_TIME_FRACTIONS = {"megatron": 1 / 5, "modernbert": 2 / 3}
# These flags do not affect the time of a step.
UNTIMED_FIELDS = ("seed", "lr", "train_iters", "lr_wsd_decay_iters")


def read_records(path: Path) -> list[Record]:
    """Return the rows of --results. Each run gets the latest `step_seconds` of its kind, or NaN."""
    records = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    step_times = {get_timing_key(row): row for row in records if row["action"] == "time"}
    for record in filter(lambda record: "curve" in record, records):
        timing = step_times.get(get_timing_key(record), {})
        record["step_seconds"] = timing.get("step_seconds", math.nan)
    return records


def get_timing_key(record: Record) -> str:
    fields = {name: value for name, value in record["fields"].items() if name not in UNTIMED_FIELDS}
    return json.dumps([record["setup"], fields], sort_keys=True)


def get_final_loss(record: Record) -> float:
    loss = record["curve"][-1]["loss"]
    return loss if math.isfinite(loss) else math.inf


def get_seconds(record: Record) -> float:
    return record["curve"][-1]["step"] * record["step_seconds"]


def interpolate_seconds(runs: list[Record], loss: float) -> float | None:
    """Return the time in which a complete run reaches `loss`, or None if none of `runs` does.

    The loss is interpolated linearly in log time between two runs, and never extrapolated.
    """
    previous = None
    for run in sorted(runs, key=get_seconds):
        if get_final_loss(run) <= loss:
            if previous is None:
                return get_seconds(run)
            weight = (loss - get_final_loss(run)) / (get_final_loss(previous) - get_final_loss(run))
            return get_seconds(run) * (get_seconds(previous) / get_seconds(run)) ** weight
        previous = run
    return None


def print_table(header: list[str], rows: Iterable[list[Any]]) -> None:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    print("\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]), end="\n\n")


def report_runs(records: list[Record]) -> None:
    runs_by_name = defaultdict(dict)
    for record in records:
        runs_by_name[record["name"]][record["fields"]["seed"]] = record
    rows = []
    for name, runs_by_seed in runs_by_name.items():
        runs = [runs_by_seed[seed] for seed in sorted(runs_by_seed)]
        losses = ", ".join(f"{get_final_loss(run):.3f}" for run in runs)
        first = runs[0]
        seconds = "" if math.isnan(get_seconds(first)) else f"{get_seconds(first):.1f}"
        rows.append([name, f"{first['parameters']:,}", first["curve"][-1]["step"], seconds, losses])
    print_table(["Run", "Parameters", "Steps", "Seconds", "Final loss, by seed"], rows)


def select_compared_runs(records: list[Record], seed: int) -> dict[str, list[Record]]:
    """Return the timed runs of `seed` by preset: all of the recipe's, and a baseline's best."""
    timed = [run for run in records if get_seconds(run) > 0 and run["fields"]["seed"] == seed]
    runs = {preset: [run for run in timed if run["preset"] == preset] for preset in PRESETS}
    for preset in BASELINE_TIME_FRACTIONS:
        runs[preset] = sorted(runs[preset], key=get_final_loss)[:1]
    return runs


def report_time_to_quality(records: list[Record]) -> None:
    rows = []
    for seed in sorted({record["fields"]["seed"] for record in records}):
        runs = select_compared_runs(records, seed)
        for preset, target in BASELINE_TIME_FRACTIONS.items():
            for baseline in runs[preset]:
                loss = get_final_loss(baseline)
                seconds = interpolate_seconds(runs["fast"], loss)
                row = [baseline["name"], seed, f"{loss:.3f}", f"{get_seconds(baseline):.1f}"]
                row.append(f"{seconds:.1f}" if seconds else "not reached")
                row.append(f"{seconds / get_seconds(baseline):.2f}" if seconds else "")
                # A loss curve with a plateau lies above its chord, which favors the recipe.
                times = [get_seconds(run) for run in runs["fast"] if get_final_loss(run) <= loss]
                row.append(f"{min(times) / get_seconds(baseline):.2f}" if times else "")
                rows.append([*row, f"{target:.2f}"])
    header = ["Baseline", "Seed", "Final loss", "Seconds", "Recipe's seconds", "Ratio"]
    if rows:
        print_table([*header, "Ratio without interpolation", "Target"], rows)


def report_untuned_baselines(records: list[Record]) -> None:
    """Name each baseline whose best learning rate is the lowest or highest one that was run."""
    for preset in BASELINE_TIME_FRACTIONS:
        runs = [run for run in records if run["preset"] == preset]
        first_seed_runs = [
            run for run in runs if run["fields"]["seed"] == runs[0]["fields"]["seed"]
        ]
        learning_rates = sorted(run["fields"]["lr"] for run in first_seed_runs)
        if len(learning_rates) > 1:
            best_rate = min(first_seed_runs, key=get_final_loss)["fields"]["lr"]
            if best_rate in (learning_rates[0], learning_rates[-1]):
                print(
                    f"The best learning rate of {preset} is at an end of the range that was run. "
                    f"Repeat `compare` with --{preset}-lr {best_rate:g}.\n"
                )


def report_transfer(records: list[Record]) -> None:
    rows = [
        [
            record["name"],
            f"{get_seconds(record):.1f}",
            f"{get_final_loss(record):.3f}",
            ", ".join(f"{value:.3f} at {rate}" for rate, value in record["accuracies"].items()),
        ]
        for record in records
    ]
    print_table(["Pretraining", "Seconds", "Final loss", "Accuracy, by learning rate"], rows)


def report_cost(records: list[Record]) -> None:
    rows = []
    for record in records:
        seconds = record["seconds"]
        share = (seconds["muon"] - seconds["adam"]) / (seconds["gradients"] + seconds["adam"])
        times = [f"{1000 * seconds[name]:,.1f}" for name in ("gradients", "adam", "muon")]
        rows.append([record["device"], *times, f"{share:.1%}"])
    print_table(["Device", "Gradients, ms", "AdamW, ms", "Muon, ms", "Muon adds"], rows)


def plot_losses(records_by_setup: dict[str, list[Record]], path: Path) -> None:
    import matplotlib.pyplot as plt

    count = len(records_by_setup)
    figure, all_axes = plt.subplots(
        1, count, figsize=(5.6 * count, 3.6), layout="constrained", squeeze=False
    )
    styles = {
        "megatron": ("Megatron's BERT", "#8b949e"),
        "modernbert": ("ModernBERT's recipe", "#d29922"),
        "fast": ("--recipe fast", "#1f6feb"),
    }
    for axes, (setup, records) in zip(all_axes[0], records_by_setup.items(), strict=True):
        seed = min(record["fields"]["seed"] for record in records)
        for preset, runs in select_compared_runs(records, seed).items():
            label, color = styles[preset]
            for run in runs:
                seconds = [point["step"] * run["step_seconds"] for point in run["curve"]]
                losses = [point["loss"] for point in run["curve"]]
                axes.plot(seconds, losses, "o-", markevery=[-1], color=color, label=label)
                label = None
                if preset != "fast":
                    axes.axhline(losses[-1], color=color, linestyle=":", linewidth=1)
        axes.set(xlabel="Training seconds", ylabel="Validation loss")
        axes.set_title(setup, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def report_results(results_path: Path, plot_path: Path | None) -> None:
    groups = defaultdict(list)
    for record in read_records(results_path):
        groups[record["action"], record["setup"]].append(record)
    reporters = {"transfer": report_transfer, "muon-cost": report_cost}
    for (action, setup), records in groups.items():
        if action == "time":
            print(f"\nStep times of {setup}: {records[-1]['device']}")
            continue
        print(f"\n{action}: {setup}\n")
        reporters.get(action, report_runs)(records)
        if action == "compare":
            report_time_to_quality(records)
            report_untuned_baselines(records)
    compared = {setup: runs for (action, setup), runs in groups.items() if action == "compare"}
    if plot_path and compared:
        plot_losses(compared, plot_path)
