"""Paired checkpoints: the edge and the server save the same iterations to separate disks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.checkpoint import ModelSource, directories
from megatron_ext.checkpoint.architecture import SplitMarker
from megatron_ext.checkpoint.formats.huggingface import is_huggingface_directory
from megatron_ext.checkpoint.integrity import find_corruption
from megatron_ext.checkpoint.split_run import EDGE, SERVER, read_pairing_id
from megatron_ext.training.checkpointing import Checkpoints
from megatron_ext.training.trainer import Trainer
from megatron_ext.transport.channel import Channel
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

# The number of newest checkpoints that each side reports. A crash leaves at most one unpaired.
_COMPARED_CHECKPOINT_COUNT = 3
# Keys of the handshake message that must be equal on both sides, with their descriptions.
_MATCHING_SETTINGS = {
    "has_save": "--save",
    "has_load": "--load",
    "resumes_in_place": "the same directory for --load and --save",
}


class EdgeCheckpoints(Checkpoints):
    """Saves the edge's checkpoints, and sends the matching checkpoint commands to the server.

    A checkpoint is complete once both sides have written it. Older checkpoints are deleted only
    after that.
    """

    def __init__(
        self, trainer: Trainer, source: ModelSource, marker: SplitMarker, server: Channel
    ) -> None:
        super().__init__(trainer, source, marker)
        self._server = server

    def delete_old_checkpoints(self) -> None:
        """Apply --keep-last on the edge, and then delete the same iterations on the server."""
        save_directory = self._config.save
        assert save_directory
        iterations = list(directories.list_native_checkpoints(save_directory))
        super().delete_old_checkpoints()
        self._wait_for_cleanup()
        kept_iterations = list(directories.list_native_checkpoints(save_directory))
        if self._config.keep_last or kept_iterations != iterations:
            self._server.send(header=["keep", kept_iterations])

    def exclude_checkpoints_after(self, iteration: int) -> None:
        self._server.exchange_header(["roll_back", iteration])
        super().exclude_checkpoints_after(iteration)

    def _submit_save(self, trainer: Trainer, markers: list[str]) -> None:
        super()._submit_save(trainer, markers)
        self._server.send(header=["save"])

    def _finish_save(self) -> UserError | None:
        error = super()._finish_save()
        server_error = self._server.exchange_header(["confirm", error is None])
        if error or not server_error:
            return error
        _delete_saved_half(self._config, self._saved_iteration)
        return UserError(f"On the server: {server_error}")


class ServerCheckpoints(Checkpoints):
    """Saves the server's checkpoints. The edge decides when to save, retry and delete."""

    def confirm_save(self, has_edge_saved: bool) -> tuple[Path | None, UserError | None]:
        """Wait for the pending save, and return its directory and its error, if any."""
        iteration = self._saved_iteration
        assert iteration is not None
        error = self._finish_save()
        if not (error or has_edge_saved):
            _delete_saved_half(self._config, iteration)
        self._saved_iteration = None  # the edge may request the same iteration again
        return self.get_checkpoint_directory(iteration), error


def _delete_saved_half(config: CheckpointConfig, iteration: int | None) -> None:
    """Delete the checkpoint of `iteration`, whose other half could not be written."""
    assert config.save
    other_iterations = directories.list_native_checkpoints(config.save).keys() - {iteration}
    directories.delete_checkpoints_except(config.save, other_iterations)
    (config.save / directories.LATEST_TRACKER).unlink(missing_ok=True)
    if other_iterations:
        directories.write_latest_tracker(config.save, max(other_iterations))


def resolve_finetune_flag(config: CheckpointConfig) -> CheckpointConfig:
    """Rewrite `--finetune --load MODEL` as the equivalent `--pretrained-checkpoint MODEL`."""
    if not (config.load and config.finetune):
        return config
    model = config.pretrained_checkpoint if _resumes_in_place(config) else str(config.load)
    return replace(config, load=None, finetune=False, pretrained_checkpoint=model)


