"""Reads a file of source-target text pairs into encoder-decoder samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_ext.data.readers.records import RecordReader
from megatron_ext.data.samples import Sample
from megatron_ext.generation.texts import encode_sources, get_target_boundary_ids
from megatron_ext.tokenization.tokenizer import Tokenizer
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_tokens
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_CHUNK_SIZE = 4096  # rows per tokenizer call


class Pair(NamedTuple):
    """One record of a source-target file, with its line number."""

    line: int
    source: str
    target: str


@dataclass(frozen=True)
class PairFile:
    """The rows of a source-target file and their tokenized samples."""

    rows: list[Pair]  # all rows, in file order
    samples: list[Sample]  # one per row that has both a source and a target

    def list_sources(self) -> list[str]:
        """Return the source text of each sample."""
        return [row.source for row in self.rows if row.source and row.target]


def read_pairs(
    reader: RecordReader,
    tokenizer: Tokenizer,
    max_lengths: tuple[int, int],
    max_rows: int | None = None,
    target_prefix: Sequence[int] = (),
) -> PairFile:
    """Read and tokenize text pairs, and log how many were skipped or truncated.

    Args:
        reader: Record reader whose keys are the source key and the target key.
        tokenizer: The model's tokenizer.
        max_lengths: Maximum tokens of a source and of a target; longer texts are truncated.
        max_rows: Maximum number of rows to read, or None for all.
        target_prefix: Token ids that the decoder predicts before each target's text.

    Raises:
        UserError: No row has both texts, or too many tokens are unknown to `tokenizer`.
    """
    rows = [Pair(line, *map(str.strip, texts)) for line, texts in islice(reader, max_rows)]
    complete_rows = [row for row in rows if row.source and row.target]
    if not complete_rows:
        raise UserError(
            f"{reader.path} contains no row with text in both "
            f"{' and '.join(map(repr, reader.keys))}. Check --source-key and --target-key."
        )
    start_id, end_id = get_target_boundary_ids(tokenizer)
    max_source_length, max_target_length = max_lengths
    samples: list[Sample] = []
    truncated_source_count = 0
    truncated_target_count = 0
    unknown_count = 0
    for offset in range(0, len(complete_rows), _CHUNK_SIZE):
        chunk = complete_rows[offset : offset + _CHUNK_SIZE]
        sources, truncated_count = encode_sources(
            [row.source for row in chunk], tokenizer, max_source_length
        )
        truncated_source_count += truncated_count
        targets = [
            [*target_prefix, *ids] for ids in tokenizer.encode([row.target for row in chunk])
        ]
        for source, ids in zip(sources, targets, strict=True):
            truncated_target_count += len(ids) >= max_target_length
            unknown_count += tokenizer.unk_id in source or tokenizer.unk_id in ids
            target = np.array([start_id, *ids[: max_target_length - 1], end_id], np.int32)
            tokens = np.array(source, np.int32)
            samples.append(
                {"tokens": tokens, "decoder_tokens": target[:-1], "decoder_labels": target[1:]}
            )
    sampled = StrideSampler(samples).items
    for key, field in zip(reader.keys, ("tokens", "decoder_labels"), strict=True):
        token_rows = [sample[field] for sample in sampled]
        check_unknown_tokens(token_rows, tokenizer, f"{reader.path} (key {key})", warn=None)
    counts = {
        "malformed record(s) skipped": reader.skipped_count,
        "row(s) with an empty source skipped": sum(not row.source for row in rows),
        "row(s) with an empty target skipped": sum(
            bool(row.source) and not row.target for row in rows
        ),
        f"source(s) truncated to --seq-length {max_source_length}": truncated_source_count,
        f"target(s) truncated to --decoder-seq-length {max_target_length}": truncated_target_count,
        "pair(s) with unknown tokens": unknown_count,
    }
    _log_file_summary(reader.path, len(samples), counts)
    return PairFile(rows, samples)


def _log_file_summary(path: Path, pair_count: int, counts: dict[str, int]) -> None:
    summary = "".join(
        f"; {count:,} {description}" for description, count in counts.items() if count
    )
    logger.info(f"{path}: {pair_count:,} pair(s){summary}.")
