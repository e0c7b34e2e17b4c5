"""Parsers for plain text and JSON, and the types and field lookup that all parsers share."""

import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TextIO

from megatron_ext.utils.errors import MissingKeyError, UserError

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 100
RECORD_TOO_LARGE = f"the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters; split it"
NESTING_TOO_DEEP = f"the record is nested over the limit of {MAX_NESTING} levels; flatten it"
NOT_UTF8 = "the text is not UTF-8; save the file as UTF-8"


class JsonNumber(str):
    """A JSON number in its original spelling."""

    __slots__ = ()


# Control characters are allowed in strings.
_JSON_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, strict=False)
_JSON_SEPARATOR = re.compile(r"[\s\ufeff]*")  # Concatenated files keep their byte-order marks.
_READ_CHARACTERS = 1 << 20
_MAX_LISTED_NAMES = 12


class MalformedRecordError(Exception):
    """A malformed record. Parsers yield this error if recoverable, and raise it otherwise.

    Args:
        reason: The problem and its fix, without the path or final punctuation.
        line_number: The line to report if the exception is raised.
        error_class: The `UserError` subclass that `RecordReader` raises for this record.
    """

    def __init__(
        self, reason: str, line_number: int = 1, error_class: type[UserError] = UserError
    ) -> None:
        super().__init__(reason)
        self.line_number = line_number
        self.error_class = error_class


# The value of each key. A `str` is a line of JSON whose parsing is deferred, so that skipping a
# record is cheap.
Row = Sequence[Any] | str | MalformedRecordError
Rows = Iterator[tuple[int, Row]]  # pairs of a 1-based line number and a row
FieldPath = tuple[str, ...]  # field names, from the outermost object inwards
# Opens the file at its start. Parsers call it repeatedly, since compressed streams cannot seek.
FileOpener = Callable[[], TextIO]


def read_numbered_lines(file: TextIO) -> Iterator[tuple[int, str | MalformedRecordError]]:
    """Yield each line with its number. An oversized line yields an error and is not buffered."""
    lines = iter(partial(file.readline, MAX_RECORD_CHARACTERS + 2), "")
    for line_number, line in enumerate(lines, 1):
        if len(line) <= MAX_RECORD_CHARACTERS + 1:
            # Concatenated files keep their byte-order marks.
            yield line_number, line.lstrip("\ufeff")
            continue
        yield line_number, MalformedRecordError(RECORD_TOO_LARGE)
        while line and line[-1] != "\n":
            line = file.readline(MAX_RECORD_CHARACTERS)


def read_plain_text(open_file: FileOpener, keys: Sequence[str]) -> Rows:
    """Yield each line as a record, including blank lines. `keys` must be a single key."""
    advice = "if the file is a table, end its name in .tsv or .csv"
    if len(keys) > 1:
        reason = f"plain text has no fields for the keys {' and '.join(keys)}; {advice}"
        raise MalformedRecordError(reason, error_class=MissingKeyError)
    # Spreadsheets save tab-separated tables as .txt.
    cells = open_file().readline(4096).split("\t")
    if len(cells) > 1 and any(_is_same_name(cell, keys[0]) for cell in cells):
        raise MalformedRecordError(
            f"this line looks like a header, but plain text has none; {advice}"
        )
    for line_number, line in read_numbered_lines(open_file()):
        yield (
            line_number,
            line if isinstance(line, MalformedRecordError) else [line.removesuffix("\n")],
        )


def group_lines(lines: Rows) -> Rows:
    """Join the rows of `read_plain_text` into documents, which blank lines separate."""

    def is_blank(item: tuple[int, Row]) -> bool:
        return not isinstance(item[1], MalformedRecordError) and not item[1][0].strip()

    for is_separator, group in itertools.groupby(lines, is_blank):
        if not is_separator:
            yield _join_lines(group)


