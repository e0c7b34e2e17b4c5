"""A task with NumPy values, dropout, a NaN metric and a loss that is undefined on padding."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from megatron_ext.base.finetune_config import TaskConfig
from megatron_ext.tasks.head_task import HeadTask
from megatron_ext.tasks.registry import register_task


@dataclass(frozen=True, kw_only=True)
class LengthConfig(TaskConfig):
    mean_length: float = 0.0
    units: dict = field(default_factory=dict)


@register_task("relative-length", LengthConfig)
class RelativeLengthTask(HeadTask):
    best_by = "undefined"

    def get_input_keys(self):
        return ["text"]

    def get_target_keys(self):
        return []

    def fit_config(self, records):
        lengths = np.array([len(record["text"]) for record in records], np.float32)
        return replace(self.config, mean_length=lengths.mean())

    def encode_inputs(self, records, tokenizer, max_length):
        samples = super().encode_inputs(records, tokenizer, max_length)
        return [sample | {"word_ids": [None, 1000]} for sample in samples]

    def encode_target(self, record, sample):
        return len(record["text"]) / self.config.mean_length

    def create_head(self, model_config):
        return nn.Sequential(nn.Dropout(0.1), nn.Linear(model_config.hidden_size, 1))

    def compute_row_losses(self, outputs, targets):
        return (outputs[:, 0] - targets).abs() / targets

    def compute_metrics(self, outputs, targets):
        return {"undefined": math.nan}

    def format_prediction(self, record, sample, output):
        return {"length": output.numpy()[0] * self.config.mean_length}
