"""The schedule file, in PipeEdge's format.

It is a YAML list with one `- HOST: [FIRST_LAYER, LAST_LAYER]` item per stage, in pipeline order.
Layer numbers start at 1, and are inclusive.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megatron_ext.edge.partition.scheduler import PlannedStage
from megatron_ext.edge.partition.yaml_files import read_yaml, write_yaml
from megatron_ext.utils.errors import UserError


class ScheduledStage(NamedTuple):
    """One stage of a schedule file: its host and its inclusive layer range."""

    host: str
    first_layer: int
    last_layer: int


def write_schedule(path: Path, plan: Sequence[PlannedStage]) -> None:
    """Write the hosts and layer ranges of `plan` to `path`."""
    write_yaml(path, [{stage.host: [stage.first_layer, stage.last_layer]} for stage in plan])


def read_schedule(path: Path) -> list[ScheduledStage]:
    """Return the stages in `path`, or raise a `UserError` for the first malformed stage."""
    content = read_yaml(path, scalars_as_strings=True)
    # Content that is not a non-empty list is reported as a malformed first stage.
    items = content if isinstance(content, list) and content else [None]
    stages = []
    for stage_number, item in enumerate(items, 1):
        match list(item.items()) if isinstance(item, dict) else None:
            case [(host, [str(first), str(last)])] if first.isdecimal() and last.isdecimal():
                stages.append(ScheduledStage(host, int(first), int(last)))
            case _:
                raise UserError(
                    f"--schedule {path}: stage {stage_number} must have the form "
                    "`- host: [1, 24]`, which `schedule` writes."
                )
    return stages