def _join_lines(lines: Rows) -> tuple[int, Row]:
    texts: list[str] = []
    first_line_number = 0
    character_count = 0
    for line_number, row in lines:
        first_line_number = first_line_number or line_number
        if isinstance(row, MalformedRecordError):
            return line_number, row
        character_count += len(row[0]) + 1
        if character_count > MAX_RECORD_CHARACTERS:
            return first_line_number, MalformedRecordError(f"{RECORD_TOO_LARGE} with blank lines")
        texts.append(row[0])
    return first_line_number, ["\n".join(texts)]


def read_json_records(open_file: FileOpener, keys: Sequence[str]) -> Rows:
    """Yield the records of JSON Lines, of a JSON array, or of consecutive multi-line objects."""
    if re.match(r"\s*(\[|\{\s*\n)", open_file().read(4096)):
        return _read_json_stream(open_file(), keys)
    return _read_json_lines(open_file())


def parse_json_line(line: str, keys: Sequence[str]) -> Sequence[Any] | MalformedRecordError:
    """Return the value of each of `keys` in `line`, which holds one JSON object."""
    try:
        return _select_fields(_JSON_DECODER.decode(line), keys)
    except json.JSONDecodeError as error:
        return MalformedRecordError(_describe_json_error(error))
    except RecursionError:
        return MalformedRecordError(NESTING_TOO_DEEP)


def _describe_json_error(error: json.JSONDecodeError) -> str:
    excerpt = error.doc[error.pos : error.pos + 30].partition("\n")[0]
    if not is_valid_unicode(excerpt):
        return NOT_UTF8
    location = repr(excerpt) if excerpt else "the end of the line"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {location})"


def _read_json_lines(file: TextIO) -> Rows:
    for line_number, line in read_numbered_lines(file):
        if isinstance(line, MalformedRecordError) or (line := line.strip()):
            yield line_number, line


def _read_json_stream(file: TextIO, keys: Sequence[str]) -> Rows:
    """Yield an array's items, or objects that span lines, without reading the entire file."""
    buffer = ""
    position = 0
    line_number = 1
    is_in_array = False
    while True:
        end = _JSON_SEPARATOR.match(buffer, position).end()  # type: ignore[union-attr]
        line_number += buffer.count("\n", position, end)
        position = end
        if position == len(buffer):
            buffer = file.read(_READ_CHARACTERS)
            position = 0
            if buffer:
                continue
            if is_in_array:
                raise MalformedRecordError(
                    "the JSON array never closes; the file is truncated", line_number
                )
            return
        if buffer[position] in (",]" if is_in_array else "["):
            is_in_array = buffer[position] != "]"
            position += 1
            continue
        try:
            record, end = _JSON_DECODER.raw_decode(buffer, position)
        except RecursionError:
            raise MalformedRecordError(NESTING_TOO_DEEP, line_number) from None
        except json.JSONDecodeError as error:
            # The record may be incomplete. Doubling the buffer keeps the total time linear.
            buffered_count = len(buffer) - position
            if buffered_count > MAX_RECORD_CHARACTERS:
                is_unterminated = error.msg.startswith("Unterminated")
                if is_unterminated or error.pos - position > MAX_RECORD_CHARACTERS:
                    raise MalformedRecordError(RECORD_TOO_LARGE, line_number) from None
            elif next_text := file.read(max(buffered_count, _READ_CHARACTERS)):
                buffer = buffer[position:] + next_text
                position = 0
                continue
            line_number += buffer.count("\n", position, error.pos)
            raise MalformedRecordError(_describe_json_error(error), line_number) from None
        if end - position > MAX_RECORD_CHARACTERS:
            yield line_number, MalformedRecordError(RECORD_TOO_LARGE)
        else:
            yield line_number, _select_fields(record, keys)
        line_number += buffer.count("\n", position, end)
        position = end


