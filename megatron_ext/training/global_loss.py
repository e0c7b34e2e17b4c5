"""Losses that couple all samples of a global batch, by gradient caching (Gao et al., 2021).

A forward pass without gradients computes every sample's output. The ranks of the last stage
exchange the outputs, and differentiate the loss with respect to them. An ordinary training pass
then backpropagates each micro-batch's rows of that gradient. Dropout masks are a function of the
micro-batch's seed, so both passes compute the same outputs.

Both directions go through buffers at fixed addresses, and the exchange is outside `forward_step`,
so a CUDA graph can replay the training pass.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.data.loader import StepBatches
from megatron_ext.data.packing import PackedBatch
from megatron_ext.ops.copies import to_device
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.training.step.runners import StepRunner
from megatron_ext.training.step.stage_module import StageModule, StepContext
from megatron_ext.training.task import Job, Task
from megatron_ext.utils.errors import UserError

# The key in `PackedBatch.extras` of each sample's buffer row. Row 0 receives the padding.
_BUFFER_ROWS = "global_loss_rows"


class GlobalLossRunner:
    """Runs the steps of a task that has `has_global_loss` set.

    Args:
        job: The run's configuration.
        task: Provides the outputs and the losses.
        mesh: The job's device mesh.
        modules: This rank's stages.
        runner: Runs one pass over a step's micro-batches.
    """

    def __init__(
        self, job: Job, task: Task, mesh: Mesh, modules: list[StageModule], runner: StepRunner
    ) -> None:
        self._job = job
        self._task = task
        self._mesh = mesh
        self._modules = modules
        self._runner = runner
        self._row_count = 0
        # Allocated by the last stage's first forward pass, which determines their shape.
        self._outputs: Tensor | None = None
        self._gradients: Tensor | None = None

    def add_buffer_rows(self, step: StepBatches) -> StepBatches:
        """Return `step` with each sample's buffer row in its micro-batch's `extras`."""
        batches = []
        for batch, partition in zip(step.batches, step.partitions, strict=True):
            rows = to_device(self._job.packer.per_sample(partition + 1), self._mesh.device)
            batches.append(replace(batch, extras=batch.extras | {_BUFFER_ROWS: rows}))
        return replace(step, batches=batches)

    def run_step(self, step: StepBatches, work: StepContext) -> None:
        """Compute `work.sums` and, if gradients are enabled, the parameters' gradients.

        Args:
            step: The result of `add_buffer_rows`.
            work: Its micro-batches on the device, with this object's `forward_step`.
        """
        self._reset_buffers(step.samples)
        if not torch.is_grad_enabled():
            self._runner.evaluate(work)
            self._compute_losses(step, work)
        elif len(work.batches) == 1:  # its activations fit, so one forward pass is enough
            (module,) = self._modules
            module.start_step(work)
            placeholder_loss = module(None)
            self._compute_losses(step, work)
            placeholder_loss.backward()
        else:
            # Restore torch's generator, so that an `nn.Dropout` in a head repeats its masks.
            gpus = [self._mesh.device] if self._mesh.device.type == "cuda" else []
            with torch.no_grad(), torch.random.fork_rng(gpus):
                self._runner.evaluate(work)
            self._compute_losses(step, work)
            self._runner.train(work)

    def forward_step(
        self, job: Job, model: Any, batch: PackedBatch, received: Tensor | None
    ) -> Tensor | dict[str, Tensor]:
        """Run the task's `forward_step`, and store the last stage's outputs.

        The returned losses are zero. Their backward pass reads the cached gradient.
        """
        outputs = self._task.forward_step(job, model, batch, received)
        if not model.stage.is_last:
            return outputs
        rows = batch.extras[_BUFFER_ROWS]
        if not isinstance(outputs, Tensor) or len(outputs) != len(rows):
            raise UserError(
                "With has_global_loss, forward_step must return a tensor on the last stage, with "
                f"a row for each sample, padded as by packer.per_sample ({len(rows)} rows)."
            )
        outputs = outputs.float()
        if self._outputs is None:
            self._outputs = outputs.new_zeros(self._row_count, *outputs.shape[1:])
            self._gradients = torch.zeros_like(self._outputs)
        self._outputs[rows] = outputs.detach()
        placeholder_loss = _CachedGradient.apply(outputs, rows, self._gradients)
        return dict.fromkeys(batch.counts, placeholder_loss)

    def _reset_buffers(self, sample_count: int) -> None:
        if sample_count >= self._row_count:
            self._row_count = 1 + max(sample_count, self._job.settings.batch.global_batch_size or 0)
            self._outputs = None
            for module in self._modules:
                if module.graphs:  # they refer to the previous buffers
                    module.graphs.release()
        elif self._outputs is not None:
            self._outputs.zero_()

    def _compute_losses(self, step: StepBatches, work: StepContext) -> None:
        """Evaluate the losses on the stored outputs, and store their gradient if it is enabled."""
        if self._outputs is None or self._gradients is None:  # not the last pipeline rank
            return
        rows = slice(1, 1 + step.samples)
        outputs = self._outputs[rows]
        if self._mesh.data_size > 1:  # each row is zero on all data ranks but one
            dist.all_reduce(outputs, group=self._mesh.groups["data"])
        outputs = outputs.detach().requires_grad_(torch.is_grad_enabled())
        for losses in self._task.compute_global_losses(self._job, outputs, step.global_samples):
            if sorted(losses) != work.loss_names:
                raise UserError(
                    f"compute_global_losses yields the losses {sorted(losses)}, but batch.counts "
                    f"has the keys {work.loss_names}."
                )
            sums = torch.stack([losses[name].float() for name in work.loss_names])
            if sums.requires_grad:  # later terms may share a part of the graph
                (sums * work.factors).sum().backward(retain_graph=True)
            if self._mesh.data_rank == 0:  # every data rank computes the same sums
                work.sums += sums.detach()
        self._gradients[rows] = 0 if outputs.grad is None else outputs.grad


class _CachedGradient(torch.autograd.Function):
    """Returns zero. Its backward pass returns `gradients[rows]`, as that buffer is by then."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, rows: Tensor, gradients: Tensor) -> Tensor:
        ctx.rows = rows
        ctx.gradients = gradients
        return outputs.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gradients[ctx.rows], None, None
