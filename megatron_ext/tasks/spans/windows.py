"""Overlapping windows over a text that is longer than the model's input."""

import unicodedata
from collections.abc import Sequence

from megatron_ext.data.readers.records import RecordReader
from megatron_ext.data.samples import Sample
from megatron_ext.tasks.encoder_task import EncodedRecord
from megatron_ext.tokenization.text_encoding import read_template
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_tokens
from megatron_ext.training.finetune_task import TaskInputs
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_DEFAULT_OVERLAP = 128
_MIN_STEP_FRACTION = 1 / 8  # bounds the window count if a long question shortens the window


class WindowLayout:
    """The template of samples whose last text is a window, and the windows' size and overlap.

    Args:
        tokenizer: Supplies the template.
        text_count: The number of texts in a sample: 1, or 2 for a question and its context.
        max_length: The maximum number of tokens in a sample.
        overlap: The value of --window-overlap, or None for the default.

    Attributes:
        text_capacity: The maximum number of tokens in all texts of a sample together.
    """

    def __init__(
        self, tokenizer: Tokenizer, text_count: int, max_length: int, overlap: int | None
    ) -> None:
        self.template = read_template(tokenizer, text_count)
        special_counts = [len(part.special_ids) for part in self.template]
        self.text_capacity = max_length - sum(special_counts)
        if self.text_capacity < text_count:
            raise UserError(
                f"--seq-length {max_length} is too small for the special tokens plus text. "
                f"Pass at least {sum(special_counts) + text_count}."
            )
        if overlap is not None and overlap >= self.text_capacity:
            raise UserError(
                f"--window-overlap {overlap} must be less than the {self.text_capacity} text "
                f"tokens of a window at --seq-length {max_length}."
            )
        self._overlap = overlap
        text_indices = [part.text_index for part in self.template]
        self._leading_special_count = sum(special_counts[: text_indices.index(text_count - 1)])

    def get_window_position(self, question_length: int = 0) -> int:
        """Return the position of a window's first token in its sample."""
        return self._leading_special_count + question_length

    def split_text(self, token_ids: Sequence[int], question_length: int = 0) -> list[range]:
        """Return the token indices of each window. An empty text has one empty window."""
        size = self.text_capacity - question_length
        overlap = min(_DEFAULT_OVERLAP, size // 2) if self._overlap is None else self._overlap
        step = max(size - overlap, int(size * _MIN_STEP_FRACTION), 1)
        starts = range(0, max(len(token_ids) - size, 0) + step, step)
        return [range(start, min(start + size, len(token_ids))) for start in starts]


def strip_span(text: str, start: int, end: int) -> tuple[int, int]:
    """Return the character offsets of `text[start:end]` without its surrounding whitespace.

    The span is extended over following combining marks, which a normalizer's offsets omit.
    """
    content = text[start:end].lstrip()
    start = end - len(content)
    end = start + len(content.rstrip())
    while start < end < len(text) and unicodedata.category(text[end]).startswith("M"):
        end += 1
    return start, end


def collect_samples(
    records: Sequence[EncodedRecord], reader: RecordReader, inputs: TaskInputs
) -> list[Sample]:
    """Return the windows of a file's `records`. Log their count, and check for unknown tokens."""
    samples = [sample for record in records for sample in record.samples]
    sampled_tokens = StrideSampler(sample["tokens"] for sample in samples).items
    check_unknown_tokens(sampled_tokens, inputs.source.tokenizer, reader.path, warn=None)
    counts = {
        "malformed record(s) skipped": reader.skipped_count,
        "divided into windows": sum(len(record.samples) > 1 for record in records),
        "with a truncated question": sum(record.is_truncated for record in records),
    }
    summary = "".join(f"; {count:,} {text}" for text, count in counts.items() if count)
    logger.info(f"{reader.path}: {len(records):,} row(s) in {len(samples):,} sample(s){summary}.")
    return samples
