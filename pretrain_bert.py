"""Pretrain a BERT: `torchrun --nproc_per_node 4 pretrain_bert.py --help` lists the flags.

For a task of your own, copy this file and change any of its functions; docs/extending.md has an
example. Each imports what it needs, so that `--help` does not wait for torch.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from megatron_ext import pretrain

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_ext.data.bert_batch import BertBatch
    from megatron_ext.data.samples import Sample
    from megatron_ext.models import BertModel
    from megatron_ext.parallel import Stage
    from megatron_ext.training.task import Datasets, Job


def dataset_provider(job: Job) -> Datasets:
    """The training, validation and test samples."""
    from megatron_ext.tasks import bert

    return bert.dataset_provider(job)


def model_provider(job: Job, stage: Stage) -> BertModel:
    """One pipeline stage of the model. It is built on the meta device and filled afterwards."""
    from megatron_ext.models import BertModel

    return BertModel(job.model, stage)


def get_batch(job: Job, samples: Sequence[Sample]) -> BertBatch:
    """Pack a micro-batch, which may be empty, and count each loss's targets."""
    from megatron_ext.tasks import bert

    return bert.get_batch(job, samples)


def forward_step(
    job: Job, model: BertModel, batch: BertBatch, received: Tensor | None
) -> Tensor | dict[str, Tensor]:
    """The next stage's input or, on the last stage, each loss summed over its targets."""
    hidden = model(batch, received)
    return model.losses(hidden, batch) if model.stage.is_last else hidden


if __name__ == "__main__":
    # Each GPU replays forward_step from a CUDA graph. Drop `replayable` if yours keeps Python
    # state between calls, or calls .item().
    pretrain(dataset_provider, model_provider, get_batch, forward_step, replayable=True)
