"""The reader for users' record files: JSON Lines, JSON, CSV, TSV, Parquet and plain text."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from megatron_ext.data.readers import record_formats as formats
from megatron_ext.data.readers.record_formats import MalformedRecordError
from megatron_ext.data.readers.tables import read_table_records
from megatron_ext.utils.errors import MissingKeyError, UserError
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.storage import fingerprint_file

logger = get_logger(__name__)

_TEXT_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_DELIMITER_BY_EXTENSION = {".csv": ",", ".tsv": "\t"}
_DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    # Large corpora are often compressed with `zstd --long=31`.
    ".zst": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),
}
_JSON_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"')

# A command may read a file several times, with several readers, but logs each warning once.
_logged_warnings: set[tuple[tuple[str, int, int], str]] = set()


class Record(NamedTuple):
    """The selected fields of one record."""

    line: int  # the 1-based number of its first line, or of its row in Parquet
    values: tuple[Any, ...]  # one for each key: text, with "" for a null, except for a raw key


def has_record_extension(path: Path) -> bool:
    """Return whether the extension of `path` identifies a record format."""
    return path.suffix.lower() == ".parquet" or get_format_extension(path) in _TEXT_EXTENSIONS


def is_table(path: Path, input_format: str | None) -> bool:
    """Return whether `RecordReader` parses `path` as CSV or TSV."""
    return _resolve_extension(path, input_format) in _DELIMITER_BY_EXTENSION


class RecordReader:
    """Streams the selected fields of a file's records in order, including empty values.

    Each iteration opens the file again.

    Args:
        path: The record file.
        keys: Field names, dotted paths to nested fields, or 1-based column numbers.
        skip_bad: The value of --skip-bad-records, or None for a command without that flag.
        input_format: The format, such as "txt", if the extension of `path` identifies none.
        sentence_per_line: Whether blank lines, rather than line breaks, delimit plain-text records.
        raw_keys: The keys whose values are not converted to text, and so may be lists or None.

    Attributes:
        extension: The format, such as ".csv". None means JSON, if the content confirms it.
        skipped_count: The number of malformed records that the current iteration has skipped.
    """

    def __init__(
        self,
        path: Path,
        keys: Sequence[str],
        *,
        skip_bad: bool | None = None,
        input_format: str | None = None,
        sentence_per_line: bool = False,
        raw_keys: Collection[str] = (),
    ) -> None:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Pass the path of a record file.")
        self.path = path
        self.keys = keys
        self.raw_keys = raw_keys
        self.skip_bad = skip_bad
        self.extension = _resolve_extension(path, input_format)
        self.skipped_count = 0
        self._sentence_per_line = sentence_per_line
        self._raw_file: BinaryIO | None = None
        self._seen_warnings: set[str] = set()

    @property
    def bytes_read(self) -> int:
        """The byte offset in the raw, possibly compressed file, for progress reporting."""
        if self._raw_file is None:
            return 0
        return self.path.stat().st_size if self._raw_file.closed else self._raw_file.tell()

    def has_keys(self) -> bool:
        """Return whether the first record has all `keys`. Other errors propagate."""
        with suppress(MissingKeyError):
            next(iter(self), None)
            return True
        return False

    def __iter__(self) -> Iterator[Record]:
        self.skipped_count = 0
        for line_number, row in self.iterate_raw_rows():
            if values := self.parse_or_reject(line_number, row):
                yield Record(line_number, values)

    def iterate_raw_rows(self) -> formats.Rows:
        """Yield each record's line number and raw row, for callers that parse a subset."""
        try:
            with ExitStack() as open_files:
                for line_number, row in self._read_rows(open_files):
                    if isinstance(row, MalformedRecordError):
                        self._skip_or_raise(line_number, row)
                    else:
                        yield line_number, row
        except MalformedRecordError as error:
            raise error.error_class(f"{self.path}, line {error.line_number}: {error}.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(
                f"Cannot read {self.path}: {error}. Check or replace the file."
            ) from None

    def parse_row(self, row: formats.Row) -> tuple[str, ...] | MalformedRecordError:
        """Return the text of each key in a raw `row`, or the reason why it is malformed."""
        row = formats.parse_json_line(row, self.keys) if isinstance(row, str) else row
        return row if isinstance(row, MalformedRecordError) else self._convert_to_text(row)

    def parse_or_reject(self, line_number: int, row: formats.Row) -> tuple[str, ...]:
        """Parse a raw `row`. If it is malformed, raise `UserError`, or return () if `skip_bad`."""
        if isinstance(values := self.parse_row(row), MalformedRecordError):
            self._skip_or_raise(line_number, values)
            return ()
        return values

    def reject_record(self, line_number: int, reason: str) -> None:
        """Raise `UserError` for a record that the caller cannot use, or count it if `skip_bad`."""
        self._skip_or_raise(line_number, MalformedRecordError(reason.rstrip(".")))

    def _skip_or_raise(self, line_number: int, error: MalformedRecordError) -> None:
        if not self.skip_bad:
            advice = "" if self.skip_bad is None else " --skip-bad-records skips such records."
            raise error.error_class(f"{self.path}, line {line_number}: {error}.{advice}")
        self.skipped_count += 1

    def _warn_once(self, line_number: int, message: str) -> None:
        if message in self._seen_warnings:
            return
        self._seen_warnings.add(message)
        if (warning := (fingerprint_file(self.path), message)) not in _logged_warnings:
            _logged_warnings.add(warning)
            logger.warning(f"{self.path}, line {line_number}: {message}.")

    def _read_rows(self, open_files: ExitStack) -> formats.Rows:
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower())

        def open_binary() -> BinaryIO:
            self._raw_file = open_files.enter_context(self.path.open("rb"))
            return self._raw_file

        def open_text() -> TextIO:
            stream = decompress(open_binary()) if decompress else open_binary()
            # Invalid bytes are rejected later, where the error can name their record.
            file = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
            return open_files.enter_context(file)

        if self.extension == ".parquet":
            return _read_parquet_rows(open_binary(), self.keys)
        if self.extension is None:
            _check_is_json(self.path, open_text().read(4096))
        if "\0" in open_text().read(8):
            raise MalformedRecordError(
                f"{formats.NOT_UTF8} or, if it is compressed, end its name in "
                f"{', '.join(_DECOMPRESSORS)}"
            )
        return self._parse_text(open_text)

    def _parse_text(self, open_text: formats.FileOpener) -> formats.Rows:
        """Return the rows of a text file. A subclass may add a format."""
        if delimiter := _DELIMITER_BY_EXTENSION.get(self.extension or ""):
            return read_table_records(open_text, self.keys, delimiter, self._warn_once)
        if self.extension == ".txt":
            lines = formats.read_plain_text(open_text, self.keys)
            return formats.group_lines(lines) if self._sentence_per_line else lines
        return formats.read_json_records(open_text, self.keys)

    def _convert_to_text(self, row: Sequence[Any]) -> tuple[str, ...] | MalformedRecordError:
        if not self.raw_keys:  # Most rows have only valid text, which needs no conversion.
            for value in row:
                if type(value) is not str or len(value) > formats.MAX_RECORD_CHARACTERS:
                    break
                if not (value.isascii() or formats.is_valid_unicode(value)):
                    break
            else:
                return tuple(row)
        values: list[Any] = []
        for key, value in zip(self.keys, row, strict=True):
            if key in self.raw_keys:
                items = value if isinstance(value, list) else [value]
                if not formats.is_valid_unicode("".join(map(str, items))):
                    return MalformedRecordError(formats.NOT_UTF8)
                values.append(None if value != value else value)  # NaN is pandas' null
                continue
            if isinstance(value, dict) and value:
                example = f"{key}.{next(iter(value))}"
                return MalformedRecordError(
                    f"{key!r} holds a dict where text is expected; select a field in it, such as "
                    f"{example[:80]!r}"
                )
            if isinstance(value, list | dict | bytes):
                return MalformedRecordError(
                    f"{key!r} holds a {type(value).__name__} where text is expected"
                )
            text = "" if value is None or value != value else str(value)  # NaN is pandas' null
            if len(text) > formats.MAX_RECORD_CHARACTERS:
                return MalformedRecordError(formats.RECORD_TOO_LARGE)
            if not (text.isascii() or formats.is_valid_unicode(text)):
                return MalformedRecordError(formats.NOT_UTF8)
            values.append(text)
        return tuple(values)


