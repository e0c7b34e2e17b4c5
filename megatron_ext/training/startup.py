"""Setting up a training run. The cheapest checks run first."""

import time
from functools import partial

from megatron_ext.base.run_config import RunConfig
from megatron_ext.base.settings import Settings
from megatron_ext.checkpoint import ModelSource
from megatron_ext.data.indexed.casing import load_data_tokenizer
from megatron_ext.data.indexed.corpus import PreparedData, prepare_data
from megatron_ext.data.step_plan import BatchSizeSchedule
from megatron_ext.optim.lr_schedule import LearningRateSchedule
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.training.checkpointing import Checkpoints
from megatron_ext.training.finetune_task import FinetuneTask
from megatron_ext.training.jobs import (
    build_model_config,
    create_finetuning_job,
    create_pretraining_job,
    open_origin,
)
from megatron_ext.training.loop import train
from megatron_ext.training.micro_batch import get_device_memory, with_largest_micro_batch
from megatron_ext.training.monitoring.console import guard_console
from megatron_ext.training.resuming import find_origin, skip_corrupt_checkpoints
from megatron_ext.training.run_description import write_run_description
from megatron_ext.training.sample_display import can_display_samples
from megatron_ext.training.task import NO_DATA_MESSAGE, Datasets, Job, Task
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# A pretraining run of at least this many steps or tokens is warned if it has no --save.
_LONG_RUN_STEPS = 500
_LONG_RUN_TOKENS = 10**7


@guard_console()
def run_training(task: Task, run_config: RunConfig) -> Trainer:
    """Set up a run, and train until it is complete or a stop condition is met."""
    start_time = time.monotonic()
    if run_config.settings.logging.skip_train:
        run_config = _disable_saving(run_config)
    trainer, datasets, checkpoints = set_up_training(task, run_config)
    write_run_description(run_config, trainer)
    displays_pretraining_samples = (
        trainer.job.settings.logging.show_samples and not trainer.job.finetune_spec
    )
    if displays_pretraining_samples and not can_display_samples(trainer):
        raise UserError("--show-samples requires a BertModel or a GlmModel. Pass --show-samples 0.")
    if not run_config.settings.logging.skip_train:
        _warn_of_unsaved_run(trainer)
    train(trainer, datasets, checkpoints, start_time)
    return trainer


def set_up_training(task: Task, run_config: RunConfig) -> tuple[Trainer, Datasets, Checkpoints]:
    """Create the process groups, open the data, and initialize or load the model."""
    settings = run_config.settings
    origin = find_origin(settings.checkpoints)
    if origin.model is None and not isinstance(task, FinetuneTask):
        # Validate the architecture flags now, with a placeholder for the vocabulary size.
        build_model_config(run_config, vocab_size=settings.parallel.tensor_size)
    mesh = Mesh(settings.parallel)
    if not isinstance(task, FinetuneTask):
        _check_run_length(settings, mesh.data_size)
    origin = skip_corrupt_checkpoints(origin, settings.checkpoints, mesh)
    source = mesh.run_rank_zero_first(partial(open_origin, origin, run_config))
    if isinstance(task, FinetuneTask):
        job = create_finetuning_job(task, run_config, source, mesh.device, mesh.data_size)
        log_finetuning_summary(job, mesh.data_size)
    else:
        open_data = partial(mesh.run_rank_zero_first, partial(_open_data, settings, source))
        job = create_pretraining_job(run_config, source, mesh.device, mesh.data_size, open_data)
        if not run_config.is_explicit("micro_batch_size"):
            memory_bytes = mesh.all_reduce_min_on_host(get_device_memory(mesh.device))
            job = with_largest_micro_batch(job, mesh.data_size, memory_bytes)
    datasets = task.dataset_provider(job)
    trainer = Trainer(job, task, mesh)
    layout = settings.parallel
    logger.info(
        f"Training in {settings.precision.dtype_name} on {mesh.size} {mesh.device.type} rank(s): "
        f"tensor {layout.tensor_size} x pipeline {layout.pipeline_size} x data {mesh.data_size}."
    )
    checkpoints = Checkpoints(trainer, source, corrupt_checkpoints=origin.corrupt_checkpoints)
    return trainer, datasets, checkpoints


def log_finetuning_summary(job: Job, data_size: int) -> None:
    settings = job.settings
    if settings.logging.skip_train:
        return
    sizes = BatchSizeSchedule(settings.batch, data_size)
    logger.info(
        f"Fine-tuning for {sizes.get_last_iteration(0, 0):,} step(s) of {sizes.final_size} "
        f"samples, of up to {settings.batch.sample_tokens} tokens, at a peak learning rate of "
        f"{settings.optimizer.lr:g}."
    )
    if not settings.checkpoints.save:
        logger.info("--save is not set, so no checkpoint or predictions are written.")


def _disable_saving(run_config: RunConfig) -> RunConfig:
    """Return the config of --skip-train, which changes no file of the run that it evaluates."""
    config = run_config.settings.checkpoints
    if not (config.load or config.pretrained_checkpoint):
        raise UserError("--skip-train evaluates a model. Pass --load or --pretrained-checkpoint.")
    return run_config.with_values(save=None, save_interval_in_mins=None, no_load_optim=True)


def _warn_of_unsaved_run(trainer: Trainer) -> None:
    settings = trainer.job.settings
    if settings.checkpoints.save or trainer.job.finetune_spec:  # its summary says so
        return
    progress = trainer.progress
    last_iteration = trainer.sizes.get_last_iteration(progress.iteration, progress.consumed_samples)
    step_count = last_iteration - progress.iteration
    token_count = step_count * trainer.sizes.final_size * settings.batch.sample_tokens
    if step_count >= _LONG_RUN_STEPS or token_count >= _LONG_RUN_TOKENS:
        logger.warning(
            f"--save is not set, so this run of {step_count:,} steps writes no checkpoint, and its "
            "model is lost when it ends. Pass --save DIRECTORY to keep it."
        )


def _check_run_length(settings: Settings, data_size: int) -> None:
    sizes = BatchSizeSchedule(settings.batch, data_size)
    if not sizes.get_last_iteration(0, 0):
        raise UserError(
            f"--train-samples {settings.batch.train_samples} is less than one step of "
            f"{sizes.get_batch_size(0)} samples. Increase --train-samples."
        )
    LearningRateSchedule(settings.optimizer, sizes)  # validates the warm-up and decay lengths


def _open_data(
    settings: Settings, source: ModelSource | None
) -> tuple[Tokenizer, PreparedData | None]:
    tokenizer = (
        source.tokenizer if source else load_data_tokenizer(settings.tokenizer, settings.data)
    )
    if settings.data.data_path or settings.data.train_data_path:
        corpus = prepare_data(settings.data, settings.tokenizer, tokenizer)
        return corpus.tokenizer, corpus
    if tokenizer is None:
        raise UserError(NO_DATA_MESSAGE)
    return tokenizer, None
