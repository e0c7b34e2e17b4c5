"""`pretrain_bert.py` with a task of its own: each sample also predicts its own length.

It adds a flag, a head, a field of the batch and a loss, and runs in every layout.
"""

import torch.nn.functional as F
from torch import nn

from megatron_ext import pretrain
from megatron_ext.models import BertModel
from megatron_ext.tasks import bert


def add_flags(parser):
    parser.add_argument("--length-loss-weight", type=float, default=1.0)


def model_provider(job, stage):
    model = BertModel(job.model, stage)
    if stage.is_last:
        model.length_head = nn.Linear(job.model.hidden_size, 1)
    return model


def get_batch(job, samples):
    batch = bert.get_batch(job, samples)
    fills = [len(sample["tokens"]) / job.settings.batch.seq_length for sample in samples]
    batch.extras["fill"] = job.packer.per_sample(fills, fill=-1.0)  # padding gets -1
    batch.counts["length_loss"] = len(samples)
    batch.weights["length_loss"] = job.flags.length_loss_weight
    return batch


def forward_step(job, model, batch, received):
    hidden = model(batch, received)
    if not model.stage.is_last:
        return hidden
    guess, fill = model.length_head(hidden[batch.first_rows])[:, 0].float(), batch.extras["fill"]
    errors = F.mse_loss(guess, fill, reduction="none") * (fill >= 0)
    return model.losses(hidden, batch) | {"length_loss": errors.sum()}


if __name__ == "__main__":
    pretrain(bert.dataset_provider, model_provider, get_batch, forward_step, add_flags=add_flags)