def get_format_extension(path: Path) -> str:
    """Return the lower-case extension of `path`, ignoring a final compression extension."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _DECOMPRESSORS else name).suffix


def _resolve_extension(path: Path, input_format: str | None) -> str | None:
    if has_record_extension(path):
        return get_format_extension(path)
    return input_format and f".{input_format}"


def _check_is_json(path: Path, head: str) -> None:
    """Raise `UserError` unless `head` is the start of JSON, the only format detected by content.

    Args:
        path: The record file.
        head: The first characters of the file.
    """
    if _JSON_START.match(head) or (not head and "." not in path.name):
        return
    if head.startswith("<doc "):
        raise UserError(f"{path} is in WikiExtractor's <doc> format. Extract it with --json.")
    raise UserError(
        f"Cannot determine the format of {path}, which does not start as JSON in UTF-8. Use the "
        f"extension .parquet, or one of {', '.join(_TEXT_EXTENSIONS)} with or without "
        f"{', '.join(_DECOMPRESSORS)}. Preprocessing and pretraining also accept --input-format."
    )


def _read_parquet_rows(file: BinaryIO, keys: Sequence[str]) -> formats.Rows:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"Reading {file.name} requires pyarrow: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        paths = formats.find_field_paths(_convert_schema_to_record(table.schema_arrow), keys)
        columns = list({path[0] for path in paths})
        batches = table.iter_batches(256, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for row_number, row in enumerate(rows, 1):
            yield row_number, [formats.get_field(row, path) for path in paths]
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise OSError(error) from None


def _convert_schema_to_record(fields: Any) -> dict[str, Any]:
    """Return an Arrow schema as a record: a dict for each struct, and "" for other fields."""
    from pyarrow.types import is_struct

    return {
        field.name: _convert_schema_to_record(field.type) if is_struct(field.type) else ""
        for field in fields
    }
