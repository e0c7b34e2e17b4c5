"""Reads a file of labelled texts into classifier samples, and scores logits against it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.data.classifier_batch import LABEL_LOSS
from megatron_ext.data.readers.field_values import decode_list, parse_string_list
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.data.samples import Sample
from megatron_ext.models import label_loss
from megatron_ext.models.classifier import binary_label_loss
from megatron_ext.parallel import IGNORE_INDEX
from megatron_ext.tasks.classification import metrics
from megatron_ext.tasks.classification.labels import (
    Labels,
    Row,
    is_missing_label,
    looks_like_header,
)
from megatron_ext.tasks.classification.rows import (
    DEFAULT_THRESHOLD,
    compute_sigmoid,
    create_classifier_row,
)
from megatron_ext.tokenization.text_encoding import encode_texts
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_tokens
from megatron_ext.training.task import EvaluationResult
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# With more labels, the probabilities of a multi-label validation would take gigabytes.
_MAX_LISTED_PROBABILITIES = 256
# The start of a list without quotes, or of a Python tuple or set.
_UNPARSED_COLLECTION = re.compile(r"""\s*(\[[^\]]*,|[({]['"])""")


@dataclass(frozen=True)
class LabeledFile:
    """The rows of a labelled file and their tokenized samples."""

    rows: list[Row]  # all rows, in file order
    samples: list[Sample]  # one per row, with the row index as `number` and any target as `label`
    labels: Labels

    @property
    def _has_exclusive_classes(self) -> bool:
        return self.labels.problem_type == "single_label" and not self.labels.is_regression

    def reduce_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return what `evaluate_outputs` needs of a micro-batch's `logits`, [rows, outputs].

        With exclusive classes, that is each row's loss, predicted class and its probability, so
        the memory of a validation does not grow with the class count. `targets` has the class
        indices, and is unused otherwise.
        """
        if not self._has_exclusive_classes:
            return logits
        log_probabilities = logits.double().log_softmax(1)
        losses = F.nll_loss(log_probabilities, targets, ignore_index=IGNORE_INDEX, reduction="none")
        max_values, class_indices = log_probabilities.max(1)
        return torch.stack([losses, class_indices.double(), max_values.exp()], dim=1)

    def evaluate_outputs(
        self, outputs: Tensor, threshold: float = DEFAULT_THRESHOLD
    ) -> EvaluationResult:
        """Compute the loss, metrics and prediction rows from `reduce_logits` of all samples.

        Every row gets a prediction. Only labelled rows count towards the loss and the metrics.
        `threshold` is the probability above which a multi-label classifier predicts a label.
        """
        all_outputs = outputs.double().cpu()
        labelled = [sample for sample in self.samples if "label" in sample]
        outputs = all_outputs[[sample["number"] for sample in labelled]]
        targets = torch.from_numpy(np.array([sample["label"] for sample in labelled]))
        if self._has_exclusive_classes:
            loss_sum = outputs[:, 0].sum()
        elif self.labels.problem_type == "single_label":
            loss_sum = label_loss(outputs, targets)
        else:
            loss_sum = binary_label_loss(outputs, targets.double().view_as(outputs))
        loss = loss_sum.item() / len(labelled)
        scores, class_scores = self._compute_scores(outputs.numpy(), targets.numpy(), threshold)
        predictions = [
            self._get_input_fields(index) | self._get_output_fields(row_outputs, threshold)
            for index, row_outputs in enumerate(all_outputs.numpy())
        ]
        return EvaluationResult({"loss": loss, LABEL_LOSS: loss}, scores, predictions, class_scores)

    def _compute_scores(
        self, outputs: np.ndarray, targets: np.ndarray, threshold: float
    ) -> tuple[dict[str, float], dict[str, dict[str, float]] | None]:
        names = self.labels.names
        if self.labels.problem_type == "multi_label":
            predicted = compute_sigmoid(outputs) > threshold
            return metrics.compute_multi_label_metrics(targets > 0, predicted, names)
        if self.labels.problem_type == "binary":
            return metrics.compute_binary_metrics(targets >= 0.5, outputs[:, 0])
        if self.labels.is_regression:
            return metrics.compute_regression_metrics(targets, outputs[:, 0]), None
        arguments = (targets, outputs[:, 1].astype(np.int64), len(names))
        class_scores = metrics.compute_class_scores(names, *metrics.count_class_matches(*arguments))
        return metrics.compute_classification_metrics(*arguments), class_scores

    def _get_output_fields(self, outputs: np.ndarray, threshold: float) -> dict[str, Any]:
        """Return the prediction row, with the key `prediction`, since `label` is the true one."""
        names = self.labels.names
        if self._has_exclusive_classes:
            _, class_index, probability = outputs.tolist()
            return {"prediction": names[int(class_index)], "probability": probability}
        row = create_classifier_row(outputs, names, self.labels.problem_type, threshold)
        if self.labels.problem_type != "multi_label":
            return {"prediction": row.get("score", row["logits"][0])}
        if len(names) > _MAX_LISTED_PROBABILITIES:
            return {"prediction": row["labels"]}
        return {"prediction": row["labels"], "probabilities": row["probabilities"]}

    def _get_input_fields(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        label = self.samples[index].get("label")
        if row.label_list is not None:
            label = list(row.label_list)
        elif label is not None and len(self.labels.names) > 1:
            label = self.labels.names[label]  # the same spelling as in predictions
        texts = dict(zip(("text", "text_pair"), row.texts, strict=False))
        return {"line": row.line, **texts, "label": label}


def read_rows(
    reader: RecordReader,
    max_rows: int | None = None,
    skip_header_check: bool = True,
    missing_labels: Sequence[str] = (),
) -> list[Row]:
    """Read the rows of a labelled file.

    Args:
        reader: Record reader whose keys are the text keys, followed by the label key.
        max_rows: Maximum number of rows to read, or None for all.
        skip_header_check: If false and the keys are column numbers, reject a header-like first row.
        missing_labels: Label values that are read as "" (unlabelled).

    Raises:
        UserError: No row has both a text and a label, or the first row is probably a header.
    """
    rows = [
        Row(line, tuple(map(str.strip, values[:-1])), values[-1].strip())
        for line, values in islice(reader, max_rows)
    ]
    rows = [
        row._replace(label="") if is_missing_label(row.label, missing_labels) else row
        for row in rows
    ]
    _check_has_labelled_text(reader, rows)
    if not skip_header_check and all(map(str.isdecimal, reader.keys)) and looks_like_header(rows):
        raise UserError(
            f"{reader.path}, line {rows[0].line} looks like a header. Pass its column names to "
            "--text-keys and --label-key or, if it is a data row, pass --label-type."
        )
    return rows


def has_label_lists(reader: RecordReader) -> bool:
    """Return whether the first label in `reader`, which reads labels as raw values, is a list."""
    labels = (values[-1] for _, values in reader if values[-1] not in (None, ""))
    return decode_list(next(labels, None)) is not None


def read_multi_label_rows(
    reader: RecordReader, max_rows: int | None = None, missing_labels: Sequence[str] = ()
) -> list[Row]:
    """Like `read_rows`, for labels that are lists or comma-separated text. Null is unlabelled.

    The label key must be one of `reader.raw_keys`. `missing_labels` are removed from each list.
    """
    rows = []
    for line, (*texts, value) in islice(reader, max_rows):
        row = Row(line, tuple(map(str.strip, texts)), "")
        if isinstance(value, str) and _UNPARSED_COLLECTION.match(value) and not decode_list(value):
            reader.reject_record(line, f'write the labels {value[:60]!r} as ["a", "b"] or as a,b')
            continue
        if value is not None:
            try:
                items = map(str.strip, parse_string_list(value, reader.keys[-1], ","))
            except ValueError as error:
                reader.reject_record(line, str(error))
                continue
            labels = [item for item in items if item and not is_missing_label(item, missing_labels)]
            row = row._replace(label=str(labels), label_list=tuple(labels))
        rows.append(row)
    _check_has_labelled_text(reader, rows)
    return rows


def _check_has_labelled_text(reader: RecordReader, rows: Sequence[Row]) -> None:
    if not any(row.label and any(row.texts) for row in rows):
        raise UserError(
            f"{reader.path} contains no row with both a text and a label in "
            f"{' and '.join(map(repr, reader.keys))}. Check --text-keys and --label-key."
        )


def encode_rows(
    reader: RecordReader, rows: list[Row], labels: Labels, tokenizer: Tokenizer, limit: int
) -> LabeledFile:
    """Tokenize `rows`, and log how many are unlabelled, empty, truncated or have unknown tokens.

    Args:
        reader: The reader that produced `rows`, for its path and its count of skipped records.
        rows: The result of `read_rows`.
        labels: Maps each row's label to its target.
        tokenizer: The model's tokenizer.
        limit: Maximum tokens per sample; longer samples are truncated.
    """
    targets = [{"label": labels.get_target(row, reader.path)} if row.label else {} for row in rows]
    encoded, is_truncated = encode_texts(tokenizer, [row.texts for row in rows], limit)
    sampled_tokens = StrideSampler(sample["tokens"] for sample in encoded).items
    check_unknown_tokens(sampled_tokens, tokenizer, reader.path, warn=None)
    unknown_count = sum(tokenizer.unk_id in sample["tokens"] for sample in encoded)
    counts = {
        "malformed record(s) skipped": reader.skipped_count,
        "with no label, neither trained on nor scored": sum(not row.label for row in rows),
        "with an empty text": sum(not all(row.texts) for row in rows),
        f"truncated to --seq-length {limit}": sum(is_truncated),
        "with unknown tokens": unknown_count,
    }
    summary = "".join(
        f"; {count:,} {description}" for description, count in counts.items() if count
    )
    logger.info(f"{reader.path}: {len(rows):,} row(s){summary}.")
    samples: list[Sample] = [
        sample | targets[index] | {"number": index} for index, sample in enumerate(encoded)
    ]
    return LabeledFile(rows, samples, labels)
