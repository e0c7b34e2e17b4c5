"""A complete fine-tuning task in one file: multi-label classification.

A record has a `text` and comma-separated `tags`. docs/extending.md shows how to run it.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from megatron_ext.base.finetune_config import TaskConfig
from megatron_ext.base.flags import flag
from megatron_ext.cli.main import main
from megatron_ext.tasks.head_task import HeadTask
from megatron_ext.tasks.registry import register_task


@dataclass(frozen=True, kw_only=True)
class TagsConfig(TaskConfig):
    description = "Fine-tune an encoder to assign any number of tags to a text"

    threshold: float = flag(0.5, "Probability above which a tag is predicted")
    tag_names: tuple[str, ...] = ()  # not a flag: `fit_config` sets it


def parse_tags(record):
    return {tag.strip() for tag in record["tags"].split(",")} - {""}


@register_task("tags", TagsConfig)
class TagsTask(HeadTask[TagsConfig]):
    best_by = "f1"

    def get_input_keys(self):
        return ["text"]

    def get_target_keys(self):
        return ["tags"]

    def fit_config(self, records):
        tag_names = set().union(*map(parse_tags, records))
        return replace(self.config, tag_names=tuple(sorted(tag_names)))

    def encode_target(self, record, sample):
        tags = parse_tags(record)
        if unknown_tags := tags.difference(self.config.tag_names):
            raise ValueError(f"the tag {min(unknown_tags)!r} is not in the training data")
        return np.array([name in tags for name in self.config.tag_names], np.float32)

    def create_head(self, model_config):
        return nn.Linear(model_config.hidden_size, len(self.config.tag_names))

    def compute_row_losses(self, outputs, targets):
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(1)

    def compute_metrics(self, outputs, targets):
        predicted = torch.stack(outputs).sigmoid().numpy() > self.config.threshold
        expected = np.stack(targets) > 0
        return {"f1": 2 * (predicted & expected).sum() / max(1, predicted.sum() + expected.sum())}

    def format_prediction(self, record, sample, output):
        probabilities = dict(zip(self.config.tag_names, output.sigmoid().tolist(), strict=True))
        tags = [name for name, value in probabilities.items() if value > self.config.threshold]
        return {"tags": tags, "probabilities": probabilities}


if __name__ == "__main__":
    main()
