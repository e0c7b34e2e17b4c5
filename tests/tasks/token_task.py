"""A per-token task, defined outside the package: predict each token id's remainder modulo 3."""

import numpy as np
import torch.nn.functional as F
from torch import nn

from megatron_ext.tasks.head_task import HeadTask
from megatron_ext.tasks.registry import register_task


@register_task("token-remainder")
class TokenRemainderTask(HeadTask):
    output_level = "token"
    best_by = "token_accuracy"

    def get_input_keys(self):
        return ["text"]

    def get_target_keys(self):
        return []

    def encode_inputs(self, records, tokenizer, max_length):
        samples = super().encode_inputs(records, tokenizer, max_length)
        return [sample | {"loss_mask": np.arange(len(sample["tokens"])) > 0} for sample in samples]

    def encode_target(self, record, sample):
        return sample["tokens"] % 3

    def create_head(self, model_config):
        return nn.Linear(model_config.hidden_size, 3)

    def compute_row_losses(self, outputs, targets):
        return F.cross_entropy(outputs, targets, reduction="none")

    def compute_metrics(self, outputs, targets):
        predicted = np.concatenate([output.argmax(1)[1:] for output in outputs])
        expected = np.concatenate([target[1:] for target in targets])
        return {"token_accuracy": (predicted == expected).mean()}

    def format_prediction(self, record, sample, output):
        return {"tokens": sample["tokens"].tolist(), "logits": output.tolist()}
