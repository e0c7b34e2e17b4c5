"""The schemas of the JSON files that preprocessing stores, and the digests that identify caches.

Stored keys appear here as strings, and digests hash values by position, so renaming a Python name
changes no file. The `.bin` and `.idx` are specified in `dataset.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from megatron_ext.base.data_config import PreprocessConfig, TextConfig, TokenizerConfig
from megatron_ext.data.readers.records import is_table
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.wordpiece import TRAINER_VERSION
from megatron_ext.utils.storage import compute_digest, fingerprint_file

FORMAT_VERSION = 2  # Increment to invalidate caches when the preprocessed output changes.
MANIFEST_FORMAT = 2  # Format 1 has no "format" key, and no checksums.
_TABLE_PARSER_VERSION = 2  # Increment to invalidate only the caches of CSV and TSV input.


@dataclass(frozen=True)
class Manifest:
    """The contents of `PREFIX.manifest`, which records how a dataset was preprocessed."""

    job_digest: str  # from `compute_job_digest`
    tokenizer_fingerprint: str
    file_sizes: list[int]  # the sizes of the .bin and the .idx, in bytes
    tokenizer_hashes: dict[str, str]  # the SHA-256 of each file in `PREFIX.tokenizer`
    format_version: int = MANIFEST_FORMAT

    def to_json(self) -> dict[str, Any]:
        return {
            "format": self.format_version,
            "job": self.job_digest,
            "tokenizer": self.tokenizer_fingerprint,
            "bytes": self.file_sizes,
            "tokenizer_files": self.tokenizer_hashes,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            job_digest=stored["job"],
            tokenizer_fingerprint=stored["tokenizer"],
            file_sizes=stored["bytes"],
            tokenizer_hashes=stored.get("tokenizer_files", {}),
            format_version=stored.get("format", 1),
        )


@dataclass
class InputCounts:
    """Statistics of the preprocessed records of one input file, summed over --json-keys."""

    document_count: int = 0
    empty_document_count: int = 0
    sentence_count: int = 0
    token_count: int = 0
    unknown_token_count: int = 0
    malformed_record_count: int = 0
    bytes_read: int = 0

    def add_document_counts(self, other: InputCounts) -> None:
        """Add the document, sentence and token counts of `other`."""
        self.document_count += other.document_count
        self.empty_document_count += other.empty_document_count
        self.sentence_count += other.sentence_count
        self.token_count += other.token_count
        self.unknown_token_count += other.unknown_token_count

    def to_json(self) -> dict[str, int]:
        return {
            "documents": self.document_count,
            "empty": self.empty_document_count,
            "sentences": self.sentence_count,
            "tokens": self.token_count,
            "unknown": self.unknown_token_count,
            "malformed": self.malformed_record_count,
            "bytes": self.bytes_read,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, int]) -> Self:
        """Deserialize `stored`, which may be empty for a file that belongs to another part."""
        return cls(
            document_count=stored.get("documents", 0),
            empty_document_count=stored.get("empty", 0),
            sentence_count=stored.get("sentences", 0),
            token_count=stored.get("tokens", 0),
            unknown_token_count=stored.get("unknown", 0),
            malformed_record_count=stored.get("malformed", 0),
            bytes_read=stored.get("bytes", 0),
        )


@dataclass
class PreprocessProgress:
    """The contents of `progress.json`, from which an interrupted job resumes."""

    job_digest: str
    file_index: int  # the index of the current input file
    record_count: int  # the number of processed records in the current input file
    input_counts: list[InputCounts]  # the statistics of each input file up to `file_index`
    file_sizes: list[int]  # the valid length of each temporary file, in bytes
    checksums: list[int] | None  # the CRC-32 of those bytes; release 0.1.0 stored none

    def to_json(self) -> dict[str, Any]:
        stored = {
            "job": self.job_digest,
            "file": self.file_index,
            "records": self.record_count,
            "tallies": [counts.to_json() for counts in self.input_counts],
            "bytes": self.file_sizes,
            "crc32": self.checksums,
        }
        return stored | {"digest": compute_digest(stored)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Deserialize `stored`, and raise `ValueError` if it does not match its digest."""
        content = {key: value for key, value in stored.items() if key != "digest"}
        if "digest" in stored and stored["digest"] != compute_digest(content):
            raise ValueError("The progress does not match its digest.")
        return cls(
            job_digest=stored["job"],
            file_index=stored["file"],
            record_count=stored["records"],
            input_counts=[InputCounts.from_json(counts) for counts in stored["tallies"]],
            file_sizes=stored["bytes"],
            checksums=stored.get("crc32"),
        )


def compute_job_digest(config: PreprocessConfig, tokenizer: Tokenizer) -> str:
    """Hash everything that the preprocessed output depends on. All parts share the digest."""
    return compute_digest(
        FORMAT_VERSION,
        [fingerprint_file(path) for path in config.input],
        (config.json_keys, config.lang, config.lang_key, config.skip_bad_records),
        (config.split_sentences, config.append_eod),
        tokenizer.encoding_fingerprint,
        *_list_reader_options(config.input, config),
    )


def get_vocabulary_cache_name(
    paths: Sequence[Path], text_config: TextConfig, tokenizer_config: TokenizerConfig
) -> str:
    """Return the name of the cache directory for a vocabulary that is trained on `paths`."""
    digest = compute_digest(
        FORMAT_VERSION,
        [fingerprint_file(path) for path in paths],
        (
            tokenizer_config.vocab_size,
            tokenizer_config.tokenizer_type,
            text_config.json_keys,
            text_config.skip_bad_records,
        ),
        *_list_reader_options(paths, text_config),
    )
    return f"vocabulary-{TRAINER_VERSION}-{digest}"


def _list_reader_options(paths: Sequence[Path], config: TextConfig) -> list[str]:
    """Return the options that change the records of `paths`. Defaults add nothing to a digest."""
    options = []
    if config.sentence_per_line:
        options.append("--sentence-per-line")
    if config.input_format:
        options.append(f"--input-format={config.input_format}")
    if any(is_table(path, config.input_format) for path in paths):
        options.append(f"table-parser={_TABLE_PARSER_VERSION}")
    return options
