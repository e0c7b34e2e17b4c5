"""The interface of input readers, which yield micro-batches in input order."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.inference_config import InputConfig
from megatron_ext.tasks.encoder_task import EncodedRecord
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

Tensors = tuple[Tensor, ...]


class InputItem(NamedTuple):
    """One input, before tokenization or image decoding."""

    content: Any  # An image's path, a caller's input, or a `ParsedRecord`.
    target: int | None = None  # The ground-truth class index, or None if unlabelled.
    relative_path: str | None = None  # An image's path relative to the input directory.
    row_fields: Mapping[str, Any] = MappingProxyType({})  # The `id` of the output row, if any.


class ParsedRecord(dict[str, Any]):
    """A text input whose fields are validated, and have the keys that the model expects."""


@dataclass
class PendingRow:
    """A text input, and the outputs so far of its samples, which may span micro-batches."""

    record: Mapping[str, Any]
    fields: Mapping[str, Any]  # The leading fields of the row.
    encoded: EncodedRecord
    outputs: list[np.ndarray] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """Consecutive inputs that pass through the pipeline together.

    Attributes:
        tensors: The input of the first shard.
        targets: The ground-truth class index, or None, of each input that this batch completes.
        rows: For text input, the row that each sample belongs to.
        files: Each image's path relative to the input directory, or None for text input.
        token_count: The total number of tokens, or 0 for image input.
        truncated_count: The number of texts that were truncated.
    """

    tensors: Tensors
    targets: list[int | None]
    rows: Sequence[PendingRow] = ()
    files: list[str] | None = None
    token_count: int = 0
    truncated_count: int = 0

    @property
    def size(self) -> int:
        """The number of inputs that this micro-batch completes."""
        return len(self.targets)


@dataclass(frozen=True)
class BatchLimits:
    """Upper limits on a micro-batch.

    Attributes:
        max_samples: The maximum number of samples.
        max_tokens: The maximum total token count. A single-text micro-batch may exceed this limit.
        seq_length: The maximum token count per text. None selects the model's default.
    """

    max_samples: int
    max_tokens: int | None
    seq_length: int | None


class InputReader(ABC):
    """Reads and batches the inputs of one model.

    Args:
        labels: The class names that ground-truth labels are matched against; None disables scoring.
    """

    modality: Literal["text", "images"]

    def __init__(self, labels: Sequence[str] | None) -> None:
        self.labels = labels or ()
        self._logged_warnings: set[str] = set()

    def apply_options(self, config: InputConfig) -> None:
        """Apply --id-key and the task settings of `config`, or reject those that have no effect."""
        if config.id_key and self.modality == "images":
            raise UserError("--id-key applies only to record files. Image rows have `file`.")
        if overrides := config.task_overrides.get_overrides():
            raise UserError(
                f"{format_flag_name(min(overrides))} applies only to a fine-tuned text model."
            )

    @abstractmethod
    def read_items(
        self, path: Path, text_keys: Sequence[str], label_key: str | None
    ) -> Iterator[InputItem]:
        """Yield the inputs at `path`. `text_keys` and `label_key` select a record file's fields."""

    @abstractmethod
    def create_batches(
        self, items: Iterable[InputItem], limits: BatchLimits
    ) -> Iterator[MicroBatch]:
        """Tokenize or decode `items` lazily, and group them into micro-batches."""

    @abstractmethod
    def create_random_input(self, batch_size: int, seq_length: int) -> Tensors:
        """Return a synthetic input for the first shard. `seq_length` applies only to texts."""

    def warn_once(self, message: str) -> None:
        """Log each distinct `message` as a warning only once, since the input is read twice."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message, extra=ANY_RANK)  # The data rank need not be rank 0.
