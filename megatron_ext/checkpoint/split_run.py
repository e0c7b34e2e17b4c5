"""A split run's directory, whose edge and server checkpoints open together as one model."""

from dataclasses import replace
from pathlib import Path

from megatron_ext.checkpoint import directories
from megatron_ext.checkpoint.formats.native import open_native
from megatron_ext.checkpoint.source import ModelSource
from megatron_ext.utils.errors import UserError

# The names of the two sides, and of their subdirectories.
EDGE = "edge"
SERVER = "server"


def read_pairing_id(checkpoint: Path) -> str | None:
    """Return the identifier shared by both halves of a split model, or None for another model."""
    marker = open_native(checkpoint).architecture.half
    return marker.pairing if marker else None


def is_split_run(run_directory: Path) -> bool:
    """Return whether either side has a checkpoint in `run_directory`."""
    return any(directories.list_native_checkpoints(run_directory / side) for side in (EDGE, SERVER))


def choose_split_checkpoint(run_directory: Path) -> Path:
    """Return one side's path for the best iteration, or else the newest common iteration."""
    edge = directories.list_native_checkpoints(run_directory / EDGE)
    server = directories.list_native_checkpoints(run_directory / SERVER)
    # Without a common iteration, `open_split_checkpoint` reports the missing half.
    iterations = edge.keys() & server.keys() or edge or server
    best = directories.find_best_checkpoint(run_directory / EDGE)
    return best or (edge | server)[max(iterations)]


def open_split_checkpoint(checkpoint: Path) -> ModelSource:
    """Open either side's `checkpoint` merged with the other side's, without the run state."""
    run_directory = checkpoint.resolve().parent.parent
    paths = [run_directory / side / checkpoint.resolve().name for side in (EDGE, SERVER)]
    if missing := [path for path in paths if not directories.is_native_checkpoint(path)]:
        raise UserError(
            f"{checkpoint} is half of a split model, and {missing[0]} is missing. Copy it from the "
            "other machine's --save directory."
        )
    edge, server = map(open_native, paths)
    if edge.architecture.half != server.architecture.half:
        raise UserError(
            f"{paths[0]} and {paths[1]} are checkpoints of different runs. Copy both halves from "
            "the same run."
        )
    return replace(
        edge,
        name=str(run_directory),
        architecture=replace(edge.architecture, half=None),
        weights={**server.weights, **edge.weights},
        run=None,
    )
