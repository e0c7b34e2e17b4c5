"""Resolves a run's initial model and state from --load, --save and --pretrained-checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.checkpoint import ModelSource, directories
from megatron_ext.checkpoint.formats.huggingface import is_huggingface_directory
from megatron_ext.checkpoint.integrity import find_corruption
from megatron_ext.checkpoint.source import RunState
from megatron_ext.checkpoint.split_run import is_split_run
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Origin:
    """The model that a run starts from."""

    model: str | Path | None  # None for random weights
    resumes: bool = False
    corrupt_checkpoints: tuple[Path, ...] = ()  # newer than `model`, and skipped


def find_origin(config: CheckpointConfig) -> Origin:
    """Choose the origin from directory listings alone, so a wrong path is reported immediately."""
    load = config.load
    save = config.save
    newest = directories.find_newest_checkpoint(load) if load else None
    if load and config.finetune and (newest or not _is_same_path(load, save)):
        origin = Origin(load if load.exists() else str(load))
    elif newest:
        origin = Origin(newest, resumes=True)
    elif load and is_huggingface_directory(load):
        raise UserError(
            f"--load {load} is a Hugging Face model, not a run. Pass it as --pretrained-checkpoint."
        )
    elif load and not _is_same_path(load, save):
        raise UserError(
            f"--load {load} holds no checkpoint. Check the path. For a new run, omit --load or "
            "pass the same directory as --save."
        )
    else:
        origin = Origin(config.pretrained_checkpoint)
    if save:
        _check_save_directory(save, newest if origin.resumes else None)
    return origin


def skip_corrupt_checkpoints(origin: Origin, config: CheckpointConfig, mesh: Mesh) -> Origin:
    """Return the origin of the newest intact checkpoint in --load. All ranks must call it.

    If there is none, `origin` is returned, and loading it reports the corruption.
    """
    if not (origin.resumes and config.load):
        return origin
    paths = list(reversed(directories.list_native_checkpoints(config.load).values()))
    tracked = directories.read_tracker(config.load, directories.LATEST_TRACKER)
    if tracked and not any(tracked.glob("*")):
        logger.warning(f"{tracked}, which {directories.LATEST_TRACKER} names, is missing.")
    if len(paths) < 2 or paths[0] != origin.model:
        return origin
    problems: list[str] = []
    for index, path in enumerate(paths):
        problem = find_corruption(path, mesh.rank, mesh.size)
        reporting_rank = mesh.all_reduce_min_on_host(mesh.rank if problem else mesh.size)
        if reporting_rank == mesh.size:
            for message in problems:
                logger.warning(f"{message} Falling back to {path}.", extra=ANY_RANK)
            return Origin(path, resumes=True, corrupt_checkpoints=tuple(paths[:index]))
        if problem and reporting_rank == mesh.rank:
            problems.append(problem)
    return origin


def _check_save_directory(save: Path, resumed_checkpoint: Path | None) -> None:
    """Raise a `UserError` if saving to `save` could overwrite or shadow another model."""
    newest = directories.find_newest_checkpoint(save)
    iteration_directories = list(directories.list_iteration_directories(save).values())
    if newest == save:
        raise UserError(f"--save {save} is itself a checkpoint. Pass the run's directory.")
    if not newest and ((is_huggingface := is_huggingface_directory(save)) or is_split_run(save)):
        raise UserError(
            f"--save {save} holds a {'Hugging Face' if is_huggingface else 'split'} model, which "
            "this run's checkpoints would shadow. Pass another --save."
        )
    if (newest or iteration_directories) and not _is_same_path(newest, resumed_checkpoint):
        raise UserError(
            f"--save {save} holds checkpoints, and this run does not resume from the newest. Pass "
            f"another --save, or resume with --load {save} and no --finetune."
        )
    if iteration_directories and iteration_directories[-1] != newest:
        raise UserError(
            f"--save {save} holds {iteration_directories[-1].name}, which is not a native "
            "checkpoint and which this run could overwrite. Pass another --save."
        )


def _is_same_path(first: Path | None, second: Path | None) -> bool:
    return bool(first and second and first.resolve() == second.resolve())


def has_optimizer_state(run: RunState) -> bool:
    """Return whether `run` has optimizer state, or was saved with a stateless optimizer."""
    return bool(run.optimizer or run.progress.get("stateless_optimizer"))


def select_start_state(
    source: ModelSource, origin: Origin, config: CheckpointConfig
) -> ModelSource:
    """Return `source` without the run state or optimizer state that this run does not load."""
    run = source.run
    if run is None:
        return source
    if not origin.resumes:
        return replace(source, run=None)
    if not config.no_load_optim:
        if has_optimizer_state(run):
            return source
        reason = (
            "is a Megatron-LM checkpoint, whose optimizer state is not read"
            if run.is_megatron
            else "was saved with --no-save-optim"
        )
        raise UserError(
            f"{source.name} {reason}. Add --no-load-optim to continue the run with a new "
            "optimizer, or --finetune to start at iteration 0."
        )
    # A requeued job repeats its command line, and must not reset the optimizer at each restart.
    is_own_checkpoint = run.settings.get("no_load_optim") and _is_same_path(
        Path(source.name).parent, config.save
    )
    if is_own_checkpoint:
        return source
    progress = run.progress | {"stateless_optimizer": False}
    return replace(source, run=replace(run, optimizer={}, progress=progress))
