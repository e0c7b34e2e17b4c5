"""The schema of a checkpoint's progress and settings, and restoring them on resume."""

import json
import os
import re
import secrets
from typing import Any

from megatron_ext.base.config_values import get_field_names, serialize_config
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.objective_config import ObjectiveConfig
from megatron_ext.base.training_config import DEFAULT_WSD_DECAY_STYLE
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.source import RunState
from megatron_ext.data.epochs import fingerprint_samples
from megatron_ext.data.pretraining.objectives import create_objective
from megatron_ext.optim.grad_scaler import GradScaler
from megatron_ext.training.monitoring.divergence import DivergenceDetector
from megatron_ext.training.resuming import has_optimizer_state
from megatron_ext.training.task import Job
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.storage import compute_digest

logger = get_logger(__name__)

# Settings that cannot change the result, and so are neither stored nor compared.
_INERT_SETTINGS = (
    "num_workers",
    "micro_batch_size",
    "data_cache_path",
    "optimizer_cpu_offload",
    "cpu_adam",
    "epoch_samples",
    "min_micro_batches",
    "sequences_per_sample",
    "decoder_start_token_id",  # the task record has it
)
# Settings that determine which sample has which index. The last two are content fingerprints.
_SAMPLE_ORDER_SETTINGS = (
    *("seed", "seq_length", "objective", "passage_length", "documents"),
    *("corpus", "train_data"),
)
# These stand in for "corpus" in a checkpoint that lacks it.
_CORPUS_FLAGS = ("data_path", "train_data_path", "split", "json_keys", "sentence_per_line")
_SETTING_DESCRIPTIONS = {
    "passage_length": "the passage length that the sequence lengths and mask rate allow",
    "documents": "the training documents",
    "corpus": "the fingerprint of the training corpus",
    "train_data": "the fingerprint of --train-data",
}


def serialize_run_state(
    trainer: Trainer, detector: DivergenceDetector, run_id: str
) -> dict[str, Any]:
    """Return the JSON values that a checkpoint stores as its `RunState`."""
    progress = trainer.progress
    scaler = progress.loss_scale
    no_load_optim = trainer.job.settings.checkpoints.no_load_optim
    return {
        "progress": {
            "iteration": progress.iteration,
            "consumed_samples": progress.consumed_samples,
            "scheduled_samples": progress.scheduled_samples,
            "loss_scale": {
                "value": scaler.value,
                "clean_steps": scaler.growth_tracker,
                "overflows": scaler.overflow_count,
                "stuck_steps": scaler.overflows_at_min_scale,
            },
            "adam_steps": trainer.optimizer.step_count.item(),  # of any optimizer
            "stateless_optimizer": not trainer.optimizer.state_names,
            "loss_history": detector.state_dict(),
            "run_id": run_id,
        },
        "settings": collect_settings(trainer) | {"no_load_optim": no_load_optim},
    }


def get_run_id(source: ModelSource | None) -> str:
    """Return the identifier of the run that `source` resumes, or a new one."""
    stored_id = source.run.progress.get("run_id") if source and source.run else None
    return stored_id or secrets.token_hex(6)


def check_same_task(trainer: Trainer, source: ModelSource) -> None:
    """Raise a `UserError` if `source`, which is to be resumed, is a run of another task."""
    stored = source.architecture.task
    task_name = trainer.task.create_record(trainer.job).name
    if stored and stored.name != task_name:
        raise UserError(
            f"{source.name} is a run of another task: {stored.name}, not {task_name}. Resume it "
            "with the command that saved it, or pass it as --pretrained-checkpoint."
        )


def restore_run_state(
    trainer: Trainer, source_name: str, run: RunState, detector: DivergenceDetector
) -> None:
    """Restore the progress, the loss scale and `detector`, and log the changed settings."""
    progress = trainer.progress
    stored = run.progress
    settings = collect_settings(trainer)
    progress.iteration = stored["iteration"]
    consumed_samples = stored["consumed_samples"]
    if consumed_samples is None:  # some of Megatron-LM's checkpoints lack the sample counts
        batch_size = run.settings.get("global_batch_size") or trainer.sizes.final_size
        consumed_samples = progress.iteration * batch_size
    scheduled_samples = stored["scheduled_samples"]
    progress.consumed_samples = consumed_samples
    progress.scheduled_samples = (
        consumed_samples if scheduled_samples is None else scheduled_samples
    )
    if has_optimizer_state(run):
        trainer.optimizer.step_count.fill_(stored["adam_steps"])
        if all(run.settings[name] == settings[name] for name in ("fp16", "loss_scale")):
            scaler = stored["loss_scale"]
            progress.loss_scale = GradScaler(
                scaler["value"],
                scaler["clean_steps"],
                scaler["overflows"],
                scaler.get("stuck_steps", 0),
            )
    detector.healthy_iteration = progress.iteration
    if "loss_history" in stored:  # absent in checkpoint format 1 and in Megatron-LM's
        detector.load_state_dict(stored["loss_history"])
    _log_resumption(trainer, source_name, run)
    changed = [
        name
        for name, value in run.settings.items()
        if not _is_same_setting(name, value, settings.get(name, value))
    ]
    for name in changed:
        logger.info(
            f"Changed since the checkpoint: {_describe_setting(name)}, from {run.settings[name]} "
            f"to {settings[name]}."
        )
    _reset_loss_history(detector, trainer.job, set(changed))
    order_settings = _SAMPLE_ORDER_SETTINGS + (() if "corpus" in run.settings else _CORPUS_FLAGS)
    if causes := [name for name in changed if name in order_settings]:
        detector.reset_initial_loss()
        logger.warning(
            f"The sample order differs from the checkpoint's, because of the change in "
            f"{' and '.join(map(_describe_setting, causes))}. Training continues at sample "
            f"{consumed_samples:,} of the new order, so the current epoch may repeat some samples "
            "and skip others. Restore the earlier data and flags to resume exactly, or pass "
            "--finetune and another --save to start at the first sample."
        )


