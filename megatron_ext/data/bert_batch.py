"""Packing of BERT samples into a micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from megatron_ext.data.packing import PackedBatch, Packer
from megatron_ext.data.samples import Sample
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel import IGNORE_INDEX


@dataclass(frozen=True)
class OutputRows:
    """The token rows that the losses read. The last transformer block computes only these rows."""

    indices: Tensor  # ascending indices into the packed tokens
    segments: Segments  # sample boundaries within `indices`


@dataclass(kw_only=True)
class BertBatch(PackedBatch):
    """A packed micro-batch for an encoder. Labels are IGNORE_INDEX on padding."""

    tokens: Tensor  # [rows], token ids
    types: Tensor  # [rows], token type ids
    positions: Tensor  # [rows], position ids, from 0 in each sample
    kept: OutputRows | None  # None if the model outputs a row for every token
    first_rows: Tensor  # for each sample, the output row of its first token
    sentence_labels: Tensor  # for each sample, the sentence-order label
    masked_rows: Tensor  # for each masked token, its output row
    masked_labels: Tensor  # for each masked token, its original id


def pack_bert_batch(
    samples: Sequence[Sample],
    packer: Packer,
    *,
    sentence_order: bool = False,
    scored_rows_only: bool = False,
) -> BertBatch:
    """Concatenate `samples` into one micro-batch.

    Args:
        samples: Zero or more samples with the key `tokens`, and optionally `types`,
            `masked_positions`, `masked_labels` and `is_random`.
        packer: Determines the padded lengths.
        sentence_order: Whether `counts` includes the targets of the sentence-order loss.
        scored_rows_only: Whether the last block computes only the first token of each sample
            and the masked tokens.
    """
    empty = np.zeros(0, dtype=np.int64)
    lengths = [len(sample["tokens"]) for sample in samples]
    starts = np.cumsum([0, *lengths])[:-1]
    masked_rows_by_sample = [
        np.asarray(sample.get("masked_positions", empty), np.int64) + start
        for sample, start in zip(samples, starts, strict=True)
    ]
    masked_rows = np.concatenate([empty, *masked_rows_by_sample])
    tokens = packer.per_token([sample["tokens"] for sample in samples])
    counts = {"lm_loss": len(masked_rows)}
    if sentence_order:
        counts["sop_loss"] = sum("is_random" in sample for sample in samples)

    first_rows = starts
    kept = None
    if scored_rows_only:
        scored_rows = np.union1d(starts, masked_rows)
        first_rows = scored_rows.searchsorted(starts)
        masked_rows = scored_rows.searchsorted(masked_rows)
        indices = packer.per_target([scored_rows])
        scored_lengths = np.diff(first_rows, append=len(scored_rows))
        kept = OutputRows(indices, packer.create_segments(scored_lengths, len(indices)))

    token_types = [
        sample["types"] if "types" in sample else np.zeros(len(sample["tokens"]), np.int64)
        for sample in samples
    ]
    sentence_labels = [sample.get("is_random", IGNORE_INDEX) for sample in samples]
    masked_labels = [sample.get("masked_labels", empty) for sample in samples]
    return BertBatch(
        segments=packer.create_segments(lengths, len(tokens)),
        counts=counts,
        tokens=tokens,
        types=packer.per_token(token_types),
        positions=packer.per_token([np.arange(length) for length in lengths]),
        kept=kept,
        first_rows=packer.per_sample(first_rows),
        sentence_labels=packer.per_sample(sentence_labels, IGNORE_INDEX),
        masked_rows=packer.per_target([masked_rows]),
        masked_labels=packer.per_target(masked_labels, IGNORE_INDEX),
    )
