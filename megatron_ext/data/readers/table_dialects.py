"""Detection of a table's header line, delimiter and quoting convention."""

import csv
from collections.abc import Iterator, Sequence
from itertools import islice, tee

from megatron_ext.data.readers.record_formats import create_missing_key_error, normalize_name

DELIMITERS = "\t;|,"  # in tie-breaking order: earlier delimiters are less common in text
SINGLE_COLUMN_DELIMITER = "\x1f"  # does not occur in text, so commas stay part of the cell


def find_header(lines: list[str], keys: Sequence[str], default_delimiter: str) -> tuple[int, str]:
    """Return the index of the header in `lines`, and the delimiter.

    A title line or a record may contain the keys too. Each candidate is therefore scored by the
    number of named cells in the following rows that have its column count. The header of a later,
    concatenated table may score higher, so an earlier candidate with a record directly below it
    takes precedence.

    Args:
        lines: The first lines of the file.
        keys: The column names that the header must contain.
        default_delimiter: The delimiter that the file extension implies.

    Raises:
        MalformedRecordError: No line is unambiguously a header with all `keys`.
    """
    normalized_keys = set(map(normalize_name, keys))
    scores = {}
    table_headers = []  # the candidates that have several names and a record below them
    ambiguous_index = None
    for index in range(len(lines)):
        for delimiter in DELIMITERS:
            rows = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
            names = next(rows)
            if not normalized_keys <= set(map(normalize_name, names)):
                continue
            previous_row = split_line(lines[index - 1] if index else "", delimiter)
            value_count = sum(map(_is_data_cell, previous_row))
            if len(names) == 1:
                column_delimiter = "\t" if default_delimiter == "\t" else SINGLE_COLUMN_DELIMITER
                scores[index, column_delimiter] = 1 + sum(map(bool, rows))
            elif len(keys) == 1 and len(previous_row) == len(names) == value_count:
                # This line may be a record, in which case skipping to it would lose records.
                ambiguous_index = ambiguous_index or index
            else:
                name_count = sum(bool(name.strip()) for name in names)
                is_record = [len(row) == len(names) and any(row) for row in rows]
                scores[index, delimiter] = name_count * (1 + sum(is_record))
                if name_count > 1 and any(is_record[:1]):
                    table_headers.append((index, delimiter))
    if scores:
        best = max(scores, key=scores.__getitem__)
        return next((header for header in table_headers if header[0] + 1 < best[0]), best)
    first_row = max((split_line(lines[0], delimiter) for delimiter in DELIMITERS), key=len)
    advice = ", or a column number if there is no header"
    if ambiguous_index:
        candidate = lines[ambiguous_index].strip()[:40]
        advice = f", or, if the header is {candidate!r}, delete the rows above it"
    raise create_missing_key_error(keys, first_row, advice)


def detect_delimiter(lines: list[str], default_delimiter: str) -> str:
    """Return the delimiter of a table without a header, from its first `lines`.

    Of the delimiters that occur in at least three quarters of the rows, select the one that gives
    the fewest distinct column counts. A `default_delimiter` that is a tab is always kept.
    """
    if default_delimiter == "\t":
        return default_delimiter
    distinct_counts = {}
    for delimiter in DELIMITERS:
        rows = csv.reader(lines, delimiter=delimiter)
        column_counts = [len(row) for row in rows if "".join(row).strip()]
        if 4 * column_counts.count(1) <= len(column_counts):
            distinct_counts[delimiter] = len(set(column_counts))
    return min(distinct_counts, key=distinct_counts.__getitem__, default=default_delimiter)


def has_literal_quotes(lines: Iterator[str]) -> bool:
    """Return whether the quotes in tab-separated `lines` are text, rather than CSV-style quoting.

    Spreadsheets enclose cells in quotes and double the quotes inside them, whereas other programs
    write text unescaped. The first quote that is valid under only one convention determines
    the result.
    """
    lines, raw_lines = tee(lines)
    reader = csv.reader(lines, delimiter="\t", strict=True)
    consumed_count = 0
    row_tab_counts: set[int] = set()  # tab counts of the first line and of unquoted rows
    # For each record with a quoted tab, the tab counts of its lines.
    quoted_tab_counts: set[frozenset[int]] = set()
    unquoted_row_count = 0
    has_unquoted_comma = False
    quoted_comma_count = 0
    needlessly_quoted_count = 0
    try:
        for row in reader:
            record_lines = list(islice(raw_lines, reader.line_num - consumed_count))
            text = "".join(record_lines)
            if not consumed_count:
                row_tab_counts.add(record_lines[0].count("\t"))
            consumed_count = reader.line_num
            if '"' not in text:
                if text.strip():
                    unquoted_row_count += 1
                    row_tab_counts.add(len(row) - 1)
                has_unquoted_comma = has_unquoted_comma or "," in text
                continue
            for cell in row:
                if '"' in cell:
                    return '"' + cell.replace('"', '""') + '"' not in text
                if "\t" in cell:
                    tab_counts = (line.count("\t") for line in record_lines if line.strip())
                    quoted_tab_counts.add(frozenset(tab_counts))
                elif "\n" not in cell and cell.strip() and f'"{cell}"' in text:
                    quoted_comma_count += "," in cell
                    needlessly_quoted_count += "," not in cell
    except csv.Error:
        return True
    # If every line of a record has the tab count of a row, the csv parser has paired literal
    # quotes from different cells.
    if any(tab_counts <= row_tab_counts for tab_counts in quoted_tab_counts):
        return True
    # CSV writers quote consistently: either every cell with a comma is quoted or none is, and
    # optional quoting occurs in every row or in none.
    unexplained_count = needlessly_quoted_count + has_unquoted_comma * quoted_comma_count
    return 0 < unexplained_count < unquoted_row_count


def split_line(line: str, delimiter: str) -> list[str]:
    """Return the cells of a single `line`."""
    return next(csv.reader([line], delimiter=delimiter))


def _is_data_cell(cell: str) -> bool:
    """Return False if `cell` is empty or starts with a space, as after a comma in a title."""
    return bool(cell[:1].strip())
