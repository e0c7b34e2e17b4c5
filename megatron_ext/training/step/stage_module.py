"""A stage's forward step as an `nn.Module`, for FSDP2 and the pipeline schedules to call."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.data.packing import PackedBatch
from megatron_ext.models import StageModel
from megatron_ext.training.step.buckets import GradientReducer
from megatron_ext.training.step.graphs import StageGraphs, StageInputs, StageOutputs
from megatron_ext.training.task import ForwardStep, Job
from megatron_ext.utils.errors import UserError


@dataclass
class StepContext:
    """This rank's micro-batches of one step. Each tensor has one element per loss name."""

    batches: list[PackedBatch]
    forward_step: ForwardStep
    loss_names: list[str]
    factors: Tensor  # weight x loss scale / targets in the global batch
    sums: Tensor = field(init=False)  # this rank's accumulated losses

    def __post_init__(self) -> None:
        self.sums = torch.zeros_like(self.factors)


class StageModule(nn.Module):
    """Runs `forward_step` on consecutive micro-batches of `work`, one per call."""

    work: StepContext

    def __init__(self, job: Job, model: StageModel) -> None:
        super().__init__()
        self.job = job
        self.model = model
        self.stage = model.stage
        self._sequence_shard_count = (
            self.stage.tensor.size if self.stage.tensor.sequence_parallel else 1
        )
        batch = job.settings.batch
        # A schedule needs a fixed shape between stages, so use the largest that can occur.
        max_row_count = model.stream_count * job.packer.get_max_rows(
            batch.micro_batch_size * batch.sample_tokens,
            array_count=2 if batch.decoder_seq_length else 1,
        )
        self.boundary_shape = (max_row_count // self._sequence_shard_count, job.model.hidden_size)
        self.reducer: GradientReducer | None = None  # set if there are multiple data ranks
        self.graphs: StageGraphs | None = None  # set if CUDA graph capture is supported
        self._next_batch_index = 0

    def start_step(self, work: StepContext) -> None:
        """Start a step with the micro-batches of `work`."""
        self.work = work
        self._next_batch_index = 0

    def forward(self, received: Tensor | None) -> Tensor:
        """Run the next micro-batch. Return padded hidden states, or the loss on the last stage."""
        work = self.work
        inputs = StageInputs(
            work.batches[self._next_batch_index],
            None if self.stage.is_first else received,
            work.factors,
        )
        self._next_batch_index += 1
        is_training = torch.is_grad_enabled()
        reduces_gradients = is_training and self._next_batch_index == len(work.batches)
        result = None
        if self.graphs and is_training:
            result = self.graphs.replay(inputs, reduces_gradients)
        if result is None:
            result = self.run_forward_step(inputs)
            if self.reducer and reduces_gradients:
                self.reducer.register_backward_hooks(result[0], self.reducer.reduce_next_bucket)
        output, losses = result
        if losses is not None:
            work.sums += losses
        return output

    def run_forward_step(self, inputs: StageInputs) -> StageOutputs:
        """Run the task's `forward_step` on `inputs`. A CUDA graph can capture this method."""
        batch, hidden, factors = inputs
        loss_names = self.work.loss_names
        if hidden is not None:
            hidden = hidden[: self.model.input_rows(batch) // self._sequence_shard_count]
        output = self.work.forward_step(self.job, self.model, batch, hidden)
        if isinstance(output, Tensor) and not self.stage.is_last:
            return F.pad(output, (0, 0, 0, self.boundary_shape[0] - len(output))), None
        if not (self.stage.is_last and isinstance(output, dict) and sorted(output) == loss_names):
            raise UserError(
                "forward_step must return a dict of summed losses on the last stage, with the keys "
                f"of batch.counts ({loss_names}), and the hidden state on every other stage."
            )
        losses = torch.stack([output[name].float() for name in loss_names])
        return (losses * factors).sum(), losses.detach()
