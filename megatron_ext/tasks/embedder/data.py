"""Reading queries, positives and hard negatives from a record file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np

from megatron_ext.base.retrieval_config import ContrastiveConfig
from megatron_ext.data.readers.field_values import decode_list
from megatron_ext.data.readers.records import RecordReader
from megatron_ext.data.samples import Sample
from megatron_ext.embedding.windows import Windower
from megatron_ext.tasks.embedder.loss import ABSENT
from megatron_ext.tokenization.unknown_tokens import StrideSampler, check_unknown_tokens
from megatron_ext.training.finetune_task import SEQUENCE_LENGTHS, TaskInputs
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Keys of a sample, with an entry for each of its texts.
TEXT_IDS = "text_ids"
UNPOOLED_COUNTS = "unpooled_counts"  # leading tokens that pooling excludes

_TEXTS_PER_TOKENIZER_CALL = 4096


@dataclass(frozen=True)
class PairFile:
    """The records of a file, with each distinct text stored and tokenized once.

    Attributes:
        lines: The line number of each record.
        text_ids: [records, texts]: the query, the positive and the hard negatives of each record,
            as indices into `texts`, padded with `ABSENT`.
        texts: The distinct texts.
        queries: The sample of each distinct query, by text id.
        passages: The sample of each distinct positive or hard negative, by text id.
    """

    lines: list[int]
    text_ids: np.ndarray
    texts: list[str]
    queries: dict[int, Sample]
    passages: dict[int, Sample]

    def create_training_samples(self) -> list[Sample]:
        """Return a sample for each record, which concatenates the samples of its texts."""
        samples: list[Sample] = []
        for query_id, *passage_ids in self.text_ids.tolist():
            parts = [self.queries[query_id]]
            parts += [self.passages[text_id] for text_id in passage_ids if text_id != ABSENT]
            sample = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
            samples.append(sample | {TEXT_IDS: np.array([query_id, *passage_ids])})
        return samples

    def list_pairs(self) -> list[tuple[str, str]]:
        """Return the query and the positive of each record."""
        return [(self.texts[row[0]], self.texts[row[1]]) for row in self.text_ids.tolist()]


def read_pair_file(
    inputs: TaskInputs,
    path: Path,
    config: ContrastiveConfig,
    windowers: tuple[Windower, Windower],
    max_row_count: int | None = None,
) -> PairFile:
    """Read and tokenize `path`, and log how many texts are truncated.

    Args:
        inputs: Provides --skip-bad-records.
        path: The record file.
        config: Names the fields.
        windowers: Tokenize the queries and the passages.
        max_row_count: Maximum number of records to read, or None for all.
    """
    keys = [config.query_key, config.positive_key]
    reader = RecordReader(
        path,
        [*keys, *config.negative_keys],
        skip_bad=inputs.skip_bad_records,
        raw_keys=config.negative_keys,
    )
    ids_by_text: dict[str, int] = {}
    lines = []
    rows = []
    for line, (query, positive, *fields) in islice(reader, max_row_count):
        values = [value for field in fields for value in _list_negatives(field)]
        if not (query.strip() and positive.strip()):
            reader.reject_record(line, f"{keys[bool(query.strip())]!r} is empty")
            continue
        if any(isinstance(value, list | dict | bytes) for value in values):
            reader.reject_record(line, "each of --negative-keys must be a text or a list of texts")
            continue
        negatives = [str(value) for value in values if value is not None]
        texts = [query, positive, *filter(str.strip, negatives)]
        lines.append(line)
        rows.append([ids_by_text.setdefault(text, len(ids_by_text)) for text in texts])
    if not rows:
        raise UserError(f"{path} holds no record with a text in {keys[0]!r} and in {keys[1]!r}.")
    text_ids = np.full((len(rows), max(map(len, rows))), ABSENT)
    for index, row in enumerate(rows):
        text_ids[index, : len(row)] = row

    texts = list(ids_by_text)
    samples_by_role = []
    truncated_count = 0
    for windower, role_ids in zip(windowers, (text_ids[:, 0], text_ids[:, 1:]), strict=True):
        unique_ids = np.unique(role_ids[role_ids != ABSENT]).tolist()
        samples, overlong_count = encode_samples(windower, [texts[i] for i in unique_ids])
        sampled_tokens = StrideSampler(sample["tokens"] for sample in samples).items
        check_unknown_tokens(sampled_tokens, windower.tokenizer, path)
        samples_by_role.append(dict(zip(unique_ids, samples, strict=True)))
        truncated_count += overlong_count
    queries, passages = samples_by_role
    counts = {
        "malformed record(s) skipped": reader.skipped_count,
        "hard negative(s)": np.count_nonzero(text_ids[:, 2:] != ABSENT),
        f"text(s) truncated to {windowers[0].vector_config.seq_length} tokens": truncated_count,
    }
    summary = "".join(f"; {count:,} {name}" for name, count in counts.items() if count)
    logger.info(
        f"{path}: {len(rows):,} row(s), with {len(queries):,} distinct queries and "
        f"{len(passages):,} distinct passages{summary}."
    )
    return PairFile(lines, text_ids, texts, queries, passages)


def _list_negatives(field: Any) -> list[Any]:
    """Return the values in a field of --negative-keys. A table has a list of texts as a literal."""
    if isinstance(field, list):
        return field
    items = decode_list(field)
    return items if items is not None and all(isinstance(i, str) for i in items) else [field]


def encode_samples(windower: Windower, texts: Sequence[str]) -> tuple[list[Sample], int]:
    """Return a sample for each text, tokenized as by dump-embeddings, and the truncated count."""
    samples: list[Sample] = []
    truncated_count = 0
    unpooled_counts = np.array([windower.unpooled_token_count])
    for chunk in batched(texts, _TEXTS_PER_TOKENIZER_CALL, strict=False):
        windows = windower.create_windows(chunk)
        truncated_count += windows.overlong_count
        samples += [
            {
                "tokens": tokens,
                SEQUENCE_LENGTHS: np.array([len(tokens)]),
                UNPOOLED_COUNTS: unpooled_counts,
            }
            for tokens in np.split(windows.tokens.astype(np.int32), windows.lengths.cumsum()[:-1])
        ]
    return samples, truncated_count
