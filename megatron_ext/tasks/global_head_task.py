"""`GlobalHeadTask`: a custom head whose loss compares the samples of a global batch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_ext.base.finetune_config import TaskConfig
from megatron_ext.data.samples import Sample
from megatron_ext.ops.copies import to_device
from megatron_ext.tasks.head_task import HeadTask
from megatron_ext.training.task import Job
from megatron_ext.training.trainer import Trainer

_LOSS = "task_loss"  # the key of `counts` in a `HeadTask`'s batches


class GlobalHeadTask[ConfigT: TaskConfig](HeadTask[ConfigT]):
    """A `HeadTask` with one output per sample, and `compute_batch_loss` as its loss.

    The loss sees the entire global batch in every layout. In validation it sees the entire file.
    """

    has_global_loss = True

    @abstractmethod
    def compute_batch_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean loss of `outputs`, [samples, outputs], which has no padding rows."""

    def compute_row_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return zeros: a row has no loss of its own."""
        return outputs.new_zeros(len(outputs))

    def forward_step(self, job: Job, model: Any, batch: Any, received: Tensor | None) -> Tensor:
        hidden = model(batch, received)
        return self.compute_outputs(model, hidden, batch) if model.stage.is_last else hidden

    def compute_global_losses(
        self, job: Job, outputs: Tensor, samples: Sequence[Sample]
    ) -> Iterator[dict[str, Tensor]]:
        targets = job.packer.per_sample(np.array([sample["target"] for sample in samples]))
        targets = to_device(targets[: len(samples)], outputs.device)
        yield {_LOSS: self.compute_batch_loss(outputs, targets) * len(samples)}

    def gather_outputs(
        self, trainer: Trainer, samples: Sequence[Sample]
    ) -> tuple[dict[str, float], Tensor]:
        losses, outputs = super().gather_outputs(trainer, samples)
        if "target" in samples[0]:
            with torch.no_grad():
                (sums,) = self.compute_global_losses(trainer.job, outputs, samples)
            losses = dict.fromkeys(losses, sums[_LOSS].item() / len(samples))
        return losses, outputs
