"""A corpus of numbered texts from several inputs, read and hashed by row range."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

from megatron_ext.tokenization.unknown_tokens import StrideSampler
from megatron_ext.utils.errors import UserError

Text = str | list[int]  # a string, or its token ids in the model's tokenizer
Entry = tuple[int, Any]  # a line number or index for error messages, and an unparsed record

# Characters per `CorpusSlice`. This bounds memory use independently of --block-size.
SLICE_CHARACTER_BUDGETS = {"cpu": 2**18, "cuda": 2**20}
# Added to each text's length to account for its vector, so that empty texts fill a slice too.
_OVERHEAD_CHARACTERS_PER_TEXT = 64


class IntegerId(str):
    """The digits of an id that is an integer in its input. It is hashed and stored as text."""

    __slots__ = ()


class CorpusInput(Protocol):
    """One source of records: a file, an indexed dataset or a Python sequence."""

    def read_entries(self, row_ranges: Sequence[range]) -> Iterator[Entry]:
        """Yield the entries in ascending `row_ranges`. The last range may extend past the end."""

    def parse_entry(self, entry: Entry) -> tuple[Text, str]:
        """Return the text and the id of `entry`."""


@dataclass
class CorpusSlice:
    """Consecutive texts that are tokenized and sorted by length together.

    Both digests are cumulative: they cover the enclosing row range up to the end of this slice.
    """

    start: int
    texts: list[Text] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    records_digest: str = ""  # digest of the unparsed records
    texts_digest: str = ""  # digest of the parsed texts and ids

    @property
    def stop(self) -> int:
        return self.start + len(self.texts)


@dataclass(frozen=True)
class Corpus:
    """The concatenation of several inputs.

    Attributes:
        inputs: The inputs, in row order.
        input_flags: The flags that select texts from records. They are part of `records_digest`.
        has_ids: Whether each text has an id to store.
    """

    inputs: Sequence[CorpusInput]
    input_flags: str = ""
    has_ids: bool = False

    def scan_records(
        self, block_size: int, sampler: StrideSampler[tuple[CorpusInput, Entry]]
    ) -> tuple[list[int], list[str]]:
        """Count and hash all records, without parsing JSON Lines.

        Args:
            block_size: Rows per block.
            sampler: The sampler to which every scanned entry is passed.

        Returns:
            The row count of each input, and the records digest of each block.
        """
        input_sizes = []
        digests = []
        row_count = 0
        records_hash = self._create_records_hash()
        for source in self.inputs:
            first_row = row_count
            for entry in source.read_entries([range(sys.maxsize)]):
                sampler.add((source, entry))
                records_hash.update(_encode_delimited(entry[1]))
                row_count += 1
                if row_count % block_size == 0:
                    digests.append(records_hash.hexdigest())
                    records_hash = self._create_records_hash()
            input_sizes.append(row_count - first_row)
        if row_count % block_size:
            digests.append(records_hash.hexdigest())
        return input_sizes, digests

    def read_slices(
        self, row_ranges: Sequence[range], input_sizes: Sequence[int], device_type: str = "cpu"
    ) -> Iterator[CorpusSlice]:
        """Yield the texts of ascending `row_ranges`. A slice never spans two ranges.

        Args:
            row_ranges: The rows to read.
            input_sizes: The row count of each input, from `scan_records`.
            device_type: The device type, which determines the maximum slice size.
        """
        entries = self._read_entries(row_ranges, input_sizes)
        for rows in row_ranges:
            records_hash = self._create_records_hash()
            texts_hash = hashlib.sha256()
            start = rows.start
            while start < rows.stop:
                corpus_slice = CorpusSlice(start)
                remaining_characters = SLICE_CHARACTER_BUDGETS[device_type]
                for source, entry in islice(entries, rows.stop - start):
                    text, text_id = source.parse_entry(entry)
                    records_hash.update(_encode_delimited(entry[1]))
                    texts_hash.update(_encode_delimited(text) + _encode_delimited(text_id))
                    corpus_slice.texts.append(text)
                    corpus_slice.ids.append(text_id)
                    remaining_characters -= len(text) + _OVERHEAD_CHARACTERS_PER_TEXT
                    if remaining_characters <= 0:
                        break
                if not corpus_slice.texts:
                    raise UserError(
                        "--input was truncated while it was read. Run the command again."
                    )
                corpus_slice.records_digest = records_hash.hexdigest()
                corpus_slice.texts_digest = texts_hash.hexdigest()
                start = corpus_slice.stop
                yield corpus_slice

    def _read_entries(
        self, row_ranges: Sequence[range], input_sizes: Sequence[int]
    ) -> Iterator[tuple[CorpusInput, Entry]]:
        first_row = 0
        for source, size in zip(self.inputs, input_sizes, strict=True):
            clipped_ranges = (
                range(max(rows.start - first_row, 0), min(rows.stop - first_row, size))
                for rows in row_ranges
            )
            if local_ranges := [rows for rows in clipped_ranges if rows]:
                # Stop if this input is shorter than when it was scanned. Otherwise the next
                # input's rows would shift to lower row numbers.
                remaining_count = sum(map(len, local_ranges))
                for entry in source.read_entries(local_ranges):
                    remaining_count -= 1
                    yield source, entry
                if remaining_count:
                    return
            first_row += size

    def _create_records_hash(self) -> Any:
        return hashlib.sha256(_encode_delimited(self.input_flags))


def _encode_delimited(value: object) -> bytes:
    return str(value).encode(errors="surrogatepass") + b"\xff"  # 0xff never occurs in UTF-8
