"""The training loop."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing

import torch

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.data_config import DataConfig
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.data.loader import StepBatches
from megatron_ext.data.samples import Samples
from megatron_ext.ops.copies import to_device
from megatron_ext.training.checkpointing import Checkpoints
from megatron_ext.training.evaluation import create_evaluation
from megatron_ext.training.monitoring.log_interval import LogInterval
from megatron_ext.training.monitoring.metrics_writer import MetricsWriter
from megatron_ext.training.monitoring.performance import PerformanceMonitor
from megatron_ext.training.monitoring.profiling import StepProfiler
from megatron_ext.training.monitoring.wandb_sink import WandbSink
from megatron_ext.training.run_state import collect_settings
from megatron_ext.training.stopping import EXTERNAL_STOP_REASONS, StopMonitor
from megatron_ext.training.task import Datasets
from megatron_ext.training.trainer import StepResult, Trainer, create_loader
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.seeds import derive_seed

logger = get_logger(__name__)


def train(
    trainer: Trainer,
    datasets: Datasets,
    checkpoints: Checkpoints,
    start_time: float,
    get_extra_metrics: Callable[[], Mapping[str, float]] = dict,
    remote_device_count: int = 0,
) -> None:
    """Train until the run is complete or a stop condition is met.

    Args:
        trainer: The model and optimizer, initialized or loaded.
        datasets: The training, validation and test samples.
        checkpoints: Writes the run's checkpoints.
        start_time: `time.monotonic()` at the start of the run, for --exit-duration-in-mins.
        get_extra_metrics: Returns additional values for each training row of --metrics-file.
        remote_device_count: The devices outside the mesh that share the work of a step.

    Raises:
        UserError: The run diverged, or its last checkpoint cannot be written.
    """
    settings = trainer.job.settings
    progress = trainer.progress
    last_iteration = trainer.sizes.get_last_iteration(progress.iteration, progress.consumed_samples)
    if settings.logging.skip_train:
        _evaluate_only(trainer, datasets, checkpoints)
        return
    steps = trainer.sizes.iterate_steps(progress.iteration, progress.consumed_samples)
    batches = create_loader(trainer, datasets[0]).iterate_steps(steps)
    saves = settings.checkpoints.save is not None
    if settings.checkpoints.save_interval_in_mins is not None and not saves:
        raise UserError("--save-interval-in-mins requires --save.")
    skipped_iterations = set(settings.batch.iterations_to_skip)
    detector = checkpoints.detector
    detector.is_stationary = _is_stationary(datasets[0], settings.data)
    _seed_torch(trainer)

    with (
        StopMonitor(settings.stopping, trainer.mesh, start_time, saves) as stop_monitor,
        StepProfiler(settings, trainer.mesh, progress.iteration, last_iteration) as profiler,
        PerformanceMonitor(trainer, trainer.mesh.size + remote_device_count) as performance,
        _create_writer(trainer, checkpoints.run_id, last_iteration) as writer,
        checkpoints,
        closing(trainer.replay),
    ):
        evaluation = create_evaluation(trainer, datasets, checkpoints, writer, last_iteration)
        if evaluation.is_pending():
            evaluation.run_validation()
        interval = LogInterval(detector)
        profiler.prepare_step(progress.iteration)
        for step in performance.time_loading(batches):
            if progress.iteration + 1 in skipped_iterations:
                interval.add_result(_skip_step(trainer, step))
            else:
                interval.add_result(trainer.run_step(step))
                performance.add_step(step)
            iteration = progress.iteration
            writer.update_progress(iteration, interval.tokens / interval.seconds)
            stop_reason, is_timer_due = _poll_ranks(trainer, stop_monitor, checkpoints)
            is_complete = iteration == last_iteration
            is_end = is_complete or stop_reason is not None
            is_save_due = is_end or checkpoints.is_due(iteration)
            is_validation_due = evaluation.is_due()

            if is_end or iteration % settings.logging.log_interval == 0:
                row = _get_state_metrics(trainer) | interval.compute_summary()
                row |= performance.collect_metrics(row["seconds"])
                writer.log_training({**row, **get_extra_metrics()}, interval.step_count)
                interval = LogInterval(detector)
            elif is_save_due or is_timer_due or is_validation_due:
                interval.read_values()
            if is_end:
                detector.finish_job(iteration, is_complete)
            if detector.cause:
                raise _create_divergence_error(trainer, checkpoints)

            checkpoints.is_validation_pending = is_validation_due and datasets[1] is not None
            if is_save_due:
                checkpoints.start_save(trainer)
            # A signal leaves little time, so the resumed run performs the validation.
            is_urgent = saves and stop_reason in EXTERNAL_STOP_REASONS and not is_complete
            if is_validation_due and not is_urgent:
                with interval.pause_timer():
                    evaluation.run_validation()
            if is_timer_due:  # last, since it has no effect if the iteration is already saved
                checkpoints.start_save(trainer, is_timed=True)
            if is_end and (save_error := checkpoints.complete_save(trainer)):
                raise save_error
            if stop_reason and not is_complete:
                logger.info(f"Stopping after iteration {iteration}: {stop_reason}.")
                return
            if not is_complete:
                with interval.pause_timer():
                    profiler.prepare_step(iteration)
        profiler.stop_trace()
        evaluation.run_test()


def _is_stationary(samples: Samples, config: DataConfig) -> bool:
    """Return whether the later samples of a stream are no harder than the earlier ones."""
    if isinstance(samples, EpochSamples):
        return samples.is_shuffled
    # The built-in streams are shuffled. A script's own stream may order its samples by domain.
    return hasattr(samples, "spans") and (config.final_mask_prob or 0) <= config.mask_prob


def _evaluate_only(trainer: Trainer, datasets: Datasets, checkpoints: Checkpoints) -> None:
    """Evaluate the validation and test splits, for --skip-train."""
    if not (
        any(split is not None for split in datasets[1:]) and trainer.job.settings.logging.eval_iters
    ):
        data_flags = (
            "--valid-data" if trainer.job.finetune_spec else "a validation share in --split"
        )
        raise UserError(f"--skip-train requires {data_flags}, and --eval-iters above 0.")
    iteration = trainer.progress.iteration
    _seed_torch(trainer)
    with _create_writer(trainer, checkpoints.run_id, iteration) as writer:
        evaluation = create_evaluation(trainer, datasets, checkpoints, writer, iteration)
        evaluation.run_validation()
        evaluation.run_test()


def _create_writer(trainer: Trainer, run_id: str, last_iteration: int) -> MetricsWriter:
    settings = trainer.job.settings
    config = settings.logging
    is_rank_zero = trainer.mesh.rank == 0
    iteration = trainer.progress.iteration
    writer = MetricsWriter(config, is_rank_zero, iteration, last_iteration, config.skip_train)
    if is_rank_zero and config.wandb_project:  # before the progress bar, since it may prompt
        hyperparameters = serialize_config(trainer.job.model) | collect_settings(trainer)
        writer.add_sink(WandbSink(settings, run_id, hyperparameters))
    return writer


def _poll_ranks(
    trainer: Trainer, stop_monitor: StopMonitor, checkpoints: Checkpoints
) -> tuple[str | None, bool]:
    """Return the reason to stop, and whether a timed save is due, with one host collective."""
    stop_flags = stop_monitor.get_local_flags()
    counts = trainer.mesh.all_reduce_on_host(stop_flags + checkpoints.get_local_flags())
    stop_counts = counts[: len(stop_flags)]
    stop_reason = stop_monitor.get_stop_reason(trainer.progress.iteration, stop_counts)
    return stop_reason, checkpoints.poll_saves(counts[len(stop_flags) :])


def _skip_step(trainer: Trainer, step: StepBatches) -> StepResult:
    """Consume the samples of `step` without training on them. The result has no targets."""
    trainer.skip_samples(step.samples)
    iteration = trainer.progress.iteration
    logger.info(f"Skipped iteration {iteration}: it is in --iterations-to-skip.")
    names = sorted(step.batches[0].counts)
    values = to_device(torch.tensor([math.nan, *(0.0 for _ in names)]), trainer.mesh.device)
    loss_weights = {name: step.batches[0].weights.get(name, 1.0) for name in names}
    return StepResult(
        iteration, step.samples, 0, loss_weights, values, True, dict.fromkeys(names, 0)
    )


def _create_divergence_error(trainer: Trainer, checkpoints: Checkpoints) -> UserError:
    settings = trainer.job.settings
    fixes = "a lower --lr or a longer warm-up"
    fixes += ", or with --bf16 instead of --fp16" if settings.precision.fp16 else ""
    if checkpoint := checkpoints.roll_back():
        advice = f"The last healthy checkpoint is {checkpoint}. Resume from it with {fixes}."
    else:
        advice = f"No checkpoint is from before the divergence. Start a new run with {fixes}."
    return UserError(
        f"Training diverged: {checkpoints.detector.cause}. {advice} If particular batches are the "
        "cause, list them in --iterations-to-skip. --ignore-divergence disables this check."
    )


def _seed_torch(trainer: Trainer) -> None:
    """Seed torch's RNG identically on all tensor ranks, so custom `nn.Dropout` masks match."""
    mesh = trainer.mesh
    seed = trainer.job.settings.batch.seed
    iteration = trainer.progress.iteration
    torch.manual_seed(derive_seed(seed, "torch", iteration, mesh.data_rank, mesh.pipeline_rank))


def _get_state_metrics(trainer: Trainer) -> dict[str, float]:
    return {
        "iteration": trainer.progress.iteration,
        "learning_rate": trainer.learning_rate,
        "consumed_samples": trainer.progress.consumed_samples,
        "loss_scale": trainer.progress.loss_scale.value,
    }