def _select_fields(record: Any, keys: Sequence[str]) -> Sequence[Any] | MalformedRecordError:
    if not isinstance(record, dict):
        return MalformedRecordError(f'expected a JSON object such as {{"{keys[0]}": "..."}}')
    containers: list[Any] = [record]
    for _ in range(MAX_NESTING):
        children = (item.values() if type(item) is dict else item for item in containers)
        containers = [item for items in children for item in items if type(item) in (dict, list)]
        if not containers:
            break
    else:
        return MalformedRecordError(NESTING_TOO_DEEP)
    if all(key in record for key in keys):
        return [record[key] for key in keys]
    try:
        return [get_field(record, path) for path in find_field_paths(record, keys)]
    except MalformedRecordError as error:
        return error


def normalize_name(name: str) -> str:
    """Return a form of `name` that ignores surrounding spaces, letter case and Unicode form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def is_valid_unicode(text: str) -> bool:
    """Return whether `text` has no surrogates, which result from bytes that are not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def find_name_indices(names: Sequence[str], keys: Sequence[str]) -> list[int]:
    """Return the index in `names` of each key: its exact match, or else its normalized match.

    Raises:
        MalformedRecordError: A key matches zero or multiple entries of `names`.
    """
    indices = []
    for key in keys:
        matches = [index for index, name in enumerate(names) if name == key] or [
            index for index, name in enumerate(names) if _is_same_name(name, key)
        ]
        if not matches:
            raise create_missing_key_error(keys, names)
        if len(matches) > 1:
            raise MalformedRecordError(
                f"{len(matches)} fields are named {key!r}; rename all but one"
            )
        indices += matches
    return indices


def find_field_paths(record: dict[str, Any], keys: Sequence[str]) -> list[FieldPath]:
    """Return the path in `record` of each key: a field's name, or nested names joined by dots."""
    paths = []
    for key in keys:
        if (path := _find_field_path(record, key)) is None:
            raise create_missing_key_error(keys, _iterate_field_names(record))
        paths.append(path)
    return paths


def get_field(record: Any, path: FieldPath) -> Any:
    """Return the value at `path` in `record`, or None if an enclosing object is null."""
    for name in path:
        record = None if record is None else record[name]
    return record


def create_missing_key_error(
    keys: Sequence[str], names: Iterable[str], extra_advice: str = ""
) -> MalformedRecordError:
    """Return the error for `keys` that are not all among the field `names`."""
    listed_names = [name[:40] for name in itertools.islice(names, _MAX_LISTED_NAMES)]
    if not all(map(is_valid_unicode, listed_names)):
        return MalformedRecordError(NOT_UTF8, error_class=MissingKeyError)
    expected = " and ".join(map(repr, keys))
    actual = ", ".join(map(repr, listed_names)) or "no fields"
    reason = f"expected {expected} but found {actual}; pass an existing key{extra_advice}"
    return MalformedRecordError(reason, error_class=MissingKeyError)


def _find_field_path(record: dict[str, Any], key: str) -> FieldPath | None:
    """Resolve `key`. A name that contains dots takes precedence over a nested field."""
    end = len(key)
    while end > 0:
        outer_key = key[:end]
        inner_key = key[end + 1 :]
        end = key.rfind(".", 0, end)
        if outer_key not in record and not any(_is_same_name(name, outer_key) for name in record):
            continue
        names = list(record)
        name = names[find_name_indices(names, [outer_key])[0]]
        if outer_key == key or record[name] is None:
            return (name,)
        if isinstance(record[name], dict) and (path := _find_field_path(record[name], inner_key)):
            return (name, *path)
    return None


def _iterate_field_names(record: dict[str, Any]) -> Iterator[str]:
    for name, value in record.items():
        if isinstance(value, dict) and value:
            yield from (f"{name}.{inner_name}" for inner_name in _iterate_field_names(value))
        else:
            yield name


def _is_same_name(name: str, key: str) -> bool:
    return normalize_name(name) == normalize_name(key)
