"""Initializing or loading a run's weights and optimizer state, and saving checkpoints."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from torch import Tensor

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.checkpoint import Architecture, ModelSource, directories
from megatron_ext.checkpoint.architecture import SplitMarker, get_model_kind
from megatron_ext.checkpoint.export import build_huggingface_config
from megatron_ext.checkpoint.formats.huggingface import CONFIG_FILE
from megatron_ext.checkpoint.formats.native import MODEL_PREFIX, OPTIMIZER_PREFIX
from megatron_ext.checkpoint.lazy_tensor import Shape
from megatron_ext.checkpoint.saver import CheckpointGroup, Saver
from megatron_ext.checkpoint.source import RunState, get_shapes, load_tensors
from megatron_ext.training.best_checkpoint import restore_best_tracker
from megatron_ext.training.monitoring.divergence import DivergenceDetector
from megatron_ext.training.resuming import has_optimizer_state
from megatron_ext.training.run_state import (
    check_same_task,
    get_run_id,
    restore_run_state,
    serialize_run_state,
)
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_SAVE_TIMEOUT_AFTER_ERROR = 30  # seconds to wait for a save in progress when the run fails
# During training, the delay before a failed save is retried doubles between these bounds.
_MIN_RETRY_SECONDS = 10
_MAX_RETRY_SECONDS = 600
# The delays between the attempts at a save that the run waits for. Their sum is within the 30
# seconds that launchers allow after SIGTERM.
_BLOCKING_RETRY_SECONDS = (1, 2, 4, 8)
# Without --keep-last, the timer's checkpoints are deleted once they are not among the newest.
_TIMER_KEEP_COUNT = 2


class Checkpoints:
    """Initializes or loads a trainer's weights, and saves them. `__exit__` awaits the last save.

    All ranks must make the same calls, except where a method says otherwise.

    Args:
        trainer: The trainer whose state is loaded and saved.
        source: The model to load, or None for random weights. Its `run`, if any, is resumed.
        half: Identifies the edge or server half of a split model.
        corrupt_checkpoints: The checkpoints that were skipped in favor of `source`. Those in
            --save are renamed, so that the run can save their iterations again.

    Attributes:
        run_id: Identifies the run across restarts, as for Weights & Biases. Rank 0's is saved.
        detector: Decides which checkpoints are healthy. Its state is saved with them.
        is_validation_pending: Whether a validation of the current iteration is due and not yet
            logged. A checkpoint records this, so that the resumed run performs it.
    """

    def __init__(
        self,
        trainer: Trainer,
        source: ModelSource | None,
        half: SplitMarker | None = None,
        corrupt_checkpoints: Sequence[Path] = (),
    ) -> None:
        job = trainer.job
        config = job.settings.checkpoints
        self.detector = DivergenceDetector(job.model, not job.settings.stopping.ignore_divergence)
        self.run_id = get_run_id(source)
        self._config = config
        self._mesh = trainer.mesh
        self._best_by = job.finetune_spec.best_by if job.finetune_spec else None
        self._pending_save: Future[Path] | None = None
        self._pending_cleanup: Future[None] | None = None
        self._saver: Saver | None = None
        self._saved_iteration: int | None = None  # of the last save that has not failed
        self._unconfirmed_iteration: int | None = None  # of a save not yet known to be healthy
        self._save_deadline = math.inf  # the `time.monotonic()` of the next timed save or retry
        self._retry_seconds = 0
        self._group = group = CheckpointGroup(trainer.mesh)
        if source:
            _load_source(trainer, source, group, self.detector)
        else:
            trainer.weights.initialize(job.settings.batch.seed)
        trainer.weights.copy_main_params_to_model_params()
        self._resumed_checkpoint = Path(source.name) if source and source.run else None
        self.is_validation_pending = self._has_validation_marker()
        load = None if source and config.finetune else config.load
        if load and not directories.find_newest_checkpoint(load):
            logger.info(f"{config.load} holds no checkpoint yet; starting a fresh run.")
        if not config.save:
            return
        architecture = _create_architecture(trainer, source, half)
        tensors = {MODEL_PREFIX + name: weight for name, weight in get_main_params(trainer)}
        if not config.no_save_optim:
            tensors |= {
                OPTIMIZER_PREFIX + name: state for name, state in trainer.optimizer.named_state()
            }
        self._saver = Saver(config.save, tensors, architecture, job.tokenizer, group)
        own_paths = [path for path in corrupt_checkpoints if path.parent.samefile(config.save)]
        self._run_on_rank_zero(partial(self._exclude_checkpoints, own_paths, "corrupt"))
        # On NFS, other ranks may still list the later checkpoints that rank 0 has just renamed.
        if trainer.progress.iteration in directories.list_native_checkpoints(config.save):
            self._saved_iteration = trainer.progress.iteration
        self._save_deadline = time.monotonic() + config.timer_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        if error_type is None:
            self.wait_for_save()
            self._wait_for_cleanup()
        elif self._pending_save:
            wait([self._pending_save], _SAVE_TIMEOUT_AFTER_ERROR)

    def get_local_flags(self) -> list[int]:
        """Return whether this rank is still writing, and whether its save timer has expired."""
        is_writing = self._pending_save is not None and not self._pending_save.done()
        return [is_writing, time.monotonic() >= self._save_deadline]

    def poll_saves(self, flag_counts: Sequence[int]) -> bool:
        """Handle a finished save, and return whether a timed save or a retry is due.

        Args:
            flag_counts: The sum of `get_local_flags` over all ranks, after the current step.
        """
        writing_count, expired_count = flag_counts
        # Waiting for a save that outlasts the timer detects a stall, which would end all saving.
        if writing_count and not expired_count:
            return False
        has_failed = self.wait_for_save() is not None
        self._clean_up_if_confirmed()
        return bool(expired_count) and not has_failed

    def is_due(self, iteration: int) -> bool:
        """Return whether --save-interval requires a save at `iteration`."""
        interval = self._config.save_interval
        return bool(self._saver and interval and iteration % interval == 0)

    def start_save(self, trainer: Trainer, is_timed: bool = False) -> None:
        """Copy the state, and write it in the background. An iteration is saved only once.

        Args:
            trainer: The trainer that was passed to the constructor.
            is_timed: Whether `poll_saves` requested the save.
        """
        if self._saver and self._saved_iteration != trainer.progress.iteration:
            self.wait_for_save()
            self._clean_up_if_confirmed()
            # A retry replaces a regular checkpoint, and is kept like one.
            markers = [directories.TIMER_MARKER] if is_timed and not self._retry_seconds else []
            markers += [directories.VALIDATION_MARKER] if self.is_validation_pending else []
            self._submit_save(trainer, markers)

    def wait_for_save(self, warns: bool = True) -> UserError | None:
        """Wait for the save in progress. If it failed, schedule a retry and return the error.

        Args:
            warns: Whether to also log a failure.
        """
        if self._pending_save is None:
            return None
        if error := self._finish_save():
            self._saved_iteration = None
            self._retry_seconds = min(
                max(2 * self._retry_seconds, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS
            )
            self._save_deadline = time.monotonic() + self._retry_seconds
            if warns:
                logger.warning(f"{error} The save will be retried.")
            return error
        assert self._saved_iteration is not None
        logger.info(f"Saved {self.get_checkpoint_directory(self._saved_iteration)}.")
        self._retry_seconds = 0
        self._unconfirmed_iteration = self._saved_iteration
        self.delete_old_checkpoints()
        return None

    def complete_save(self, trainer: Trainer) -> UserError | None:
        """Save the current iteration and wait, with a few retries. Returns the last failure."""
        self.start_save(trainer)
        for delay in _BLOCKING_RETRY_SECONDS:
            if self.wait_for_save() is None:
                return None
            time.sleep(delay)
            self.start_save(trainer)
        return self.wait_for_save(warns=False)

    def get_checkpoint_directory(self, iteration: int) -> Path | None:
        run_directory = self._config.save
        return run_directory and directories.get_iteration_directory(run_directory, iteration)

    def record_validation(self, iteration: int) -> None:
        """Record that the validation of `iteration`, the current one, is logged."""
        directory = self.get_checkpoint_directory(iteration)
        if self.is_validation_pending and directory:
            self._start_cleanup(partial(_delete_marker, directory / directories.VALIDATION_MARKER))
        self.is_validation_pending = False

    def delete_old_checkpoints(self) -> None:
        """Apply --keep-last in the background. No save may be pending. Only rank 0 must call it."""
        healthy_iteration = self.detector.healthy_iteration
        self._start_cleanup(partial(_delete_old_checkpoints, self._config, healthy_iteration))

    def roll_back(self) -> Path | None:
        """Make the newest healthy checkpoint the one that resumes, by renaming all later ones.

        Returns:
            That checkpoint, or None if there is none. Nothing is renamed in that case.
        """
        self.wait_for_save()
        self._wait_for_cleanup()
        path = self._run_on_rank_zero(self._exclude_diverged_checkpoints)
        return Path(path) if path else None

    def exclude_checkpoints_after(self, iteration: int) -> None:
        """Rename the checkpoints after `iteration` to `diverged_iter_*`. Only rank 0 calls it."""
        assert self._config.save
        paths = directories.list_native_checkpoints(self._config.save)
        self._exclude_checkpoints([paths[key] for key in paths if key > iteration], "diverged")

    def _submit_save(self, trainer: Trainer, markers: list[str]) -> None:
        assert self._saver
        iteration = trainer.progress.iteration
        run_state = serialize_run_state(trainer, self.detector, self.run_id)
        self._saved_iteration = iteration
        self._save_deadline = time.monotonic() + self._config.timer_seconds
        self._pending_save = self._saver.start_save(iteration, run_state, markers)

    def _finish_save(self) -> UserError | None:
        pending = self._pending_save
        self._pending_save = None
        assert pending and self._saver
        self._saver.wait_for_writes(pending)
        try:
            pending.result()
        except UserError as error:
            return error
        return None

    def _clean_up_if_confirmed(self) -> None:
        """Once the newest checkpoint has proved healthy, its predecessor need not be kept."""
        unconfirmed = self._unconfirmed_iteration
        if unconfirmed is not None and unconfirmed <= self.detector.healthy_iteration:
            self._unconfirmed_iteration = None
            self.delete_old_checkpoints()

    def _start_cleanup(self, function: Callable[[], None]) -> None:
        if self._saver and self._mesh.rank == 0:
            self._pending_cleanup = self._saver.run_after_save(function)

    def _wait_for_cleanup(self) -> None:
        if self._saver:
            self._saver.wait_for_writes(self._pending_cleanup)
        if self._pending_cleanup:
            self._pending_cleanup.result()

    def _run_on_rank_zero(self, function: Callable[[], str | None]) -> str | None:
        is_rank_zero = self._mesh.rank == 0
        return self._group.all_gather_result(lambda: function() if is_rank_zero else None)[0]

    def _has_validation_marker(self) -> bool:
        checkpoint = self._resumed_checkpoint
        if checkpoint is None:
            return False
        has_marker = (checkpoint / directories.VALIDATION_MARKER).exists()
        return self._mesh.all_reduce_on_host([has_marker])[0] > 0

    def _exclude_diverged_checkpoints(self) -> str | None:
        save = self._config.save
        paths = directories.list_native_checkpoints(save) if save else {}
        healthy_iteration = self.detector.healthy_iteration
        iteration = max((key for key in paths if key <= healthy_iteration), default=None)
        if iteration is not None:
            self.exclude_checkpoints_after(iteration)
            return str(paths[iteration])
        resumed = self._resumed_checkpoint
        return (
            str(resumed) if resumed and resumed.exists() and resumed not in paths.values() else None
        )

    def _exclude_checkpoints(self, paths: Sequence[Path], reason: str) -> None:
        """Rename `paths`, and make the trackers name the newest and best of the others."""
        run_directory = self._config.save
        assert run_directory
        for path in paths:
            logger.info(f"Renamed {path} to {directories.exclude_checkpoint(path, reason).name}.")
        if paths:
            newest_iteration = max(directories.list_native_checkpoints(run_directory))
            directories.write_latest_tracker(run_directory, newest_iteration)
        if self._best_by:
            restore_best_tracker(run_directory, self._best_by)


def _delete_old_checkpoints(config: CheckpointConfig, healthy_iteration: int) -> None:
    assert config.save
    paths = directories.list_native_checkpoints(config.save)
    kept = set(list(paths)[-(config.keep_last or _TIMER_KEEP_COUNT) :])
    kept.update([key for key in paths if key <= healthy_iteration][-1:])
    if not config.keep_last:
        kept |= {key for key in paths if not (paths[key] / directories.TIMER_MARKER).exists()}
    directories.delete_checkpoints_except(config.save, kept)


def _delete_marker(path: Path) -> None:
    with suppress(OSError):  # a remaining marker only repeats the validation
        path.unlink()


def get_main_params(trainer: Trainer) -> list[tuple[str, Tensor]]:
    return [(weight.name, weight.main_param) for weight in trainer.weights.all]


def gather_parameter_shapes(trainer: Trainer, group: CheckpointGroup) -> dict[str, Shape]:
    """Return the shapes of the parameters of all pipeline stages. All ranks must call it."""
    shapes_by_rank = group.all_gather_result(lambda: get_shapes(get_main_params(trainer)))
    return {name: shape for shapes in shapes_by_rank for name, shape in shapes.items()}


def _create_architecture(
    trainer: Trainer, source: ModelSource | None, half: SplitMarker | None
) -> Architecture:
    """Return the checkpoints' `Architecture`, and log if Hugging Face export is unsupported."""
    job = trainer.job
    declared = source.architecture.declared if source else {}
    if job.finetune_spec:
        declared = declared | job.finetune_spec.declared_files
    if job.finetune_spec and (added_keys := job.finetune_spec.huggingface_config):
        declared = declared | {CONFIG_FILE: declared.get(CONFIG_FILE, {}) | added_keys}
    kind = get_model_kind(trainer.modules[0].model)
    architecture = Architecture(kind, job.model, declared, half, trainer.task.create_record(job))
    try:
        if job.tokenizer:  # a split run's server has no tokenizer
            build_huggingface_config(architecture, job.tokenizer)
    except UserError as error:
        logger.info(f"This run's checkpoints will not export to Hugging Face. {error}")
    return architecture


