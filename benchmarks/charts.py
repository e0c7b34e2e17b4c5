"""Plots the README's charts from the tables in docs/speed.md. Requires matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
NATIVE_COLOR = "#1f6feb"
BASELINE_COLORS = ("#8b949e", "#c9d1d9")


def read_table(first_heading):
    """Return the rows of the table that starts with `first_heading`, including its header."""
    text = (DOCS / "speed.md").read_text()
    lines = text[text.index(f"| {first_heading} |") :].split("\n\n")[0].splitlines()
    rows = [re.sub(r"[*`]", "", line).split("|")[1:-1] for line in lines if "---" not in line]
    return [[cell.strip() for cell in row] for row in rows]


def plot_throughput(axes):
    rows = read_table("Model and text")[1:]
    position = 0
    positions = []
    for workload, implementation, throughput, *_ in rows:
        if workload:
            position += 1.2
            axes.text(0, position - 0.65, workload, fontweight="bold")
        color = NATIVE_COLOR if workload else BASELINE_COLORS["megatron" in implementation]
        bar = axes.barh(position, float(throughput.replace(",", "")) / 1000, color=color)
        axes.bar_label(bar, fmt=" %.0f")
        positions.append(position)
        position += 1
    axes.set_yticks(positions, [row[1] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Pretraining on one H100, bf16: thousand non-padding tokens per second")


def plot_loss(axes):
    steps, native_losses, baseline_losses = (
        [float(cell) for cell in row[1:]] for row in read_table("Step")
    )
    axes.plot(steps, baseline_losses, "o--", color=BASELINE_COLORS[0], label="transformers")
    axes.plot(steps, native_losses, "o-", color=NATIVE_COLOR, label="megatron_ext")
    axes.set_xlabel("Training steps of a small BERT (same initial weights and batches)")
    axes.set_ylabel("Validation LM loss")
    axes.legend(frameon=False)


if __name__ == "__main__":
    (DOCS / "images").mkdir(exist_ok=True)
    for name, plot in [("speed", plot_throughput), ("loss", plot_loss)]:
        figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
        axes.spines[["top", "right"]].set_visible(False)
        plot(axes)
        axes.xaxis.label.set_fontsize(9)
        figure.savefig(DOCS / f"images/{name}.png", dpi=110, metadata={"Software": None})
