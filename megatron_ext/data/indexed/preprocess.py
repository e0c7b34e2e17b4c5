"""Streaming, resumable conversion of record files to `.bin` and `.idx`, optionally in parts."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from megatron_ext.base.data_config import PreprocessConfig, TextConfig, TokenizerConfig
from megatron_ext.data.indexed.dataset import choose_token_dtype
from megatron_ext.data.indexed.encoding import (
    BatchEncoder,
    RecordBatch,
    WorkerLostError,
    encode_in_order,
)
from megatron_ext.data.indexed.outputs import IndexedDatasetWriter, get_part_prefix, is_up_to_date
from megatron_ext.data.indexed.sentences import parse_language_code
from megatron_ext.data.indexed.stored_formats import InputCounts, compute_job_digest
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import WARNING_FRACTION, check_unknown_tokens
from megatron_ext.tokenization.wordpiece import train_wordpiece
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.locks import get_lock_path, hold_lock, lock_shared_path
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.outputs import report_output_errors
from megatron_ext.utils.progress import track_progress
from megatron_ext.utils.storage import append_suffix

logger = get_logger(__name__)

BATCH_CHARACTERS = 200_000
SAVE_INTERVAL_SECONDS = 2.0
_RECORD_OVERHEAD_CHARACTERS = 20  # bounds the size of a batch of empty records
_SAMPLED_BLOCK_COUNT = 128
_SAMPLED_BLOCK_TOKENS = 256


def check_inputs(paths: Sequence[Path], config: TextConfig) -> None:
    """Read the first record of each of `paths`, so that a wrong path or key fails immediately."""
    _parse_language(config.lang, "--lang")
    for path in paths:
        next(iter(_create_reader(path, config)), None)


def train_tokenizer(
    paths: Sequence[Path], text_config: TextConfig, config: TokenizerConfig
) -> Tokenizer:
    """Train a WordPiece tokenizer.

    Args:
        paths: The record files to train on.
        text_config: The keys and the format of the record files.
        config: The vocabulary size and the casing.
    """
    if config.vocab_size is None:
        raise UserError(
            "No tokenizer is specified. Pass --tokenizer-model or --vocab-file, "
            "or train a tokenizer on record files with --vocab-size."
        )
    logger.info(f"Training a WordPiece vocabulary of up to {config.vocab_size:,} tokens")
    records = (record for path in paths for record in _create_reader(path, text_config))
    # The trainer samples every n-th text. Joining the keys ensures that every key is sampled.
    texts = ("\n".join(record.values[: len(text_config.json_keys)]) for record in records)
    lowercase = config.tokenizer_type == "BertWordPieceLowerCase"
    backend = train_wordpiece(texts, config.vocab_size, lowercase)
    return Tokenizer(backend, parses_special_tokens=config.parse_special_tokens)


def list_output_prefixes(config: PreprocessConfig) -> list[Path]:
    """Return the output prefix of each of --json-keys, as --data-path accepts it."""
    level = "sentence" if config.split_sentences else "document"
    return [append_suffix(config.output_prefix, f"_{key}_{level}") for key in config.json_keys]


def preprocess_records(
    config: PreprocessConfig, tokenizer: Tokenizer, is_cache: bool = False
) -> bool:
    """Write the indexed datasets that `config` describes, resuming any interrupted run.

    Args:
        config: The inputs, the output prefix and the settings.
        tokenizer: The tokenizer.
        is_cache: Whether jobs share the output. If so, this waits for another job that writes it
            instead of raising, and does not read a large existing output to verify it.

    Returns:
        False if the outputs were already up to date.
    """
    job_digest = compute_job_digest(config, tokenizer)
    prefixes = [
        get_part_prefix(prefix, config.part_index or 0, config.num_parts)
        for prefix in list_output_prefixes(config)
    ]

    def is_complete() -> bool:
        return all(is_up_to_date(path, job_digest, tokenizer, not is_cache) for path in prefixes)

    if is_complete():
        return False
    encoder = BatchEncoder(
        tokenizer,
        key_count=len(prefixes),
        splits_sentences=config.split_sentences,
        end_ids=_get_document_end_ids(config, tokenizer),
        sentence_per_line=config.sentence_per_line,
    )
    with (lock_shared_path if is_cache else _lock_output)(prefixes[0]):
        if is_cache and is_complete():
            return False
        writer = IndexedDatasetWriter(prefixes, job_digest)
        try:
            _encode_inputs(writer, encoder, config)
            _check_output(writer, config, tokenizer)
        except UserError as error:
            if not isinstance(error, WorkerLostError):
                writer.remove_temporary_files()
            raise
        writer.finalize_files(tokenizer)
    return True


@contextmanager
def _lock_output(prefix: Path) -> Iterator[None]:
    with report_output_errors(prefix, "--output-prefix"):
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with hold_lock(get_lock_path(prefix)):
            yield


def _get_document_end_ids(config: PreprocessConfig, tokenizer: Tokenizer) -> list[int]:
    if not config.append_eod:
        return []
    end_id = tokenizer.sep_id if tokenizer.eos_id is None else tokenizer.eos_id
    if end_id is None:
        raise UserError("--append-eod needs a tokenizer with an eos_token or a sep_token.")
    return [end_id]


def _encode_inputs(
    writer: IndexedDatasetWriter, encoder: BatchEncoder, config: PreprocessConfig
) -> None:
    """Append this part's remaining records to `writer`, saving the progress periodically."""
    progress = writer.progress
    # Byte offsets refer to the concatenation of all input files.
    file_offsets = [0, *itertools.accumulate(path.stat().st_size for path in config.input)]
    part_index = config.part_index or 0
    part_bytes = range(
        file_offsets[-1] * part_index // config.num_parts,
        file_offsets[-1] * (part_index + 1) // config.num_parts,
    )
    offset = part_bytes.start
    if progress.input_counts:
        path = config.input[progress.file_index]
        logger.info(f"Resuming after record {progress.record_count:,} of {path}")
        resume_offset = file_offsets[progress.file_index] + progress.input_counts[-1].bytes_read
        offset = max(offset, resume_offset)
    batches = _iterate_batches(
        config, file_offsets, part_bytes, progress.file_index, progress.record_count
    )
    last_save_time = time.monotonic()
    with (
        track_progress("Tokenizing", (part_bytes.stop - offset) / 1e6, "MB") as advance_progress,
        closing(encode_in_order(encoder, batches, config.workers)) as results,
    ):
        for batch, encoded in results:
            counts = writer.append_batch(encoded.chunks, batch.file_index, batch.record_count)
            counts.add_document_counts(encoded.counts)
            counts.malformed_record_count = batch.malformed_record_count
            counts.bytes_read = batch.bytes_read
            previous_offset = offset
            offset = file_offsets[batch.file_index] + batch.bytes_read
            advance_progress((offset - previous_offset) / 1e6)
            if time.monotonic() - last_save_time >= SAVE_INTERVAL_SECONDS:
                writer.save_progress()
                last_save_time = time.monotonic()


