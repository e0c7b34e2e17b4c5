"""Pretrain an encoder-decoder: `python pretrain_glm.py --help` lists the flags.

For a task of your own, copy this file and change any of its functions, as in pretrain_bert.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from megatron_ext import pretrain

if TYPE_CHECKING:
    from megatron_ext.data.packing import PackedBatch
    from megatron_ext.data.samples import Sample
    from megatron_ext.models import StageModel
    from megatron_ext.parallel import Stage
    from megatron_ext.training.task import Datasets, Job


def dataset_provider(job: Job) -> Datasets:
    """The training, validation and test samples of `--objective`."""
    from megatron_ext.tasks import glm

    return glm.dataset_provider(job)


def model_provider(job: Job, stage: Stage) -> StageModel:
    """One pipeline stage of a GlmModel, with the heads of the losses that are on."""
    from megatron_ext.tasks import glm

    return glm.model_provider(job, stage)


def get_batch(job: Job, samples: Sequence[Sample]) -> PackedBatch:
    """Pack both sides of a micro-batch, and count and weigh each loss's targets."""
    from megatron_ext.tasks import glm

    return glm.get_batch(job, samples)


def forward_step(job: Job, model: Any, batch: PackedBatch, received: Any) -> Any:
    """The next stage's input or, on the last stage, each loss summed over its targets."""
    output = model(batch, received)
    return model.losses(output, batch) if model.stage.is_last else output


if __name__ == "__main__":
    # Drop `replayable` if your forward_step keeps Python state between calls, or calls .item().
    providers = dataset_provider, model_provider, get_batch, forward_step
    pretrain(*providers, encoder_decoder=True, replayable=True)
