"""Evaluation during training: losses in pretraining, and also task metrics in fine-tuning."""

from collections.abc import Callable, Sequence
from typing import Any

from megatron_ext.data.packing import PackedBatch
from megatron_ext.data.samples import Sample, Samples
from megatron_ext.training import best_checkpoint
from megatron_ext.training.checkpointing import Checkpoints
from megatron_ext.training.finetune_task import FinetuneTask
from megatron_ext.training.monitoring.metrics_writer import MetricsWriter
from megatron_ext.training.sample_display import show_samples
from megatron_ext.training.task import Datasets, EvaluationResult, FinetuneSpec, ForwardStep, Job
from megatron_ext.training.trainer import Trainer, create_loader
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_MAX_LOGGED_CHARACTERS = 300


class Evaluation:
    """Evaluates the first samples of a split each time, so that the losses are comparable."""

    def __init__(
        self,
        trainer: Trainer,
        datasets: Datasets,
        checkpoints: Checkpoints,
        writer: MetricsWriter,
        last_iteration: int,
    ) -> None:
        self.trainer = trainer
        self.checkpoints = checkpoints
        self.writer = writer
        self.last_iteration = last_iteration
        self.training, self.validation, self.test = datasets
        self.config = trainer.job.settings.logging
        self.progress = trainer.progress

    def is_due(self) -> bool:
        iteration = self.progress.iteration
        return iteration == self.last_iteration or iteration % self.config.eval_interval == 0

    def is_pending(self) -> bool:
        """Return whether a resumed run must begin with a validation."""
        return self.checkpoints.is_validation_pending

    def run_validation(self) -> None:
        self._log_losses("valid", self.validation)
        show_samples(self.trainer, self.validation or self.training, self.config.show_samples)
        self.checkpoints.record_validation(self.progress.iteration)

    def run_test(self) -> None:
        self._log_losses("test", self.test)

    def _log_losses(self, split: str, samples: Samples | None) -> None:
        if samples is not None and self.config.eval_iters:
            sample_count = self.config.eval_iters * self.trainer.sizes.final_size
            losses = compute_mean_losses(self.trainer, samples, sample_count)
            self.writer.log_evaluation(split, create_metrics_row(self.trainer, losses))


class EpochEvaluation(Evaluation):
    """Saves and scores a checkpoint after each epoch, and tracks the best one."""

    def is_due(self) -> bool:
        return super().is_due() or self._epoch.is_integer()

    def is_pending(self) -> bool:
        if not (self.progress.iteration and self.validation and self.is_due()):
            return super().is_pending()
        directory = self.checkpoints.get_checkpoint_directory(self.progress.iteration)
        if directory and directory.exists():  # the run may have stopped between saving and scoring
            return self.trainer.mesh.broadcast_object(not best_checkpoint.is_scored(directory))
        return super().is_pending() or self.progress.iteration == self.last_iteration

    def run_validation(self) -> None:
        trainer = self.trainer
        spec = trainer.job.finetune_spec
        assert spec and isinstance(trainer.task, FinetuneTask)
        self.checkpoints.start_save(trainer)
        if self.validation is None:
            return
        with trainer.mesh.allow_long_work():  # Rank 0 computes the scores alone.
            result = trainer.task.evaluate_model(trainer, spec.validation)
            write_error = self.checkpoints.complete_save(trainer)
            if result:
                row = create_metrics_row(trainer, result.losses) | {"epoch": self._epoch}
                self.writer.log_evaluation("valid", row, result.scores)
                _log_predictions(result.predictions, self.config.show_samples)
                write_error = write_error or self._write_result(result, spec)
        if write_error and self.progress.iteration == self.last_iteration:
            raise write_error
        if write_error:
            logger.warning(f"{write_error} Training continues without this validation's files.")
        self.checkpoints.record_validation(self.progress.iteration)

    def _write_result(self, result: EvaluationResult, spec: FinetuneSpec) -> UserError | None:
        if directory := self.checkpoints.get_checkpoint_directory(self.progress.iteration):
            try:
                best_checkpoint.record_evaluation(directory, result, spec)
            except UserError as error:
                return error
            self.checkpoints.delete_old_checkpoints()
        return None

    @property
    def _epoch(self) -> float:
        return self.progress.consumed_samples / (self.trainer.sizes.config.epoch_samples or 1)


def create_evaluation(
    trainer: Trainer,
    datasets: Datasets,
    checkpoints: Checkpoints,
    writer: MetricsWriter,
    last_iteration: int,
) -> Evaluation:
    """Return the evaluation of a pretraining or a fine-tuning run."""
    evaluation_type = EpochEvaluation if trainer.job.finetune_spec else Evaluation
    return evaluation_type(trainer, datasets, checkpoints, writer, last_iteration)


def compute_mean_losses(
    trainer: Trainer,
    samples: Samples,
    sample_count: int,
    forward_step: ForwardStep | None = None,
    get_batch: Callable[[Job, Sequence[Sample]], PackedBatch] | None = None,
) -> dict[str, float]:
    """Call `Trainer.compute_losses` on the first `sample_count` samples. All ranks must call it.

    `forward_step` and `get_batch` override the task's methods of the same names.
    """
    batch_size = trainer.sizes.final_size
    steps = [
        (0, range(start, min(start + batch_size, sample_count)))
        for start in range(0, sample_count, batch_size)
    ]
    loader = create_loader(trainer, samples, get_batch)
    return trainer.compute_losses(loader.iterate_steps(steps), forward_step)


def create_metrics_row(trainer: Trainer, losses: dict[str, float]) -> dict[str, Any]:
    """Return an evaluation's row for `MetricsWriter`."""
    return {
        "iteration": trainer.progress.iteration,
        "loss": losses["loss"],
        "losses": {name: mean for name, mean in losses.items() if name != "loss"},
        "consumed_samples": trainer.progress.consumed_samples,
    }


def _log_predictions(predictions: list[dict[str, Any]], row_count: int) -> None:
    """Log evenly spaced rows, since adjacent rows often have the same source."""
    for index in sorted(
        {position * len(predictions) // row_count for position in range(row_count)}
    ):
        lines = [
            f"  {f'{name}:':<13}{_format_value(value)}"
            for name, value in predictions[index].items()
        ]
        logger.info("\n".join(lines) + "\n")


def _format_value(value: Any) -> str:
    text = f"{value:.4f}" if isinstance(value, float) else " ".join(str(value).split())
    return text if len(text) <= _MAX_LOGGED_CHARACTERS else f"{text[:_MAX_LOGGED_CHARACTERS]}..."