def _iterate_batches(
    config: PreprocessConfig,
    file_offsets: list[int],
    part_bytes: range,
    resume_file_index: int,
    resume_record_index: int,
) -> Iterator[RecordBatch]:
    """Yield this part's records, starting at `resume_record_index` of file `resume_file_index`.

    Where `part_bytes` covers a fraction of a file, the part gets that fraction of its records. The
    parts therefore concatenate to the entire corpus, in order.
    """
    default_language = _parse_language(config.lang, "--lang")
    for file_index in range(resume_file_index, len(config.input)):
        file_start, file_stop = file_offsets[file_index : file_index + 2]
        if file_stop <= part_bytes.start or file_start >= part_bytes.stop:
            continue
        reader = _create_reader(config.input[file_index], config)
        start_index = 0
        stop_index = None
        if file_start < part_bytes.start or file_stop > part_bytes.stop:
            record_count = sum(1 for _ in reader)
            file_size = file_stop - file_start
            start_index = record_count * max(part_bytes.start - file_start, 0) // file_size
            if file_stop > part_bytes.stop:
                stop_index = record_count * (part_bytes.stop - file_start) // file_size
        records = itertools.islice(reader, stop_index)
        _skip_items(records, start_index)
        earlier_parts_malformed_count = reader.skipped_count
        record_index = start_index
        if file_index == resume_file_index:
            record_index = max(start_index, resume_record_index)
        _skip_items(records, record_index - start_index)
        is_exhausted = False
        while not is_exhausted:
            languages = []
            rows = []
            character_count = 0
            for line_number, values in records:
                language = default_language
                if config.lang_key and (name := values[-1].strip()):
                    language = _parse_language(name, f"{reader.path}, line {line_number}:")
                languages.append(language)
                rows.append(values)
                character_count += sum(map(len, values)) + _RECORD_OVERHEAD_CHARACTERS
                if character_count >= BATCH_CHARACTERS:
                    break
            else:
                is_exhausted = True
            record_index += len(rows)
            malformed_count = reader.skipped_count - earlier_parts_malformed_count
            yield RecordBatch(
                file_index, record_index, reader.bytes_read, malformed_count, languages, rows
            )


