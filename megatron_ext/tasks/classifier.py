"""Single-label, multi-label and binary classification, and regression, on texts or pairs."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from megatron_ext.base.finetune_config import ClassifierConfig
from megatron_ext.base.model_config import ModelConfig, ModelOverrides, ProblemType
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.families.classifiers import CROSS_ENCODER_KEY, TRAINING_INPUTS_KEY
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.data.classifier_batch import LABEL_LOSS, pack_classifier_batch
from megatron_ext.data.indexed.overlap import report_overlapping_rows
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.data.samples import Sample
from megatron_ext.models import ClassifierModel, label_loss
from megatron_ext.models.classifier import binary_label_loss
from megatron_ext.parallel import Stage
from megatron_ext.tasks.classification.labelled_data import (
    LabeledFile,
    encode_rows,
    has_label_lists,
    read_multi_label_rows,
    read_rows,
)
from megatron_ext.tasks.classification.labels import Labels, find_labels, format_names
from megatron_ext.tasks.classification.rows import DEFAULT_THRESHOLD, create_classifier_row
from megatron_ext.tasks.encoder_task import (
    PAIR_KEYS,
    EncodedRecord,
    ShardableTask,
    encode_text_rows,
    get_encoder_overrides,
    scale_learning_rate,
)
from megatron_ext.training.finetune_task import TaskInputs
from megatron_ext.training.task import EvaluationResult, FinetuneSpec, Job, ValidationSet
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# The metrics of each label type. The first selects the best checkpoint by default.
_METRICS = {
    "single_label": ("accuracy", "f1", "mcc", "loss"),
    "regression": ("pearson", "spearman", "loss"),
    "multi_label": ("f1", "macro_f1", "loss"),
    "binary": ("average_precision", "accuracy", "loss"),
}
# Most targets of a multi-label classifier are 0, so it needs larger and more steps.
_MULTI_LABEL_LEARNING_RATE = 1e-4
_MULTI_LABEL_MIN_SAMPLES = 16_000  # 500 steps at the default batch size
_MULTI_LABEL_EPOCH_RANGE = (3, 20)
_SIGMOID_CLASS = "torch.nn.modules.activation.Sigmoid"
# A head's outputs start near 0, and change slowly at a fine-tuning learning rate. Regression
# labels are standardized if their absolute mean or standard deviation exceeds this value, or the
# standard deviation is below its reciprocal.
_MAX_UNSCALED_MAGNITUDE = 10
_MIN_REGRESSION_SCALE = 1e-15  # the square of its reciprocal must fit in fp32


class ClassifierTask(ShardableTask[ClassifierConfig]):
    name = "classifier"
    replayable = True

    def get_input_keys(self) -> Sequence[str]:
        return self.config.text_keys

    def prepare(self, inputs: TaskInputs, train_data: Path) -> FinetuneSpec:
        source = inputs.source
        self.config = config = self._resolve_label_key(train_data)
        is_multi_label = config.label_type == "multi-label" or (
            config.label_type is None
            and has_label_lists(self._open_records(inputs, train_data, reads_lists=True))
        )
        reader = self._open_records(inputs, train_data, is_multi_label)
        if is_multi_label:
            rows = read_multi_label_rows(reader, missing_labels=config.missing_labels)
        else:
            rows = read_rows(reader, None, config.label_type is not None, config.missing_labels)
        labeled_rows = [row for row in rows if row.label]
        labels = find_labels(labeled_rows, reader.path, config.label_type, source.config.labels)
        self._get_threshold(labels.problem_type)
        metric_names = _METRICS["regression" if labels.is_regression else labels.problem_type]
        if config.best_by not in (None, *metric_names):
            choices = format_names(metric_names)
            raise UserError(f"These labels have no --best-by {config.best_by}; use {choices}.")
        validation = ValidationSet()
        if inputs.valid_data:  # encoded first, since it is smaller and may be rejected
            file = self._read_validation_file(inputs, inputs.valid_data, labels)
            validation = ValidationSet(file.samples, file)
            report_overlapping_rows(
                (row.texts for row in labeled_rows),
                [row.texts for row in file.rows if row.label],
                inputs.valid_data,
            )
        samples = encode_rows(reader, rows, labels, source.tokenizer, inputs.max_length).samples
        training = [sample for sample in samples if "label" in sample]
        targets = np.array([sample["label"] for sample in training])
        overrides = _get_model_overrides(labels, targets, source)
        _log_labels(labels, targets, source, overrides)
        data_settings: dict[str, Any] = {
            "text_keys": config.text_keys,
            "label_key": config.label_key,
            "missing_labels": config.missing_labels,
            # Without --seq-length, inputs are truncated only at the model's limit.
            "seq_length": inputs.max_length if inputs.has_explicit_length else None,
        }
        if config.threshold is not None:
            data_settings["threshold"] = config.threshold
        huggingface_config: dict[str, Any] = {TRAINING_INPUTS_KEY: data_settings}
        if labels.problem_type == "binary":  # overrides the activation of a pretrained reranker
            huggingface_config[CROSS_ENCODER_KEY] = {"activation_fn": _SIGMOID_CLASS}
        spec = FinetuneSpec(
            training=training,
            validation=validation,
            best_by=config.best_by or metric_names[0],
            model_overrides=overrides,
            huggingface_config=huggingface_config,
        )
        if not is_multi_label:
            return spec
        epoch_count = math.ceil(_MULTI_LABEL_MIN_SAMPLES / len(training))
        return replace(
            spec,
            default_lr=scale_learning_rate(_MULTI_LABEL_LEARNING_RATE, source.config),
            default_epochs=int(np.clip(epoch_count, *_MULTI_LABEL_EPOCH_RANGE)),
        )

    def read_validation_set(self, inputs: TaskInputs, path: Path) -> ValidationSet:
        model_config = inputs.source.config
        labels = Labels(model_config.labels, model_config.problem_type, is_stored=True)
        file = self._read_validation_file(inputs, path, labels)
        return ValidationSet(file.samples, file)

    def create_model(self, config: ModelConfig, stage: Stage) -> ClassifierModel:
        return ClassifierModel(config, stage)

    def get_batch(self, job: Job, samples: Sequence[Sample]) -> BertBatch:
        batch = pack_classifier_batch(samples, job.packer, job.model)
        batch.weights = {
            LABEL_LOSS: job.model.regression_scale**-2
        }  # the loss of standardized labels
        return batch

    def compute_outputs(self, model: ClassifierModel, hidden: Tensor, batch: BertBatch) -> Tensor:
        return model.logits(hidden, batch)

    def apply_head(self, model: ClassifierModel, hidden: Tensor, batch: Any = None) -> Tensor:
        return model.classify_pooled(hidden, batch)

    def compute_losses(self, outputs: Tensor, batch: BertBatch) -> dict[str, Tensor]:
        if "binary_targets" in batch.extras:
            return {LABEL_LOSS: binary_label_loss(outputs, batch.extras["binary_targets"])}
        return {LABEL_LOSS: label_loss(outputs, batch.extras["labels"])}

    def evaluate_model(
        self, trainer: Trainer, validation: ValidationSet
    ) -> EvaluationResult | None:
        file: LabeledFile = validation.references
        _, outputs = self.gather_reduced_outputs(
            trainer,
            validation.samples,
            lambda logits, batch: file.reduce_logits(logits, batch.extras.get("labels")),
        )
        if trainer.mesh.rank:
            return None
        result = file.evaluate_outputs(outputs, self._get_threshold(file.labels.problem_type))
        result.losses["loss"] *= trainer.job.model.regression_scale**-2
        return result

    def select_input_keys(self, path: Path, text_keys: Sequence[str]) -> dict[str, str]:
        """Default to the text keys of training if `path` has those fields, otherwise `text`."""
        keys = self.config.text_keys
        # Column numbers are not reused: they match any table, even one with other columns.
        if not text_keys and not all(map(str.isdecimal, keys)):
            text_keys = keys if keys == ("text",) or RecordReader(path, keys).has_keys() else ()
        if not text_keys and len(keys) == 2:
            raise UserError(
                f"The model was trained on pairs, with --text-keys {' '.join(keys)}. Pass the two "
                f"text fields of {path} in --text-keys."
            )
        if not text_keys and not RecordReader(path, ["text"]).has_keys():
            raise UserError(
                f"The model was trained with --text-keys {keys[0]}, and {path} has no field named "
                "'text'. Pass the field or column of the text in --text-keys."
            )
        return dict(zip(PAIR_KEYS, text_keys or ["text"], strict=False))

    def parse_input(self, value: Any) -> Mapping[str, Any]:
        """Also accept a pair of texts for any model, since a foreign one stores no text keys."""
        is_texts = isinstance(value, list | tuple) and all(isinstance(v, str) for v in value)
        if is_texts and len(value) in (1, 2):
            return dict(zip(PAIR_KEYS, value, strict=False))
        return super().parse_input(value)

    def encode_records(
        self, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[EncodedRecord]:
        self._get_threshold(inputs.source.config.problem_type)
        rows = [list(record.values()) for record in records]
        return encode_text_rows(inputs.source.tokenizer, rows, inputs.max_length)

    def format_row(
        self,
        model_config: ModelConfig,
        record: Mapping[str, Any],
        encoded: EncodedRecord,
        outputs: list[np.ndarray],
    ) -> dict[str, Any]:
        problem_type = model_config.problem_type
        threshold = self._get_threshold(problem_type)
        return create_classifier_row(outputs[0][0], model_config.labels, problem_type, threshold)

    def _get_threshold(self, problem_type: ProblemType) -> float:
        """Return --threshold or its default. Raises `UserError` if the flag has no effect."""
        if self.config.threshold is None:
            return DEFAULT_THRESHOLD
        if problem_type != "multi_label":
            raise UserError("--threshold applies only to a multi-label classifier. Remove it.")
        return self.config.threshold

    def _resolve_label_key(self, path: Path) -> ClassifierConfig:
        """Return the config with the label key `labels`, if `path` has it but not the default."""

        def has_key(key: str) -> bool:
            keys = (*self.config.text_keys, key)
            return RecordReader(path, keys, raw_keys=keys).has_keys()

        with suppress(UserError):  # reading the records reports any other error
            if self.config.label_key == "label" and not has_key("label") and has_key("labels"):
                return replace(self.config, label_key="labels")
        return self.config

    def _open_records(self, inputs: TaskInputs, path: Path, reads_lists: bool) -> RecordReader:
        label_key = self._resolve_label_key(path).label_key
        keys = (*self.config.text_keys, label_key)
        raw_keys = [label_key] if reads_lists else []
        return RecordReader(path, keys, skip_bad=inputs.skip_bad_records, raw_keys=raw_keys)

    def _read_validation_file(self, inputs: TaskInputs, path: Path, labels: Labels) -> LabeledFile:
        is_multi_label = labels.problem_type == "multi_label"
        reader = self._open_records(inputs, path, is_multi_label)
        read = read_multi_label_rows if is_multi_label else read_rows
        rows = read(reader, inputs.valid_row_count, missing_labels=self.config.missing_labels)
        return encode_rows(reader, rows, labels, inputs.source.tokenizer, inputs.max_length)


def _get_model_overrides(
    labels: Labels, targets: np.ndarray, source: ModelSource
) -> ModelOverrides:
    mean, scale = _get_regression_scaling(labels, targets, source)
    return get_encoder_overrides(source, keeps_bart_decoder=True).with_values(
        labels=labels.names,
        problem_type=labels.problem_type,
        regression_mean=mean,
        regression_scale=scale,
    )


def _get_regression_scaling(
    labels: Labels, targets: np.ndarray, source: ModelSource
) -> tuple[float, float]:
    """Return the mean and the scale that map the head's output to the labels' units."""
    if labels.names == source.config.labels:  # a reused head keeps its stored mean and scale
        return source.config.regression_mean, source.config.regression_scale
    mean = float(targets.mean())
    deviation = float(targets.std())
    limit = _MAX_UNSCALED_MAGNITUDE
    is_in_range = abs(mean) <= limit and 1 / limit <= deviation <= limit
    if not labels.is_regression or is_in_range:
        return 0.0, 1.0
    return mean, max(deviation, _MIN_REGRESSION_SCALE)


def _log_labels(
    labels: Labels, targets: np.ndarray, source: ModelSource, overrides: ModelOverrides
) -> None:
    if labels.is_regression:
        logger.info(f"Regression task: labels range from {targets.min():g} to {targets.max():g}.")
        mean = overrides["regression_mean"]
        scale = overrides["regression_scale"]
        if (mean, scale) != (0, 1):
            logger.info(
                f"The head learns (label - {mean:g}) / {scale:g}. Predictions are in the labels' "
                "units."
            )
        if abs(targets - mean).mean() > 2 * _MAX_UNSCALED_MAGNITUDE * scale:
            logger.warning(
                f"The regression head of {source.name} may need many steps to reach labels this "
                "large. Start from a model without a regression head to standardize them."
            )
    elif labels.problem_type == "binary":
        logger.info(f"Binary task: {np.mean(targets >= 0.5):.1%} of the labels are 0.5 or more.")
    elif labels.problem_type == "multi_label":
        names = format_names(labels.names, targets.sum(0).astype(int).tolist())
        logger.info(f"Multi-label task with {len(labels.names)} labels: {names}.")
    else:
        counts = np.bincount(targets).tolist()
        logger.info(f"{len(labels.names)} classes: {format_names(labels.names, counts)}.")
    if labels.names == source.config.labels:
        logger.info(f"The classifier of {source.name} matches the labels, and is trained further.")
