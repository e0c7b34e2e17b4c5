"""The readers for a fine-tuned model, whose task tokenizes the records and formats the rows."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.base.inference_config import InputConfig
from megatron_ext.checkpoint import ModelSource
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.edge.inputs.base import BatchLimits, InputItem, MicroBatch, PendingRow
from megatron_ext.edge.inputs.texts import TextReader
from megatron_ext.tasks.classifier import ClassifierTask
from megatron_ext.tasks.encoder_task import EncodedRecord, ShardableTask
from megatron_ext.tasks.loading import restore_task
from megatron_ext.tasks.predictor import parse_record


class TaskReader(TextReader):
    """Reads the inputs of the task that trained `source`, by default with the training keys.

    Attributes:
        task: The model's task.
        inputs: The model and its maximum sequence length.
    """

    def __init__(self, source: ModelSource) -> None:
        self.task, self.inputs = restore_task(source, {})
        config = source.config
        has_classes = config.problem_type == "single_label" and len(config.labels) > 1
        super().__init__(
            self.inputs.source, self.inputs.max_length, config.labels if has_classes else ()
        )
        if isinstance(self.task, ClassifierTask):
            self._training_label_key = self.task.config.label_key
            self._missing_labels = self.task.config.missing_labels

    def apply_options(self, config: InputConfig) -> None:
        self._id_key = config.id_key
        overrides = config.task_overrides.get_overrides()
        self.task, self.inputs = restore_task(self._source, overrides, config.seq_length)

    def format_row(self, pending: PendingRow) -> dict[str, Any]:
        assert isinstance(self.task, ShardableTask)
        outputs = pending.outputs
        if self.task.output_level == "position":
            pairs = zip(outputs, pending.encoded.samples, strict=True)
            outputs = [output[np.asarray(sample["masked_positions"])] for output, sample in pairs]
        return self.task.format_row(self._source.config, pending.record, pending.encoded, outputs)

    def _select_keys(self, path: Path, text_keys: Sequence[str]) -> dict[str, str]:
        return self.task.select_input_keys(path, text_keys)

    def _open_records(
        self, path: Path, keys: Sequence[str], raw_keys: Collection[str]
    ) -> RecordReader:
        return self.task.open_input_records(path, keys, raw_keys)

    def _parse_input(self, value: Any, index: int) -> Mapping[str, Any]:
        return parse_record(self.task, value, index)

    def _encode_records(
        self, records: Sequence[Mapping[str, Any]], seq_length: int
    ) -> list[EncodedRecord]:
        assert isinstance(self.task, ShardableTask)
        return self.task.encode_records(replace(self.inputs, max_length=seq_length), records)


class UntokenizedTaskReader(TaskReader):
    """Yields micro-batches without tensors, for a task that predicts through `predict_rows`."""

    def create_batches(
        self, items: Iterable[InputItem], limits: BatchLimits
    ) -> Iterator[MicroBatch]:
        for group in batched(self._parse_items(items), limits.max_samples, strict=False):
            rows = [PendingRow(item.content, item.row_fields, EncodedRecord([])) for item in group]
            yield MicroBatch(tensors=(), targets=[item.target for item in group], rows=rows)
