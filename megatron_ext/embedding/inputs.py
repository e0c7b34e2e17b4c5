"""Corpus inputs: record files, indexed datasets and Python sequences."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from megatron_ext.base.embedding_config import DumpConfig
from megatron_ext.data.indexed.dataset import IndexedCorpus
from megatron_ext.data.indexed.outputs import (
    find_parts,
    get_tokenizer_directory,
    list_part_counts,
    read_manifest,
)
from megatron_ext.data.readers.record_formats import JsonNumber, parse_json_line
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.embedding.corpus import Corpus, CorpusInput, Entry, IntegerId, Text
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.utils.errors import UserError

_DOCUMENTS_PER_SCAN = 2**16  # documents whose chunk boundaries are computed at once


class TextDataset:
    """A Python sequence as a corpus input.

    Args:
        items: Strings, or mappings with a "text" key. A pandas object is read by position.
        id_key: The key of each item's id, if ids are stored.
    """

    def __init__(self, items: Any, id_key: str | None = None) -> None:
        if isinstance(items, str):
            raise UserError(
                "text_dataset must be a sequence of texts. Use embed_text for a single string."
            )
        self._items = items
        self._id_key = id_key

    def read_entries(self, row_ranges: Sequence[range]) -> Iterator[Entry]:
        # Indexing a pandas object directly would select by label instead of by position.
        items_by_position = getattr(self._items, "iloc", self._items)
        for rows in row_ranges:
            for index in range(rows.start, min(rows.stop, len(self._items))):
                item = items_by_position[index]
                fields = item if hasattr(item, "get") else {"text": item}
                text = fields.get("text")
                text_id = fields.get(self._id_key) if self._id_key else ""
                if not isinstance(text, str):
                    raise UserError(
                        f'Item {index} must be a string, or a dict with a string under "text".'
                    )
                if text_id is None:
                    raise UserError(
                        f"Item {index} has no {self._id_key!r} key. Pass a valid id_key."
                    )
                yield index, (str(text), _format_id(text_id))

    def parse_entry(self, entry: Entry) -> tuple[Text, str]:
        return entry[1]


class RecordFile:
    """A record file as a corpus input.

    Args:
        path: The path of the record file.
        text_keys: The fields or columns that are joined with spaces to form the text.
        id_key: The field or column of each record's id, if ids are stored.
    """

    def __init__(self, path: Path, text_keys: Sequence[str], id_key: str | None) -> None:
        self._reader = RecordReader(path, [*text_keys, id_key] if id_key else text_keys)
        self._text_key_count = len(text_keys)

    def read_entries(self, row_ranges: Sequence[range]) -> Iterator[Entry]:
        entries = self._reader.iterate_raw_rows()
        position = 0
        for rows in row_ranges:
            yield from islice(entries, rows.start - position, rows.stop - position)
            position = rows.stop

    def parse_entry(self, entry: Entry) -> tuple[Text, str]:
        line_number, row = entry
        row = parse_json_line(row, self._reader.keys) if isinstance(row, str) else row
        values = self._reader.parse_or_reject(line_number, row)
        text_id = "".join(values[self._text_key_count :])
        if "\0" in text_id:
            raise UserError(
                f"{self._reader.path}, line {line_number}: the id contains a null character, which "
                "HDF5 cannot store. Remove the character from the id."
            )
        if text_id:  # `values` has only text, and the row has the id's type
            text_id = _format_id(cast(Sequence[Any], row)[-1])
        return " ".join(filter(None, values[: self._text_key_count])), text_id


class IndexedChunks:
    """An indexed dataset as a corpus input, with each document split into chunks as in Retro.

    A chunk's id is the index of its document.

    Args:
        prefix: The path prefix of the dataset.
        chunk_length: Tokens per chunk. A document's last chunk may be shorter.
        dataset_tokenizer: The tokenizer that encoded the dataset.
        model_tokenizer: The model's tokenizer. If it differs, chunks are decoded to strings.
    """

    def __init__(
        self,
        prefix: Path,
        chunk_length: int,
        dataset_tokenizer: Tokenizer,
        model_tokenizer: Tokenizer,
    ) -> None:
        self._dataset = IndexedCorpus(prefix)
        self._dataset.check_index()
        self._dataset.check_vocabulary(dataset_tokenizer.vocab_size)
        self._chunk_length = chunk_length
        self._tokenizer = dataset_tokenizer
        self._needs_decoding = dataset_tokenizer.fingerprint != model_tokenizer.fingerprint

    def read_entries(self, row_ranges: Sequence[range]) -> Iterator[Entry]:
        dataset = self._dataset
        chunk_length = self._chunk_length
        first_sentences = np.asarray(dataset.first_sentences)
        first_chunk = 0
        for first_document in range(0, dataset.documents, _DOCUMENTS_PER_SCAN):
            token_offsets = dataset.get_sentence_starts(
                first_sentences[first_document : first_document + _DOCUMENTS_PER_SCAN + 1]
            )
            chunk_counts = -(-np.diff(token_offsets) // chunk_length)
            chunk_offsets = first_chunk + np.append(0, chunk_counts).cumsum()
            for rows in row_ranges:
                for chunk in range(max(rows.start, first_chunk), min(rows.stop, chunk_offsets[-1])):
                    index = int(chunk_offsets.searchsorted(chunk, "right")) - 1
                    start = token_offsets[index] + (chunk - chunk_offsets[index]) * chunk_length
                    stop = min(start + chunk_length, token_offsets[index + 1])
                    token_bytes = dataset.read_tokens(start, stop).tobytes()
                    yield chunk, (first_document + index, token_bytes.hex())
            first_chunk = chunk_offsets[-1]

    def parse_entry(self, entry: Entry) -> tuple[Text, str]:
        document_index, hex_tokens = entry[1]
        ids = np.frombuffer(bytes.fromhex(hex_tokens), self._dataset.tokens.dtype)
        self._dataset.check_ids(ids, self._tokenizer.vocab_size)
        text_ids = [i for i in ids.tolist() if i not in self._tokenizer.control_ids]
        text = self._tokenizer.decode(text_ids) if self._needs_decoding else text_ids
        return text, IntegerId(document_index)


def _format_id(value: Any) -> str:
    if isinstance(value, JsonNumber):
        return IntegerId(value) if value.removeprefix("-").isdecimal() else str(value)
    is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return IntegerId(value) if is_integer else str(value)


def find_inputs(config: DumpConfig) -> list[RecordFile | Path]:
    """Resolve --input to record files and the prefixes of indexed datasets.

    Each file's first record is parsed, so a wrong path or key is reported before a model loads.
    """
    inputs: list[RecordFile | Path] = []
    empty_file_count = 0
    list_cached_part_counts = cache(list_part_counts)
    for path in config.input:
        is_indexed = path.suffix in (".bin", ".idx")
        prefix = path.with_suffix("") if is_indexed else path
        may_be_prefix = is_indexed or not path.exists()
        if may_be_prefix and (parts := find_parts(prefix, list_cached_part_counts)):
            inputs += parts
            continue
        file = RecordFile(path, config.json_keys, config.id_key)
        inputs.append(file)
        first_records = [file.parse_entry(entry) for entry in file.read_entries([range(1)])]
        empty_file_count += not first_records
    if empty_file_count == len(inputs):
        raise UserError(f"--input {config.input[0]} holds no records.")
    if config.id_key and any(isinstance(item, Path) for item in inputs):
        raise UserError(
            "--id-key does not apply to an indexed dataset, whose ids are its document indices. "
            "Remove --id-key."
        )
    return inputs


def open_corpus(
    inputs: Sequence[RecordFile | Path], config: DumpConfig, model_tokenizer: Tokenizer
) -> Corpus:
    """Combine the result of `find_inputs` into a corpus for a model with `model_tokenizer`."""
    corpus_inputs: list[CorpusInput] = []
    # `input_flags` is hashed into every block's records digest, so its format must not change.
    input_flags = f"--json-keys {' '.join(config.json_keys)}"
    if config.id_key:
        input_flags += f" --id-key {config.id_key}"
    for item in inputs:
        if isinstance(item, RecordFile):
            corpus_inputs.append(item)
            continue
        name = config.chunk_tokenizer or (read_manifest(item) and get_tokenizer_directory(item))
        is_stored = not config.chunk_tokenizer
        tokenizer = Tokenizer.open(name, is_stored) if name else model_tokenizer
        corpus_inputs.append(IndexedChunks(item, config.chunk_length, tokenizer, model_tokenizer))
        chunk_flags = f" --chunk-length {config.chunk_length} (tokenizer {tokenizer.fingerprint})"
        if chunk_flags not in input_flags:
            input_flags += chunk_flags
    has_ids = bool(config.id_key) or all(isinstance(item, Path) for item in inputs)
    return Corpus(corpus_inputs, input_flags, has_ids)
