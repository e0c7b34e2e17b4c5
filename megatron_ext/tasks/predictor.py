"""Evaluating and predicting with a fine-tuned model, through the task that trained it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from os import PathLike
from os.path import isfile
from pathlib import Path
from typing import Any, Literal

from megatron_ext.base.finetune_config import EvaluateConfig, PredictorConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.base.training_config import (
    LogConfig,
)
from megatron_ext.checkpoint import ModelSource, open_model
from megatron_ext.data.readers.field_values import convert_record_id, parse_string_list
from megatron_ext.data.readers.in_memory import as_record_file
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.tasks.forward_passes import create_frozen_trainer
from megatron_ext.tasks.loading import restore_task
from megatron_ext.training.evaluation import create_metrics_row
from megatron_ext.training.finetune_task import FinetuneTask, TaskInputs
from megatron_ext.training.monitoring.metrics_writer import MetricsWriter
from megatron_ext.training.task import EvaluationResult
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_CHUNK_SIZE = 8192  # number of records whose tokens and outputs are in memory together


class Predictor:
    """A fine-tuned model with its task. Create one with `load_predictor`.

    Args:
        task: The model's task.
        inputs: The model and its sequence lengths.
        config: The precision.
        mesh: The ranks that hold the model. All ranks must call the same methods in order.
    """

    def __init__(
        self, task: FinetuneTask[Any], inputs: TaskInputs, config: PredictorConfig, mesh: Mesh
    ) -> None:
        self.task = task
        source = task.select_weights(inputs.source)
        self._inputs = replace(inputs, source=source)
        decoder_length = inputs.max_decoder_length if source.architecture.kind == "glm" else None
        self.trainer = create_frozen_trainer(
            task, source, config, mesh, inputs.max_length, decoder_length
        )

    @property
    def source(self) -> ModelSource:
        """The opened model. `source.config.labels` names the entries of a row's `logits`."""
        return self._inputs.source

    def predict(
        self, records: str | PathLike[str] | Iterable[Any], id_key: str | None = None
    ) -> list[dict[str, Any]]:
        """Return the row that `infer` writes for each record, in order.

        Args:
            records: The path of a record file, or mappings that have the input fields of the
                training data. A string stands for a single text, and a tuple for a text pair, or
                for a question and its context. A token classifier also takes a list of words.
            id_key: The field of each record to copy to its row as `id`.
        """
        rows: list[dict[str, Any]] = []
        for chunk in batched(self._parse_records(records, id_key), _CHUNK_SIZE, strict=False):
            parsed, ids = zip(*chunk, strict=True)
            predictions = self.task.predict_rows(self.trainer, self._inputs, parsed)
            rows += [fields | row for fields, row in zip(ids, predictions, strict=True)]
        return rows

    def evaluate(
        self,
        data: str | PathLike[str] | Iterable[Mapping[str, Any]],
        skip_bad_records: bool = False,
    ) -> EvaluationResult | None:
        """Return the losses, metrics and predictions on rank 0, and None on other ranks.

        Args:
            data: A file in the format of the training data, or its records.
            skip_bad_records: Whether to skip malformed records instead of raising `UserError`.
        """
        inputs = replace(self._inputs, skip_bad_records=skip_bad_records)
        with as_record_file(data, "valid_data") as path:
            validation = self.task.read_validation_set(inputs, path)
        result = self.task.evaluate_model(self.trainer, validation)
        if result and not math.isfinite(result.losses["loss"]):
            raise UserError(
                "The validation loss is not finite, so the metrics are invalid. Use --bf16 instead "
                "of --fp16, or check the model's weights."
            )
        return result

    def _parse_records(
        self, records: str | PathLike[str] | Iterable[Any], id_key: str | None
    ) -> Iterator[tuple[Mapping[str, Any], dict[str, Any]]]:
        """Yield each record for `predict_rows`, and the `id` field of its row."""
        if isinstance(records, PathLike) or (isinstance(records, str) and isfile(records)):
            yield from self._read_records(Path(records), id_key)
        elif isinstance(records, str | Mapping):
            raise UserError(
                "predict() takes a list of records, or the path of an existing file. Pass a single "
                "record as [record]."
            )
        elif hasattr(records, "columns"):  # iterating a data frame yields its columns
            raise UserError('predict() takes a list of records: pass dataframe.to_dict("records").')
        else:
            for index, record in enumerate(records):
                yield parse_record(self.task, record, index), get_id_field(record, id_key, index)

    def _read_records(
        self, path: Path, id_key: str | None
    ) -> Iterator[tuple[Mapping[str, Any], dict[str, Any]]]:
        keys = self.task.select_input_keys(path, ())
        id_keys = [id_key] if id_key else []
        raw_keys = set(id_keys) - set(keys.values())
        reader = self.task.open_input_records(path, [*keys.values(), *id_keys], raw_keys)
        for line_number, values in reader:
            id_field = {"id": convert_record_id(values[-1])} if id_key else {}
            yield parse_input_fields(reader, keys, line_number, values), id_field


