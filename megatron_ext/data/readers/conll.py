"""The reader for CoNLL files: one word per line, and a blank line after each sentence."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path

from megatron_ext.data.readers import record_formats as formats
from megatron_ext.data.readers.record_formats import MalformedRecordError
from megatron_ext.data.readers.records import RecordReader

CONLL_EXTENSIONS = (".conll", ".iob", ".iob2", ".bio")
# As in CoNLL-U and MultiCoNER.
_COMMENT = re.compile(r"#\s*[\w.-]+(?: id)?\s*= |# id \S|# new(?:doc|par)$")
_DOCUMENT_MARKER = "-DOCSTART-"
_PADDING = " \t\r\n"  # other whitespace, such as a no-break space, may be a word


class ConllReader(RecordReader):
    """Reads each sentence as a record, in which the value of each key is a list of strings.

    Args:
        path: The CoNLL file.
        keys: The words' key, then optionally the tags' key. A number selects that 1-based column.
            Otherwise the words are the first column, and the tags are the last.
        column_keys: The keys that may select a column. Any other key is missing from the file.
        skip_bad: The value of --skip-bad-records, or None for a command without that flag.
    """

    def __init__(
        self,
        path: Path,
        keys: Sequence[str],
        column_keys: Collection[str],
        skip_bad: bool | None = None,
    ) -> None:
        super().__init__(path, keys, skip_bad=skip_bad, input_format="txt", raw_keys=keys)
        self._column_keys = column_keys

    def _parse_text(self, open_text: formats.FileOpener) -> formats.Rows:
        if not all(key.isdecimal() or key in self._column_keys for key in self.keys):
            raise formats.create_missing_key_error(self.keys, self._column_keys)
        columns = [
            int(key) - 1 if key.isdecimal() else -min(index, 1)
            for index, key in enumerate(self.keys)
        ]
        min_count = max(len(columns), max(columns) + 1)
        may_be_indices = not self.keys[0].isdecimal()
        for first_line_number, rows in _read_sentences(open_text):
            if may_be_indices and len(rows) > 1:
                _reject_index_column(rows, first_line_number)
                may_be_indices = False
            # A short row has lost a cell, so its last cell is not a tag.
            expected_count = max(min_count, *map(len, rows))
            short_rows = [index for index, row in enumerate(rows) if len(row) < expected_count]
            if not short_rows:
                yield first_line_number, [[row[column] for row in rows] for column in columns]
                continue
            reason = (
                f"expected {expected_count} columns but found {len(rows[short_rows[0]])}; write "
                "one word and its tag on each line, separated by a tab or a space"
            )
            yield first_line_number + short_rows[0], MalformedRecordError(reason)


def _reject_index_column(rows: Sequence[Sequence[str]], line_number: int) -> None:
    """Raise `MalformedRecordError` if the first of three or more columns numbers the `rows`."""
    first_cells = [row[0] for row in rows]
    if len(rows[0]) > 2 and any(
        first_cells == list(map(str, range(start, start + len(rows)))) for start in (0, 1)
    ):
        raise MalformedRecordError(
            "the first column holds the words' indices; pass the column numbers of the words and "
            "of any tags, such as --tokens-key 2 --tags-key 3",
            line_number,
        )


def _read_sentences(open_text: formats.FileOpener) -> Iterator[tuple[int, list[list[str]]]]:
    """Yield the number of each sentence's first line, and the cells of each of its lines."""
    rows: list[list[str]] = []
    first_line_number = 0
    for line_number, line in chain(formats.read_numbered_lines(open_text()), [(0, "")]):
        if isinstance(line, MalformedRecordError):
            raise MalformedRecordError(str(line), line_number)
        line = line.strip(_PADDING)
        if not line or line.startswith(_DOCUMENT_MARKER):
            if rows:
                yield first_line_number, rows
            rows = []
        elif rows or not _COMMENT.match(line):
            first_line_number = line_number - len(rows)
            rows.append(re.split(" *\t[ \t]*" if "\t" in line else " +", line))