def _reset_loss_history(detector: DivergenceDetector, job: Job, changed_names: set[str]) -> None:
    """Discard the reference losses that the changed settings invalidate."""
    settings = job.settings
    if changed_names:
        detector.reset_streaks()
    # These settings do not change the loss of given weights, so a collapsed run stays unhealthy.
    neutral_names = {"train_iters", "train_samples", "iterations_to_skip"}
    for group in filter(None, (settings.optimizer, settings.optimizer_options, settings.precision)):
        neutral_names |= get_field_names(type(group))
    if changed_names - neutral_names:
        detector.reset_best_loss()
    task_names = set(job.finetune_spec.resume_settings) if job.finetune_spec else set()
    if changed_names & (task_names | get_field_names(ObjectiveConfig)):  # they can scale the loss
        detector.reset_initial_loss()


def _is_same_setting(name: str, stored: Any, current: Any) -> bool:
    """Compare two values. A relative data path equals an absolute path that ends with it."""
    if name == "lr_wsd_decay_style":  # None selects the default
        return (stored or DEFAULT_WSD_DECAY_STYLE) == (current or DEFAULT_WSD_DECAY_STYLE)
    if not name.endswith("data_path") or len(stored or ()) != len(current or ()):
        return stored == current
    for pair in zip(stored or (), current or (), strict=True):
        relative, absolute = sorted(map(os.path.normpath, pair), key=os.path.isabs)
        suffix = "/" + re.sub(r"^(\.\./)+", "", relative)
        if relative != absolute and not (os.path.isabs(absolute) and absolute.endswith(suffix)):
            return False
    return True


def _describe_setting(name: str) -> str:
    return _SETTING_DESCRIPTIONS.get(name) or format_flag_name(name)


def _log_resumption(trainer: Trainer, source_name: str, run: RunState) -> None:
    iteration = trainer.progress.iteration
    consumed_samples = trainer.progress.consumed_samples
    if trainer.job.settings.logging.skip_train:
        logger.info(f"Evaluating {source_name}, after iteration {iteration}.")
        return
    logger.info(
        f"Resuming from {source_name}, after iteration {iteration} and {consumed_samples} samples, "
        f"at a learning rate of {trainer.learning_rate:.3E}."
    )
    if iteration >= trainer.sizes.get_last_iteration(iteration, consumed_samples):
        logger.info(
            "The run is already complete, so no step is trained and no checkpoint is saved."
        )
    if not has_optimizer_state(run):
        logger.info("--no-load-optim: the optimizer state is reset.")
    elif trainer.job.settings.checkpoints.no_load_optim:
        logger.info(
            "The optimizer state is kept, since this run saved it with --no-load-optim. To reset "
            "it again, pass another --save."
        )
    if run.is_megatron:
        logger.info("The sample order changes: after this iteration it differs from Megatron-LM's.")


def collect_settings(trainer: Trainer) -> dict[str, Any]:
    """Return the settings that affect the result, as JSON values under their flags' names."""
    job = trainer.job
    settings = job.settings
    groups = (
        settings.data,
        settings.batch,
        settings.optimizer,
        settings.optimizer_options,
        settings.precision,
        settings.objective,
    )
    values: dict[str, Any] = {}
    for group in filter(None, groups):
        values |= serialize_config(group)
    values |= {
        "global_batch_size": trainer.sizes.final_size,
        "hidden_dropout": job.model.hidden_dropout,
        "attention_dropout": job.model.attention_dropout,
    }
    if job.corpus:  # a file's content can change while its name does not
        sources = job.corpus.splits[0]
        values["documents"] = sum(part.stop - part.first for s in sources for part in s.ranges)
        if settings.objective:
            values["passage_length"] = create_objective(settings, job.tokenizer).max_passage_length
        total_weight = sum(source.weight for source in sources)
        values["corpus"] = compute_digest(
            *((round(source.weight / total_weight, 9), source.fingerprint) for source in sources)
        )
    if spec := job.finetune_spec:
        values |= json.loads(json.dumps(spec.resume_settings))
        values["train_data"] = fingerprint_samples(spec.training)
    return {name: value for name, value in values.items() if name not in _INERT_SETTINGS}
