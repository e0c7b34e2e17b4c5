"""The reader of texts and text pairs. A micro-batch is packed (token ids, token types, lengths)."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_ext.base.inference_config import InputConfig
from megatron_ext.checkpoint import ModelSource
from megatron_ext.data.readers.field_values import convert_record_id
from megatron_ext.data.readers.record_formats import MalformedRecordError
from megatron_ext.data.readers.records import Record, RecordReader
from megatron_ext.data.samples import Sample
from megatron_ext.edge.inputs.base import (
    BatchLimits,
    InputItem,
    InputReader,
    MicroBatch,
    ParsedRecord,
    PendingRow,
    Tensors,
)
from megatron_ext.embedding.vector_config import VectorConfig
from megatron_ext.tasks.classification.labels import create_class_lookup, is_missing_label
from megatron_ext.tasks.encoder_task import PAIR_KEYS, EncodedRecord, encode_text_rows
from megatron_ext.tasks.predictor import get_id_field, parse_input_fields
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_text
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.storage import fingerprint_file

_UNLABELLED_PATTERN = re.compile(r"(-1(\.0+)?)?")  # Empty, or -1 as in GLUE's test sets.
_CHARACTERS_PER_TOKEN = 4  # An estimate, which only sizes the chunks that are tokenized together.


class _QueuedSample(NamedTuple):
    sample: Sample
    row: PendingRow
    target: int | None


class TextReader(InputReader):
    """Reads and batches text records. A subclass selects the fields, and tokenizes and formats.

    Args:
        source: The model, which provides the tokenizer.
        default_seq_length: The maximum number of tokens in a sample, without --seq-length.
        labels: The class names that ground-truth labels are matched against.
    """

    modality = "text"
    _lower_case = False

    def __init__(
        self, source: ModelSource, default_seq_length: int, labels: Sequence[str] = ()
    ) -> None:
        super().__init__(labels)
        self._source = source
        self._default_seq_length = default_seq_length
        self._id_key: str | None = None
        self._training_label_key = "label"
        self._missing_labels: Sequence[str] = ()
        # File fingerprints, used to skip repeated checks when a file is read a second time.
        self._checked_for_unknown_tokens: set[object] = set()
        self._partly_labelled_files: set[object] = set()

    def read_items(
        self, path: Path, text_keys: Sequence[str], label_key: str | None
    ) -> Iterator[InputItem]:
        if path.is_dir():
            raise UserError(f"{path} is a directory, but this model's input is a record file.")
        if label_key and not self.labels:
            raise UserError(
                f"--label-key requires one class per text, but {self._source.name} has no classes "
                "of that kind. Use evaluate to score it."
            )
        selected_keys = self._select_keys(path, text_keys)
        text_keys = list(selected_keys.values())
        id_keys = [self._id_key] if self._id_key else []
        reader = self._open_records(path, [*text_keys, *id_keys], set(id_keys) - set(text_keys))
        records = (
            self._add_key(reader, label_key)
            if label_key
            else self._read_with_optional_labels(reader)
        )
        find_class = create_class_lookup(self.labels)
        unknown_label_count = 0
        sampler = StrideSampler[str]()
        for line_number, values in records:
            record = ParsedRecord(parse_input_fields(reader, selected_keys, line_number, values))
            sampler.add(" ".join(map(_join_words, record.values())))
            label = "".join(values[len(reader.keys) :]).strip()
            label = "" if is_missing_label(label, self._missing_labels) else label
            if (target := find_class(label)) is None and not _UNLABELLED_PATTERN.fullmatch(label):
                if label_key:
                    raise UserError(
                        f"{path}, line {line_number}: the model has no label {label[:40]!r}. Use "
                        f"one of {', '.join(self.labels[:10])}, or a zero-based class index."
                    )
                unknown_label_count += 1
            row_fields = {"id": convert_record_id(values[len(text_keys)])} if id_keys else {}
            yield InputItem(record, target, row_fields=row_fields)
        if unknown_label_count:
            self.warn_once(
                f"{unknown_label_count:,} record(s) have a label that the model does not have, "
                "and are unscored: the accuracy excludes them."
            )
        fingerprint = (fingerprint_file(path), *text_keys)
        if fingerprint not in self._checked_for_unknown_tokens:
            sampled_texts = map(str.lower, sampler.items) if self._lower_case else sampler.items
            check_unknown_text(sampled_texts, self._source.tokenizer, path, self.warn_once)
            self._checked_for_unknown_tokens.add(fingerprint)

    def create_batches(
        self, items: Iterable[InputItem], limits: BatchLimits
    ) -> Iterator[MicroBatch]:
        seq_length = limits.seq_length or self._default_seq_length
        self._source.config.check_sequence_length("--seq-length", seq_length, self._source.name)
        max_tokens = limits.max_tokens or limits.max_samples * seq_length
        # Only about one micro-batch of text is held in memory and tokenized at a time.
        chunks = _group_within_budget(
            self._parse_items(items),
            limits.max_samples,
            _CHARACTERS_PER_TOKEN * max_tokens,
            lambda item: sum(len(_join_words(value)) for value in item.content.values()),
        )
        samples = (sample for chunk in chunks for sample in self._encode_items(chunk, seq_length))
        groups = _group_within_budget(
            samples, limits.max_samples, max_tokens, lambda queued: len(queued.sample["tokens"])
        )
        yield from map(_pack_samples, groups)

    def create_random_input(self, batch_size: int, seq_length: int) -> Tensors:
        config = self._source.config
        seq_length = min(seq_length, config.max_position_embeddings)
        token_ids = torch.randint(config.vocab_size, (batch_size * seq_length,)).int()
        token_types = torch.zeros_like(token_ids, dtype=torch.int8)
        return token_ids, token_types, torch.full([batch_size], seq_length)

    @abstractmethod
    def format_row(self, pending: PendingRow) -> dict[str, Any]:
        """Return the predicted fields of an input whose outputs are complete."""

    @abstractmethod
    def _select_keys(self, path: Path, text_keys: Sequence[str]) -> dict[str, str]:
        """Map each key of a parsed record to its field in `path`, given --text-keys."""

    @abstractmethod
    def _parse_input(self, value: Any, index: int) -> Mapping[str, Any]:
        """Return the record for the input that a caller passed at `index`."""

    @abstractmethod
    def _encode_records(
        self, records: Sequence[Mapping[str, Any]], seq_length: int
    ) -> list[EncodedRecord]:
        """Tokenize `records` into samples of at most `seq_length` tokens."""

    def _open_records(
        self, path: Path, keys: Sequence[str], raw_keys: Collection[str]
    ) -> RecordReader:
        return RecordReader(path, keys, raw_keys=raw_keys)

    def _add_key(self, reader: RecordReader, key: str) -> RecordReader:
        return self._open_records(reader.path, [*reader.keys, key], set(reader.raw_keys) - {key})

    def _read_with_optional_labels(self, text_reader: RecordReader) -> Iterator[Record]:
        """Yield records with their labels until a label is unreadable, then without labels.

        Without --label-key, a missing or malformed label must not stop the run.
        """
        path = text_reader.path
        labelled_count = 0
        label_error = None
        if self.labels and fingerprint_file(path) not in self._partly_labelled_files:
            labelled_reader = self._add_key(text_reader, self._select_label_key(text_reader))
            try:
                for line_number, row in labelled_reader.iterate_raw_rows():
                    if isinstance(values := labelled_reader.parse_row(row), MalformedRecordError):
                        # In JSON Lines, any record after the first may omit the label.
                        is_later_json_line = labelled_count and isinstance(row, str)
                        reader = text_reader if is_later_json_line else labelled_reader
                        values = reader.parse_or_reject(line_number, row)
                    yield Record(line_number, values)
                    labelled_count += 1
                return
            except UserError as error:
                label_error = error
        # If the label field did not cause `label_error`, `text_reader` raises the error again.
        yield from islice(text_reader, labelled_count, None)
        if labelled_count:
            self._partly_labelled_files.add(fingerprint_file(path))
            self.warn_once(f"Accuracy is not computed, since a record has no label: {label_error}")

    def _select_label_key(self, reader: RecordReader) -> str:
        """Return the label key used in training if the file has that field, otherwise `label`."""
        key = self._training_label_key
        if key != "label" and not key.isdecimal():
            with suppress(UserError):  # Reading the records reports errors in other fields.
                if self._add_key(reader, key).has_keys():
                    return key
        return "label"

    def _parse_items(self, items: Iterable[InputItem]) -> Iterator[InputItem]:
        for index, item in enumerate(items):
            if not isinstance(item.content, ParsedRecord):
                row_fields = get_id_field(item.content, self._id_key, index)
                item = InputItem(self._parse_input(item.content, index), row_fields=row_fields)
            yield item

    def _encode_items(self, items: list[InputItem], seq_length: int) -> Iterator[_QueuedSample]:
        encoded_records = self._encode_records([item.content for item in items], seq_length)
        for item, encoded in zip(items, encoded_records, strict=True):
            row = PendingRow(item.content, item.row_fields, encoded)
            for sample in encoded.samples:
                yield _QueuedSample(sample, row, item.target)


class EmbeddingReader(TextReader):
    """Reads the texts or pairs of a model that outputs an embedding.

    Args:
        source: The model, which provides the tokenizer.
        vector_config: The prompt, the lowercasing option and the maximum length.
    """

    def __init__(self, source: ModelSource, vector_config: VectorConfig) -> None:
        super().__init__(source, vector_config.seq_length)
        self._prompt = vector_config.prompt
        self._lower_case = vector_config.lower_case

    def apply_options(self, config: InputConfig) -> None:
        super().apply_options(config)
        self._id_key = config.id_key

    def format_row(self, pending: PendingRow) -> dict[str, Any]:
        return {"embedding": pending.outputs[0][0].tolist()}

    def _select_keys(self, path: Path, text_keys: Sequence[str]) -> dict[str, str]:
        return dict(zip(PAIR_KEYS, text_keys or ["text"], strict=False))

    def _parse_input(self, value: Any, index: int) -> Mapping[str, Any]:
        texts = [value.get("text")] if isinstance(value, Mapping) else value
        texts = [texts] if isinstance(texts, str) else list(texts)
        if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
            raise UserError(f"Record {index} must be one text or a pair, but is {value!r:.60}.")
        return dict(zip(PAIR_KEYS, texts, strict=False))

    def _encode_records(
        self, records: Sequence[Mapping[str, Any]], seq_length: int
    ) -> list[EncodedRecord]:
        rows = [[self._prompt + first, *rest] for first, *rest in (r.values() for r in records)]
        if self._lower_case:
            rows = [[text.lower() for text in row] for row in rows]
        return encode_text_rows(self._source.tokenizer, rows, seq_length)


def _join_words(value: str | list[str]) -> str:
    return value if isinstance(value, str) else " ".join(value)


def _group_within_budget[T](
    items: Iterable[T], max_count: int, budget: int, get_cost: Callable[[T], int]
) -> Iterator[list[T]]:
    """Yield groups of at most `max_count` consecutive `items`, with a total cost within `budget`.

    An item whose own cost exceeds `budget` forms a group by itself.
    """
    group: list[T] = []
    total_cost = 0
    for item in items:
        cost = get_cost(item)
        if group and total_cost + cost > budget:
            yield group
            group = []
            total_cost = 0
        group.append(item)
        total_cost += cost
        if len(group) == max_count:
            yield group
            group = []
            total_cost = 0
    if group:
        yield group


def _pack_samples(queue: list[_QueuedSample]) -> MicroBatch:
    samples = [queued.sample for queued in queue]
    token_ids = np.concatenate([sample["tokens"] for sample in samples]).astype(np.int32)
    lengths = [len(sample["tokens"]) for sample in samples]
    token_types = np.concatenate(
        [sample.get("types", np.zeros(len(sample["tokens"]), np.int8)) for sample in samples]
    ).astype(np.int8)
    completed = [queued for queued in queue if queued.sample is queued.row.encoded.samples[-1]]
    return MicroBatch(
        tensors=(torch.from_numpy(token_ids), torch.from_numpy(token_types), torch.tensor(lengths)),
        targets=[queued.target for queued in completed],
        rows=[queued.row for queued in queue],
        token_count=len(token_ids),
        truncated_count=sum(queued.row.encoded.is_truncated for queued in completed),
    )
