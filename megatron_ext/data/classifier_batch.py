"""Packing of classification and regression samples into a micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.bert_batch import BertBatch, pack_bert_batch
from megatron_ext.data.packing import Packer
from megatron_ext.data.samples import Sample
from megatron_ext.parallel import IGNORE_INDEX

LABEL_LOSS = "label_loss"


def pack_classifier_batch(
    samples: Sequence[Sample], packer: Packer, config: ModelConfig
) -> BertBatch:
    """Concatenate `samples` into one micro-batch, with their labels in `extras["labels"]`.

    The labels align with the rows of the logits. Padding and unlabelled samples have the label
    IGNORE_INDEX, or NaN in regression. A multi-label or binary classifier instead has
    `extras["binary_targets"]`, in the shape of the logits and padded with NaN.

    Args:
        samples: Samples with the key `tokens`, and optionally `types` and `label`, which is a
            class index, a regression target, or a probability for each output.
        packer: Determines the padded lengths.
        config: Supplies the label names and the pooling mode.
    """
    batch = pack_bert_batch(samples, packer, scored_rows_only=config.classifier_pooling == "cls")
    if config.problem_type == "single_label":
        padding_label = IGNORE_INDEX if len(config.labels) > 1 else math.nan
        labels = [sample.get("label", padding_label) for sample in samples]
        extras = {"labels": packer.per_sample(labels, padding_label)}
    else:
        targets = np.full((len(batch.first_rows), len(config.labels)), np.nan, np.float32)
        for index, sample in enumerate(samples):
            targets[index] = sample.get("label", np.nan)
        extras = {"binary_targets": torch.from_numpy(targets)}
    counts = {LABEL_LOSS: sum("label" in sample for sample in samples)}
    return replace(batch, counts=counts, extras=extras)
