"""Restoring the task of a fine-tuned model, for `infer`, `evaluate` and the predictor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_ext.base.config_values import build_config, get_field_names
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.model_config import NO_OVERRIDES, ProblemType
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.architecture import TaskRecord
from megatron_ext.checkpoint.families.classifiers import TRAINING_INPUTS_KEY
from megatron_ext.checkpoint.formats.huggingface import CONFIG_FILE
from megatron_ext.checkpoint.max_length import get_classifier_max_length
from megatron_ext.tasks.registry import get_task_config_type, get_task_descriptions, get_task_type
from megatron_ext.training.finetune_task import (
    RECORD_DECODER_SEQ_LENGTH,
    RECORD_FLAGS,
    RECORD_PARSES_SPECIAL_TOKENS,
    RECORD_SEQ_LENGTH,
    FinetuneTask,
    TaskInputs,
)
from megatron_ext.training.task import PRETRAINING
from megatron_ext.utils.errors import UserError

EMBEDDER_TASK = "embedder"
# The task of a model that has labels and no task record, by `Architecture.kind`.
_TASKS_BY_KIND = {
    "classifier": "classifier",
    "token_classifier": "token-classifier",
    "question_answering": "qa",
}
# Training writes these settings to an embedder's files, from which they are then read.
_EMBEDDER_TRAINING_FIELDS = {"pooling", "query_prompt", "passage_prompt"}
_PROBLEM_TYPES: dict[str, ProblemType] = {"multi-label": "multi_label", "binary": "binary"}


def find_task_record(source: ModelSource) -> TaskRecord | None:
    """Return the fine-tuning task that `source` records or that its labelled head implies."""
    record = source.architecture.task
    if record is None and source.architecture.kind in _TASKS_BY_KIND:
        # A Hugging Face model, or a checkpoint of format 1.
        flags = source.architecture.declared.get(CONFIG_FILE, {}).get(TRAINING_INPUTS_KEY, {})
        settings = {RECORD_FLAGS: flags, RECORD_SEQ_LENGTH: get_classifier_max_length(source)}
        return TaskRecord(_TASKS_BY_KIND[source.architecture.kind], settings)
    return None if record is None or record.name == PRETRAINING else record


def restore_task(
    source: ModelSource, overrides: Mapping[str, Any], max_length: int | None = None
) -> tuple[FinetuneTask[Any], TaskInputs]:
    """Create the task that trained `source`, with the settings of that run.

    Args:
        source: A fine-tuned model.
        overrides: Values that replace fields of the task's stored config.
        max_length: The value of --seq-length, or None for the stored one.

    Raises:
        UserError: `source` has no registered task, or the task lacks a field of `overrides`.
    """
    record = find_task_record(source) or _infer_task_record(source)
    if record.name not in get_task_descriptions():
        raise UserError(
            f"{source.name} was trained by the task {record.name!r}, which is not registered. Run "
            "the script that defines the task, or import it first."
        )
    config_type = get_task_config_type(record.name)
    if unknown := overrides.keys() - get_field_names(config_type):
        raise UserError(f"The task {record.name} has no {format_flag_name(min(unknown))}.")
    if record.name == EMBEDDER_TASK and (names := overrides.keys() & _EMBEDDER_TRAINING_FIELDS):
        raise UserError(
            f"{format_flag_name(min(names))} applies only to finetune-embedder. To embed texts "
            "with another pooling mode or prompt, use dump-embeddings or BertEmbedder."
        )
    config = build_config(config_type, {**record.settings[RECORD_FLAGS], **overrides})
    if record.settings.get(RECORD_PARSES_SPECIAL_TOKENS):
        source = replace(source, parses_special_tokens=True)
    if record.name == "classifier" and "label_type" in overrides:
        source = _apply_label_type(source, overrides["label_type"])
    if max_length:
        source.config.check_sequence_length("--seq-length", max_length, source.name)
    position_count = source.config.max_position_embeddings
    inputs = TaskInputs(
        source=source,
        model_overrides=NO_OVERRIDES,
        max_length=max_length or record.settings.get(RECORD_SEQ_LENGTH) or position_count,
        max_decoder_length=record.settings.get(RECORD_DECODER_SEQ_LENGTH) or position_count,
        has_explicit_length=max_length is not None,
    )
    return get_task_type(record.name)(config), inputs


def _infer_task_record(source: ModelSource) -> TaskRecord:
    """Return the task of a foreign model that has no labels."""
    has_decoder = source.architecture.kind == "glm" and "decoder" in source.head_names
    if source.architecture.task is None and has_decoder:
        return TaskRecord("seq2seq", {RECORD_FLAGS: {}})
    if source.architecture.task is None and source.sentence_settings:
        return TaskRecord(EMBEDDER_TASK, {RECORD_FLAGS: {}})
    raise UserError(
        f"{source.name} records no fine-tuning task. Pass a run of a finetune command, or a "
        "fine-tuned Hugging Face model. To run other models, use infer, fill-mask, generate or "
        "dump-embeddings."
    )


def _apply_label_type(source: ModelSource, label_type: str) -> ModelSource:
    """Reinterpret a classifier's outputs. A foreign config.json often omits `problem_type`."""
    output_count = len(source.config.labels)
    if (output_count == 1) != (label_type in ("numbers", "binary")):
        raise UserError(
            f"--label-type {label_type} does not apply to {source.name}, which has "
            f"{output_count} output(s)."
        )
    config = replace(source.config, problem_type=_PROBLEM_TYPES.get(label_type, "single_label"))
    return replace(source, architecture=replace(source.architecture, config=config))
