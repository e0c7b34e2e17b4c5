"""The interface of tasks that fine-tune a pretrained model on record files."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.finetune_config import TaskConfig
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.checkpoint import ModelSource
from megatron_ext.checkpoint.architecture import TaskRecord
from megatron_ext.data.epochs import EpochSamples
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.training.task import (
    Datasets,
    EvaluationResult,
    FinetuneSpec,
    Job,
    Task,
    ValidationSet,
)
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError

# The key of a sample whose `tokens` concatenate several sequences. It holds their lengths.
SEQUENCE_LENGTHS = "sequence_lengths"
# Keys of a fine-tuning task's `TaskRecord.settings`.
RECORD_FLAGS = "flags"
RECORD_SEQ_LENGTH = "max_length"
RECORD_DECODER_SEQ_LENGTH = "max_decoder_length"
RECORD_PARSES_SPECIAL_TOKENS = "parse_special_tokens"


@dataclass(frozen=True, kw_only=True)
class TaskInputs:
    """The model and the flags that a task needs to read record files.

    Attributes:
        source: The pretrained model, or the checkpoint that is resumed or evaluated.
        model_overrides: The architecture flags that the command line set.
        max_length: --seq-length, or else the model's limit. Longer inputs are truncated.
        max_decoder_length: --decoder-seq-length, or else the model's limit.
        has_explicit_length: Whether `max_length` is from --seq-length.
        has_explicit_decoder_length: Whether `max_decoder_length` is from --decoder-seq-length.
        valid_data: The validation file, if any.
        valid_row_count: Maximum number of rows to read from `valid_data`, or None for all.
        skip_bad_records: Whether to skip malformed records instead of raising an error.
    """

    source: ModelSource
    model_overrides: ModelOverrides
    max_length: int
    max_decoder_length: int
    has_explicit_length: bool = False
    has_explicit_decoder_length: bool = False
    valid_data: Path | None = None
    valid_row_count: int | None = None
    skip_bad_records: bool = False

    def open_records(self, path: Path, keys: Sequence[str]) -> RecordReader:
        return RecordReader(path, keys, skip_bad=self.skip_bad_records)


class FinetuneTask[ConfigT: TaskConfig](Task):
    """A task that reads record files, computes metrics and predicts. See `register_task`.

    Args:
        config: The task's flags. A checkpoint stores `self.config` as it is after `prepare`.
    """

    name: ClassVar[str]  # set by the registry

    def __init__(self, config: ConfigT) -> None:
        self.config = config

    @abstractmethod
    def prepare(self, inputs: TaskInputs, train_data: Path) -> FinetuneSpec:
        """Read `train_data` and `inputs.valid_data`, before the model is built."""

    @abstractmethod
    def read_validation_set(self, inputs: TaskInputs, path: Path) -> ValidationSet:
        """Read the validation file `path` for `inputs.source`, a model trained by this task."""

    @abstractmethod
    def evaluate_model(
        self, trainer: Trainer, validation: ValidationSet
    ) -> EvaluationResult | None:
        """Compute losses, metrics and predictions. All ranks call it; only rank 0 gets a result."""

    @abstractmethod
    def get_input_keys(self) -> Sequence[str]:
        """Return the record fields that a prediction needs."""

    @abstractmethod
    def predict_rows(
        self, trainer: Trainer, inputs: TaskInputs, records: Sequence[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Return an output row for each record. A record has the fields of `get_input_keys`."""

    def open_input_records(
        self, path: Path, keys: Sequence[str], raw_keys: Collection[str] = ()
    ) -> RecordReader:
        """Return a reader of the fields `keys` of a file of inputs to predict on."""
        return RecordReader(path, keys, raw_keys=raw_keys)

    def select_input_keys(self, path: Path, text_keys: Sequence[str]) -> dict[str, str]:
        """Map each key of a record for `predict_rows` to the field of `path` that holds its value.

        Args:
            path: The input file.
            text_keys: The value of --text-keys, which replaces `get_input_keys()` unless empty.
        """
        keys = self.get_input_keys()
        if text_keys and len(text_keys) != len(keys):
            raise UserError(
                f"--text-keys has {len(text_keys)} key(s), but the task {self.name} reads "
                f"{len(keys)}: {' and '.join(keys)}."
            )
        return dict(zip(keys, text_keys or keys, strict=True))

    def parse_input(self, value: Any) -> Mapping[str, Any]:
        """Return the record for `predict_rows` that a caller's input stands for.

        Args:
            value: A mapping with the input keys, a sequence with one text for each key or, for a
                single key, a string.

        Raises:
            ValueError: `value` is none of those. The message starts with "must be".
        """
        keys = self.get_input_keys()
        texts = [value] if isinstance(value, str) else value
        if isinstance(value, Mapping):
            texts = [value.get(key) for key in keys]
        is_complete = isinstance(texts, Sequence) and len(texts) == len(keys)
        if not (is_complete and all(isinstance(text, str) for text in texts)):
            raise ValueError(f"must be a mapping with text in {' and '.join(map(repr, keys))}")
        return dict(zip(keys, texts, strict=True))

    def dataset_provider(self, job: Job) -> Datasets:
        assert job.finetune_spec
        validation_samples = job.finetune_spec.validation.samples
        validation = EpochSamples(validation_samples) if validation_samples else None
        return EpochSamples(job.finetune_spec.training, job.settings.batch.seed), validation, None

    def create_record(self, job: Job) -> TaskRecord:
        finetuning = job.settings.finetuning
        settings = {
            RECORD_FLAGS: serialize_config(self.config),
            RECORD_SEQ_LENGTH: finetuning and finetuning.max_length,
            RECORD_DECODER_SEQ_LENGTH: finetuning and finetuning.max_decoder_length,
            RECORD_PARSES_SPECIAL_TOKENS: job.settings.tokenizer.parse_special_tokens,
        }
        return TaskRecord(self.name, settings)