def _load_source(
    trainer: Trainer, source: ModelSource, group: CheckpointGroup, detector: DivergenceDetector
) -> None:
    run = source.run
    if run:
        check_same_task(trainer, source)
    source = trainer.task.select_weights(source)
    source = source.with_labels(trainer.job.model.labels, resumes=run is not None)
    shapes = gather_parameter_shapes(trainer, group)
    # A resumed run must keep its heads, since they have optimizer state.
    new_names = source.adapt_to_shapes(shapes, ()) if run else source.adapt_to_shapes(shapes)
    trainer.weights.initialize(trainer.job.settings.batch.seed, new_names)
    stored = [(name, weight) for name, weight in get_main_params(trainer) if name in source.weights]
    group.all_gather_result(lambda: source.fill(stored))
    if run is None:
        logger.info(f"Starting at iteration 0, from the weights of {source.name}.")
        return
    if has_optimizer_state(run):
        group.all_gather_result(lambda: _load_optimizer_state(trainer, source.name, run))
    restore_run_state(trainer, source.name, run, detector)


def _load_optimizer_state(trainer: Trainer, source_name: str, run: RunState) -> None:
    optimizer_name = trainer.job.settings.optimizer.optimizer
    stored_name = run.settings.get("optimizer", "adam")  # absent in checkpoint format 1
    if stored_name != optimizer_name:
        raise UserError(
            f"{source_name} holds the state of --optimizer {stored_name}, not {optimizer_name}. "
            "Resume with the stored --optimizer value, or add --no-load-optim."
        )
    state = list(trainer.optimizer.named_state())
    if missing := [name for name, _ in state if name not in run.optimizer]:
        raise UserError(
            f"{source_name} lacks the optimizer state {missing[0]}. Add --no-load-optim."
        )
    load_tensors(run.optimizer, state)