def parse_record(task: FinetuneTask[Any], value: Any, index: int) -> Mapping[str, Any]:
    """Return `task.parse_input(value)`, or raise a `UserError` that names the record's `index`."""
    try:
        return task.parse_input(value)
    except ValueError as error:
        raise UserError(f"Record {index} {error}.") from None


def parse_input_fields(
    reader: RecordReader, keys: Mapping[str, str], line_number: int, values: Sequence[Any]
) -> dict[str, Any]:
    """Return the record whose `keys` have the leading `values`. A raw value is a list of words."""
    record = dict(zip(keys, values, strict=False))
    for key, file_key in keys.items():
        if file_key in reader.raw_keys:
            try:
                record[key] = parse_string_list(record[key], file_key)
            except ValueError as error:
                reader.reject_record(line_number, str(error))
    return record


def get_id_field(record: Any, id_key: str | None, index: int) -> dict[str, Any]:
    """Return the `id` field of the row for a caller's `record`, or {} if `id_key` is None."""
    if id_key is None:
        return {}
    if not (isinstance(record, Mapping) and id_key in record):
        raise UserError(f"Record {index} must be a mapping with the id_key {id_key!r}.")
    return {"id": record[id_key]}


def load_predictor(
    name: str | Path,
    *,
    device: Literal["cpu", "cuda"] | None = None,
    bf16: bool = False,
    fp16: bool = False,
    int8: bool = False,
    seq_length: int | None = None,
    **task_settings: Any,
) -> Predictor:
    """Load a fine-tuned model into this process.

    Args:
        name: A fine-tuning run, one of its checkpoints, or a fine-tuned Hugging Face model. The
            module that defines a custom task must have been imported.
        device: Device type. None selects "cuda" if a GPU is available, otherwise "cpu".
        bf16: Compute in bfloat16.
        fp16: Compute in float16.
        int8: Multiply matrices in int8, on a CPU.
        seq_length: The maximum number of tokens in an input or a window. Default: as in training.
        **task_settings: Values that replace the task's stored flags, such as `threshold=0.3` or
            `text_keys=["query", "passage"]`.
    """
    model_name = str(name.absolute()) if isinstance(name, Path) else name
    config = PredictorConfig(
        load=model_name, bf16=bf16, fp16=fp16, int8=int8, seq_length=seq_length
    )
    mesh = Mesh(ParallelConfig(device=device), single_process=True)
    return _open_predictor(config, task_settings, mesh)


def evaluate_checkpoint(
    config: EvaluateConfig,
    predictor_config: PredictorConfig,
    task_settings: Mapping[str, Any],
    layout: ParallelConfig,
) -> None:
    """Log a model's metrics on `config.valid_data`, in the format of the training log."""
    mesh = Mesh(layout)
    predictor = _open_predictor(predictor_config, task_settings, mesh)
    log_config = LogConfig(metrics_file=config.metrics_file)
    writer = MetricsWriter(log_config, mesh.rank == 0, 0, 0, is_output=True)
    with mesh.allow_long_work(), writer:
        if result := predictor.evaluate(config.valid_data, config.skip_bad_records):
            row = create_metrics_row(predictor.trainer, result.losses)
            if result.class_scores:
                row["per_class"] = result.class_scores
                logger.info(_format_class_scores(result.class_scores))
            writer.log_evaluation("valid", row, result.scores)


def _open_predictor(
    config: PredictorConfig, task_settings: Mapping[str, Any], mesh: Mesh
) -> Predictor:
    source = mesh.run_rank_zero_first(lambda: open_model(config.load))
    return Predictor(*restore_task(source, task_settings, config.seq_length), config, mesh)


def _format_class_scores(class_scores: Mapping[str, Mapping[str, float]]) -> str:
    """Return a table with one line for each class."""
    name_width = max(map(len, class_scores))
    columns = next(iter(class_scores.values()))
    lines = [" " * name_width + "".join(f"{column:>13}" for column in columns)]
    for name, scores in class_scores.items():
        cells = (f"{v:13,}" if isinstance(v, int) else f"{v:13.4f}" for v in scores.values())
        lines.append(f"{name:<{name_width}}{''.join(cells)}")
    return "\n".join(lines)
