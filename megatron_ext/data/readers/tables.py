"""The parser for CSV and TSV."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TextIO

from megatron_ext.data.readers import record_formats as formats
from megatron_ext.data.readers.record_formats import (
    FileOpener,
    MalformedRecordError,
    Rows,
    normalize_name,
)
from megatron_ext.data.readers.table_dialects import (
    DELIMITERS,
    SINGLE_COLUMN_DELIMITER,
    detect_delimiter,
    find_header,
    has_literal_quotes,
    split_line,
)

MAX_TITLE_LINES = 50
_MAX_HEAD_CHARACTERS = 1_000_000
# A normalized cell that could be a column name: empty, or short and not starting with a digit.
_COLUMN_NAME = re.compile(r"(?!\d)[\w .:/()#%-]{0,40}")


def read_table_records(
    open_file: FileOpener,
    keys: Sequence[str],
    default_delimiter: str,
    warn: Callable[[int, str], None],
) -> Rows:
    """Yield the cells that `keys` select in each record.

    Title lines, blank rows and the later headers of concatenated files are skipped. Such a header
    may have other columns, in another order, and applies to the rows below it.

    Args:
        open_file: Opens the file at its start.
        keys: Column names, or 1-based column numbers for a table without a header.
        default_delimiter: The delimiter that the file extension implies.
        warn: Receives the line number and a description of each skipped or ambiguous row.
    """
    csv.field_size_limit(formats.MAX_RECORD_CHARACTERS)
    skipped_count, head = _read_head(open_file())
    if not head:
        return
    has_header = not all(key.isdecimal() and int(key) > 0 for key in keys)
    line_number = skipped_count + 1
    try:
        if has_header:
            title_count, delimiter = find_header(head, keys, default_delimiter)
            skipped_count += title_count
        else:
            delimiter = detect_delimiter(head, default_delimiter)
        is_unquoted = delimiter == "\t" and has_literal_quotes(
            _read_lines(open_file(), skipped_count)
        )
        reader = csv.reader(
            _read_lines(open_file(), skipped_count),
            delimiter=delimiter,
            quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
            skipinitialspace=delimiter not in ("\t", SINGLE_COLUMN_DELIMITER),
            strict=True,
        )
        line_number = skipped_count + 1
        columns = None
        blank_line_number = None
        for row in reader:
            last_line_number = skipped_count + reader.line_num
            is_next_line = last_line_number == line_number and not blank_line_number
            if is_next_line and columns and columns.is_plain_record(row):
                yield line_number, [row[index] for index in columns.indices]
                line_number += 1
                continue
            known_names = columns.find_known_names(row) if columns and has_header else ()
            is_header = has_header and (columns is None or len(known_names) > 1)
            if columns is None:
                columns = _Columns(row, keys, has_header, line_number)
            elif is_header:
                columns = _Columns(row, keys, has_header, line_number)
                warn(line_number, "skipping a repeated header, which applies to the rows below it")
            if is_header:
                pass
            elif not any(map(str.strip, row)) and (row != [""] or columns.count > 1):
                # In a table of one column, `""` is an empty record instead.
                blank_line_number = blank_line_number or line_number
            else:
                if blank_line_number:  # Trailing blank rows shift no record, so need no warning.
                    message = "skipping this blank row and any later ones; they produce no output"
                    warn(blank_line_number, message)
                    blank_line_number = None
                is_irregular = last_line_number > line_number or len(row) < columns.count
                if is_irregular and _may_have_stray_quote(row, delimiter, columns.count):
                    warn(
                        line_number,
                        "a quoted cell contains text that looks like further cells or rows, and is "
                        "read as one cell. If its opening quote is part of the text, quote that "
                        "cell and double the quote",
                    )
                if known_names and not columns.keys.isdisjoint(known_names):
                    warn(
                        line_number,
                        "this row looks like a header, but is read as a record. If the file "
                        "concatenates several tables, use the same header for each table",
                    )
                yield line_number, columns.select_cells(row, delimiter)
            line_number = last_line_number + 1
    except csv.Error as error:
        reason = f"{error}; close each quoted cell, and double the quotes inside it"
        raise MalformedRecordError(reason, line_number) from None


class _Columns:
    """The columns of a table, as defined by its header, or by its first record if headerless."""

    def __init__(
        self, row: list[str], keys: Sequence[str], is_header: bool, line_number: int
    ) -> None:
        self.count = len(row)
        self._names = set(map(normalize_name, row)) - {""} if is_header else set()
        self.keys = set(map(normalize_name, keys))
        if is_header:
            try:
                self.indices = formats.find_name_indices(row, keys)
            except MalformedRecordError as error:
                raise MalformedRecordError(str(error), line_number, error.error_class) from None
        else:
            self.indices = [int(key) - 1 for key in keys]
        self._min_count = max(self.indices) + 1
        if self._min_count > self.count:
            reason = f"there is no column {self._min_count}, only {self.count}"
            raise MalformedRecordError(reason, line_number)
        # Longer text in a key's column rules out a header, so most rows need no further check.
        self._max_name_length = max(40, 2 * sum(map(len, row)))

    def is_plain_record(self, row: list[str]) -> bool:
        """Return True if `row` is complete, and can be neither blank nor a header.

        This is a fast test for the usual row. False means that `row` needs the other checks.
        """
        if len(row) != self.count:
            return False
        cell = row[self.indices[0]]
        if len(cell) > self._max_name_length:
            return not cell.isspace()
        return bool(cell.strip()) and self._names.isdisjoint(map(normalize_name, row))

    def select_cells(self, row: list[str], delimiter: str) -> list[str] | MalformedRecordError:
        """Return the cell of each key. `row` may omit trailing cells that no key selects."""
        if len(row) == 1 < self.count:
            for other_delimiter in DELIMITERS:
                cells = split_line(row[0].replace("\n", " "), other_delimiter)
                if len(self.find_known_names(cells)) > 1:
                    return MalformedRecordError(
                        f"this header has the delimiter {other_delimiter!r}, but the first has "
                        f"{delimiter!r}; pass the tables as separate files"
                    )
        if len(row) < self._min_count or any(map(str.strip, row[self.count :])):
            advice = f"quote cells that contain {delimiter!r}"
            if len(row) < self.count:
                advice = f"complete or delete the row {delimiter.join(row)[:30]!r}"
            return MalformedRecordError(
                f"expected {self.count} cells but found {len(row)}; {advice}"
            )
        return [row[index] for index in self.indices]

    def find_known_names(self, row: list[str]) -> set[str]:
        """Return the header's names in `row`, or an empty set if a cell is not a valid name.

        A row with two or more known names is a header. A row with one known name may be either a
        header or a record.
        """
        if len(row) >= self._min_count and len(row[self.indices[0]]) > self._max_name_length:
            return set()
        names = set(map(normalize_name, row))
        known_names = names & self._names
        if known_names and all(map(_COLUMN_NAME.fullmatch, names - known_names)):
            return known_names
        return set()


def _may_have_stray_quote(row: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether each line of `row` would be a valid row too, if its quotes were text."""
    if delimiter == SINGLE_COLUMN_DELIMITER or any('"' in cell for cell in row):
        return False
    lines = [line for line in delimiter.join(row).split("\n") if line.strip()]
    cell_counts = [line.count(delimiter) + 1 for line in lines]
    if cell_counts == [len(row)]:
        return False
    if delimiter == "\t":
        return all(min(2, column_count) <= count <= column_count for count in cell_counts)
    # Unlike tabs, other delimiters are common in prose, where a space follows them.
    is_prose = any(f"{delimiter} " in cell for cell in row)
    return not is_prose and all(count == column_count for count in cell_counts)


def _read_lines(file: TextIO, skipped_count: int = 0) -> Iterator[str]:
    for line_number, line in islice(formats.read_numbered_lines(file), skipped_count, None):
        if isinstance(line, MalformedRecordError):
            raise MalformedRecordError(formats.RECORD_TOO_LARGE, line_number)
        yield line


def _read_head(file: TextIO) -> tuple[int, list[str]]:
    """Return the number of leading blank lines, and the following lines that may be the header."""
    head: list[str] = []
    blank_count = 0
    character_count = 0
    for line in _read_lines(file):
        if not head and not line.strip():
            blank_count += 1
            continue
        head.append(line)
        character_count += len(line)
        if character_count > _MAX_HEAD_CHARACTERS or len(head) > MAX_TITLE_LINES:
            break
    return blank_count, head
