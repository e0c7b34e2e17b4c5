"""Packing of encoder-decoder samples into a micro-batch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.data.samples import Sample
from megatron_ext.ops.segments import Segments
from megatron_ext.parallel import IGNORE_INDEX


@dataclass(kw_only=True)
class GlmBatch(BertBatch):
    """A packed micro-batch for an encoder-decoder.

    The inherited fields describe the encoder input. Segment i of the encoder and segment i of the
    decoder belong to the same sample.
    """

    decoder_segments: Segments
    decoder_tokens: Tensor
    decoder_positions: Tensor
    span_positions: Tensor  # GLM's second position id, from 0 in each blank
    decoder_labels: Tensor  # IGNORE_INDEX on padding


def pack_glm_batch(
    samples: Sequence[Sample],
    packer: Packer,
    losses: Collection[str] = ("decoder_loss",),
    max_decoder_length: int | None = None,
) -> GlmBatch:
    """Concatenate the encoder inputs and the decoder inputs of `samples` into one micro-batch.

    Args:
        samples: Zero or more samples with the keys `tokens` and `decoder_tokens`, and optionally
            `decoder_labels`, `decoder_positions`, `span_positions` and the keys that
            `pack_bert_batch` reads.
        packer: Determines the padded lengths.
        losses: The names of the losses whose targets `counts` includes.
        max_decoder_length: The maximum decoder length of a sample; by default, `packer.max_length`.
    """
    encoder_batch = pack_bert_batch(samples, packer, sentence_order=True)
    positions = [np.arange(len(sample["decoder_tokens"])) for sample in samples]

    def pack_field(name: str, defaults: list[np.ndarray], fill: int = 0) -> Tensor:
        pairs = zip(samples, defaults, strict=True)
        return packer.per_token([sample.get(name, default) for sample, default in pairs], fill)

    tokens = pack_field("decoder_tokens", positions)
    labels = pack_field(
        "decoder_labels", [np.full_like(row, IGNORE_INDEX) for row in positions], IGNORE_INDEX
    )
    counts = encoder_batch.counts | {"decoder_loss": int(np.count_nonzero(labels.numpy() >= 0))}
    decoder_packer = replace(packer, max_length=max_decoder_length or packer.max_length)
    decoder_lengths = [len(row) for row in positions]
    return GlmBatch(
        **vars(replace(encoder_batch, counts={name: counts[name] for name in losses})),
        decoder_segments=decoder_packer.create_segments(decoder_lengths, len(tokens)),
        decoder_tokens=tokens,
        decoder_positions=pack_field("decoder_positions", positions),
        span_positions=pack_field("span_positions", positions),
        decoder_labels=labels,
    )
