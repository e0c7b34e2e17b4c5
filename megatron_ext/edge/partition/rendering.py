"""Text bar charts of a pipeline's predicted or measured utilisation."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_ext.edge.partition.scheduler import MEGABYTE, PlannedStage, compute_bottleneck

_BAR_WIDTH = 24


@dataclass(frozen=True)
class Utilization:
    """The busy-time fraction of one stage or link. `detail` is printed after its bar."""

    name: str
    busy_fraction: float
    detail: str = ""


def render_utilizations(utilizations: Sequence[Utilization]) -> str:
    """Return one bar per stage or link, then a line that names the bottleneck."""
    bottleneck = max(utilizations, key=lambda entry: entry.busy_fraction)
    name_width = max(len(entry.name) for entry in utilizations)
    lines = []
    for entry in utilizations:
        bar = "#" * round(_BAR_WIDTH * min(entry.busy_fraction, 1))
        lines.append(
            f"  {entry.name:<{name_width}}  {bar:.<{_BAR_WIDTH}} "
            f"{entry.busy_fraction:4.0%} busy  {entry.detail}".rstrip()
        )
    return "\n".join([*lines, f"The bottleneck is {bottleneck.name.strip()}."])


def render_plan(plan: Sequence[PlannedStage], micro_batch_size: int) -> str:
    """Return the predicted utilisation and throughput of `plan`."""
    bottleneck_seconds = max(compute_bottleneck(plan), 1e-9)
    utilizations = []
    for index, stage in enumerate(plan):
        name = f"{stage.host}, layers {stage.first_layer}-{stage.last_layer}"
        detail = f"{1000 * stage.compute_seconds:,.1f} ms, {stage.memory_bytes / MEGABYTE:,.0f} MB"
        utilizations.append(Utilization(name, stage.compute_seconds / bottleneck_seconds, detail))
        if index + 1 < len(plan):
            name = f"  the link to {plan[index + 1].host}"
            detail = f"{1000 * stage.send_seconds:,.1f} ms"
            utilizations.append(Utilization(name, stage.send_seconds / bottleneck_seconds, detail))
    return (
        f"The plan, for micro-batches of {micro_batch_size}:\n{render_utilizations(utilizations)}\n"
        f"Predicted: {micro_batch_size / bottleneck_seconds:,.1f} inputs/s."
    )
