"""The results of inference: one row per input, the file that stores them, and the run's report.

A text model's reader formats its rows. An image's row has `file`, its path relative to the input
directory, and then a classifier's fields or `embedding`.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import astuple, dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from megatron_ext.edge.inputs.base import MicroBatch
from megatron_ext.edge.inputs.texts import TextReader
from megatron_ext.edge.partition.placement import StagePlacement
from megatron_ext.edge.partition.rendering import render_utilizations
from megatron_ext.edge.pipeline import PipelineStatistics
from megatron_ext.edge.shards.base import ShardedModel
from megatron_ext.tasks.classification.rows import create_classifier_row
from megatron_ext.tasks.encoder_task import check_finite_outputs
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.json_values import to_json_value
from megatron_ext.utils.row_files import RowFile
from megatron_ext.utils.storage import fingerprint_file, fingerprint_model_files, hash_file

Row = dict[str, Any]


def create_rows(
    model: ShardedModel, batch: MicroBatch, outputs: Tensor, first_input_index: int
) -> list[Row]:
    """Return one row for each input that `batch` completes.

    Args:
        model: The model, which provides the label names and the problem type.
        batch: The input micro-batch.
        outputs: The last shard's output for `batch`, as [samples or tokens, values].
        first_input_index: The number of inputs before `batch`, for error messages.

    Raises:
        UserError: If an output is not finite.
    """
    values = outputs.numpy()
    if isinstance(model.reader, TextReader):
        return _complete_text_rows(model.reader, batch, values, first_input_index)
    rows: list[Row] = []
    for file, output in zip(batch.files or [], values, strict=True):
        check_finite_outputs([output], first_input_index + len(rows) + 1)
        if model.labels is None:
            rows.append({"file": file, "embedding": output.tolist()})
        else:
            problem_type = model.problem_type.removesuffix("_classification")
            rows.append({"file": file} | create_classifier_row(output, model.labels, problem_type))
    return rows


def _complete_text_rows(
    reader: TextReader, batch: MicroBatch, outputs: np.ndarray, first_input_index: int
) -> list[Row]:
    """Assign `outputs` to their pending rows, and return the rows that are then complete."""
    has_row_per_sample = len(outputs) == len(batch.rows)  # otherwise a row per token
    lengths = [1] * len(outputs) if has_row_per_sample else batch.tensors[-1].tolist()
    rows: list[Row] = []
    for pending, length, end in zip(batch.rows, lengths, accumulate(lengths), strict=True):
        pending.outputs.append(outputs[end - length : end])
        if len(pending.outputs) == len(pending.encoded.samples):
            check_finite_outputs(pending.outputs, first_input_index + len(rows) + 1)
            rows.append({**pending.fields, **reader.format_row(pending)})
    return rows


@dataclass
class PredictionCounts:
    """Cumulative counts of processed, truncated, labelled and correctly classified inputs."""

    input_count: int = 0
    truncated_count: int = 0
    labelled_count: int = 0
    correct_count: int = 0

    def add_batch(self, batch: MicroBatch, rows: list[Row]) -> None:
        """Count the inputs of `batch`, and compare each label with its row's largest logit."""
        self.input_count += batch.size
        self.truncated_count += batch.truncated_count
        for target, row in zip(batch.targets, rows, strict=True):
            if target is not None:
                self.labelled_count += 1
                self.correct_count += target == row["logits"].index(max(row["logits"]))


@dataclass(frozen=True)
class Report:
    """The summary of a run. `str(report)` is the text that `infer` prints."""

    counts: PredictionCounts
    statistics: PipelineStatistics
    stages: list[StagePlacement]
    predicted_throughput: float | None  # Inputs per second, or None if no plan was computed.
    resumed_count: int = 0  # Inputs in `counts` that an interrupted job had already processed.

    @property
    def throughput(self) -> float:
        """Measured inputs per second."""
        return (self.counts.input_count - self.resumed_count) / self.statistics.seconds

    def __str__(self) -> str:
        counts = self.counts
        statistics = self.statistics
        lines = [
            f"{counts.input_count - self.resumed_count:,} input(s) in {statistics.seconds:,.2f} s: "
            f"{self.throughput:,.1f} inputs/s.",
            f"A micro-batch's latency was {1000 * statistics.mean_latency:,.0f} ms on average, and "
            f"{1000 * statistics.max_latency:,.0f} ms at worst.",
            render_utilizations(statistics.utilizations),
        ]
        if counts.truncated_count:
            lines.append(
                f"{counts.truncated_count:,} text(s) exceeded the maximum sequence length, and "
                "were truncated."
            )
        if counts.labelled_count:
            accuracy = counts.correct_count / counts.labelled_count
            lines.append(
                f"Accuracy: {accuracy:.2%}, {counts.correct_count:,} of {counts.labelled_count:,}."
            )
        return "\n".join(lines)


class ResultFile(RowFile):
    """The resumable output of `infer`.

    Args:
        path: The value of --output.
        input_path: The value of --input.
        settings: The flags that the rows depend on, as keys and values of the job's identity.

    Attributes:
        counts: The counts of all inputs that have a row. Update them before `write_results`.
    """

    def __init__(self, path: Path, input_path: Path, settings: Mapping[str, object]) -> None:
        is_inside_input = input_path.resolve() in path.resolve().parents
        if is_inside_input and path.is_file() and path.suffix != ".jsonl":
            raise UserError(f"--output {path} would overwrite a file in --input.")
        super().__init__(path, [input_path])
        self.counts = PredictionCounts()
        self._input_path = input_path
        self._settings = settings

    def resume_inference(self, model: ShardedModel, rank_dtypes: Collection[str]) -> None:
        """Restore `counts` and the rows of an interrupted job with the same model and input."""
        if self._input_path.is_dir():
            images = model.reader.read_items(self._input_path, (), None)
            input_fingerprint: object = [
                (image.relative_path, fingerprint_file(image.content)) for image in images
            ]
        else:
            input_fingerprint = hash_file(self._input_path)
        identity = {
            "model": (fingerprint_model_files(model.name), model.fingerprint, model.labels),
            "--input": input_fingerprint,
            "precision": sorted(rank_dtypes),
        }
        if self.resume_job({**self._settings, **identity}):
            self.counts = PredictionCounts(*self.state)

    def write_results(self, rows: list[Row]) -> None:
        """Append the `rows` of one micro-batch."""
        self.write_lines(map(serialize_row, rows), astuple(self.counts))


def serialize_row(row: Row) -> str:
    """Return `row` as a line of JSON."""
    items = (f"{json.dumps(key)}: {_serialize_value(value)}" for key, value in row.items())
    return f"{{{', '.join(items)}}}\n"


def _serialize_value(value: Any) -> str:
    if isinstance(value, list) and value and set(map(type, value)) == {float}:
        # 9 digits represent a float32 exactly. `json` would write 17, and be several times slower.
        return f"[{('%.9g, ' * len(value) % tuple(value)).removesuffix(', ')}]"
    return json.dumps(value, default=to_json_value)