def resolve_side_directories(
    config: CheckpointConfig, side: str, peer: Channel
) -> CheckpointConfig:
    """Negotiate the checkpoint to resume from with `peer`. Both sides must call this function.

    Args:
        config: This side's checkpoint flags.
        side: `EDGE` or `SERVER`.
        peer: The channel to the other side.

    Returns:
        `config` with `save` set to this side's subdirectory, and `load` to the newest checkpoint
        that both sides have, or to this side's subdirectory if they have none in common.

    Raises:
        UserError: If the two sides' flags or checkpoints do not match.
    """
    load_directory = config.load
    other_side = SERVER if side == EDGE else EDGE
    resumes_in_place = _resumes_in_place(config)
    _check_directories(load_directory, config.save, side, resumes_in_place)
    paths = directories.list_native_checkpoints(load_directory / side) if load_directory else {}
    corrupt_paths = _pop_corrupt_checkpoints(paths, other_side, peer)
    local_checkpoints: list[dict[str, Any]] = [
        {"iteration": iteration, "pairing_id": read_pairing_id(paths[iteration])}
        for iteration in list(paths)[-_COMPARED_CHECKPOINT_COUNT:]
    ]
    local_state: dict[str, Any] = {
        "has_save": bool(config.save),
        "has_load": bool(load_directory),
        "resumes_in_place": resumes_in_place,
        "has_side_directory": bool(load_directory and (load_directory / side).is_dir()),
        "checkpoints": local_checkpoints,
    }
    peer_state = peer.exchange_header(local_state)
    for key, description in _MATCHING_SETTINGS.items():
        if local_state[key] != peer_state[key]:
            raise UserError(
                f"Only the {side if local_state[key] else other_side} was started with "
                f"{description}. Start both sides with that setting, since each side stores its "
                "own weights."
            )
    config = replace(config, save=config.save and config.save / side)
    if not load_directory:
        return config

    side_directory = load_directory / side
    peer_checkpoints = peer_state["checkpoints"]
    paired_iterations = [
        checkpoint["iteration"]
        for checkpoint in local_checkpoints
        if checkpoint in peer_checkpoints
    ]
    resume_iteration = max(paired_iterations, default=0)
    unpaired_count = sum(
        checkpoint["iteration"] > resume_iteration
        for checkpoint in local_checkpoints + peer_checkpoints
    )
    unpaired_paths = [path for iteration, path in paths.items() if iteration > resume_iteration]
    # A crash during a save explains one unpaired checkpoint, if both sides had started saving.
    max_unpaired_count = int(local_state["has_side_directory"] and peer_state["has_side_directory"])
    best_path = directories.read_tracker(side_directory, directories.BEST_TRACKER)
    if unpaired_count > max_unpaired_count or best_path in unpaired_paths:
        raise UserError(
            f"The edge's and the server's checkpoints do not match. The {side}'s {side_directory} "
            f"has {_format_iterations(local_checkpoints)}, and the {other_side} has "
            f"{_format_iterations(peer_checkpoints)}. On each side, set --load to the directory "
            "in which that side saved this run."
        )
    for path in corrupt_paths if resumes_in_place else ():
        new_path = directories.exclude_checkpoint(path, "corrupt")
        logger.info(f"Renamed {path} to {new_path.name}.", extra=ANY_RANK)
    if unpaired_paths and resumes_in_place:
        _rename_unpaired_checkpoint(unpaired_paths[0])
    return replace(config, load=paths[resume_iteration] if resume_iteration else side_directory)


def _pop_corrupt_checkpoints(paths: dict[int, Path], other_side: str, peer: Channel) -> list[Path]:
    """Remove the newest iterations from `paths` while either side's half is corrupt.

    Returns:
        This side's removed checkpoints.

    Raises:
        UserError: A half is corrupt, and the two sides have no older checkpoint in common.
    """
    removed_paths: list[Path] = []
    while True:
        problem = find_corruption(paths[max(paths)]) if paths else None
        local_iteration = max(paths) if problem else 0
        peer_iteration, peer_iterations = peer.exchange_header([local_iteration, list(paths)])
        iteration = max(local_iteration, peer_iteration)
        if not iteration:
            return removed_paths
        if not any(older < iteration for older in paths.keys() & peer_iterations):
            problem = problem or f"The {other_side}'s half of iteration {iteration} is corrupt."
            raise UserError(f"{problem} There is no older checkpoint. Restore it from a backup.")
        if iteration != local_iteration:
            problem = f"The {other_side}'s half of iteration {iteration} is corrupt."
        logger.warning(f"{problem} Falling back to the previous checkpoint.", extra=ANY_RANK)
        if iteration in paths:
            removed_paths.append(paths.pop(iteration))


def _check_directories(
    load: Path | None, save: Path | None, side: str, resumes_in_place: bool
) -> None:
    if save and (directories.find_newest_checkpoint(save) or is_huggingface_directory(save)):
        raise UserError(
            f"--save {save} contains another model. Pass a new directory or, to resume, the "
            f"directory that contains `{side}`."
        )
    if load and not resumes_in_place and not (load / side).is_dir():
        raise UserError(
            f"--load {load} is not a split run: it has no `{side}` subdirectory. Pass the run's "
            "--save directory, or use --pretrained-checkpoint to start from a model."
        )
    if save and directories.list_native_checkpoints(save / side) and not resumes_in_place:
        raise UserError(
            f"--save {save} contains checkpoints, and this run does not resume from them. Pass "
            f"another --save, or resume with --load {save} and without --finetune."
        )


def _rename_unpaired_checkpoint(path: Path) -> None:
    with directories.report_write_errors(path):
        new_path = path.with_name(f"unpaired_{path.name}_{read_pairing_id(path)}")
        (path.parent / directories.LATEST_TRACKER).unlink(missing_ok=True)
        path.rename(new_path)
    logger.info(
        f"The other side did not save {path.name}. Renamed this side's checkpoint to {new_path}.",
        extra=ANY_RANK,
    )


def _resumes_in_place(config: CheckpointConfig) -> bool:
    return bool(config.load and config.save and config.load.resolve() == config.save.resolve())


def _format_iterations(checkpoints: list[dict[str, Any]]) -> str:
    if not checkpoints:
        return "no checkpoint"
    return f"iteration(s) {', '.join(str(checkpoint['iteration']) for checkpoint in checkpoints)}"