def _skip_items(items: Iterator[object], count: int) -> None:
    next(itertools.islice(items, count, count), None)


def _create_reader(path: Path, config: TextConfig) -> RecordReader:
    keys = [*config.json_keys, config.lang_key] if config.lang_key else config.json_keys
    return RecordReader(
        path,
        keys,
        skip_bad=config.skip_bad_records,
        input_format=config.input_format,
        sentence_per_line=config.sentence_per_line,
    )


def _parse_language(name: str, error_context: str) -> str:
    if code := parse_language_code(name):
        return code
    raise UserError(
        f"{error_context} {name[:40]!r} is not a known language. Use a code such as en or zh."
    )


def _check_output(
    writer: IndexedDatasetWriter, config: PreprocessConfig, tokenizer: Tokenizer
) -> None:
    """Log each input's statistics, and raise `UserError` if the output is unusable."""
    input_counts = writer.progress.input_counts
    for path, counts in zip(config.input, input_counts, strict=False):
        if counts.bytes_read:  # Otherwise the file belongs to another part.
            _log_input_counts(path, counts)
    _suggest_sentence_per_line(config, input_counts)
    if config.num_parts > 1:  # A single part may not be representative of the corpus.
        return
    _check_vocabulary_coverage(writer, config, tokenizer)
    if not any(counts.token_count for counts in input_counts):
        keys = " ".join(config.json_keys)
        raise UserError(f"{config.input[0]} has no text under --json-keys {keys}.")


def _log_input_counts(path: Path, counts: InputCounts) -> None:
    unknown_fraction = counts.unknown_token_count / max(counts.token_count, 1)
    logger.info(
        f"{path}: {counts.document_count:,} documents, {counts.sentence_count:,} sentences, "
        f"{counts.token_count:,} tokens, {unknown_fraction:.2%} unknown; skipped "
        f"{counts.empty_document_count:,} empty and {counts.malformed_record_count:,} malformed"
    )
    if unknown_fraction > WARNING_FRACTION:
        logger.warning(
            f"more than {WARNING_FRACTION:.0%} of the tokens of {path} are the unknown token. "
            "Use another tokenizer, or train a tokenizer with --vocab-size."
        )


def _suggest_sentence_per_line(config: PreprocessConfig, input_counts: list[InputCounts]) -> None:
    """Warn about plain text in BERT's format: one sentence per line, and some blank lines."""
    if config.sentence_per_line or not config.split_sentences:
        return
    for path, counts in zip(config.input, input_counts, strict=False):
        has_single_sentences = counts.sentence_count < 1.2 * counts.document_count
        if (
            counts.empty_document_count > 1
            and has_single_sentences
            and _create_reader(path, config).extension == ".txt"
        ):
            logger.warning(
                f"each line of {path} became a document. If its lines are sentences and "
                "blank lines separate its documents, add --sentence-per-line."
            )
            return


def _check_vocabulary_coverage(
    writer: IndexedDatasetWriter, config: PreprocessConfig, tokenizer: Tokenizer
) -> None:
    dtype = choose_token_dtype(tokenizer.vocab_size)
    input_name = f"{config.input[0]}{', ...' if len(config.input) > 1 else ''}"
    for key, path in zip(config.json_keys, writer.get_token_paths(), strict=True):
        token_count = path.stat().st_size // dtype.itemsize
        stride = max(_SAMPLED_BLOCK_TOKENS, token_count // _SAMPLED_BLOCK_COUNT)
        blocks = [
            np.fromfile(path, dtype, _SAMPLED_BLOCK_TOKENS, offset=start * dtype.itemsize)
            for start in range(0, token_count, stride)
        ]
        check_unknown_tokens(blocks, tokenizer, f"{input_name} (key {key})", warn=None)
