"""The edge side of split fine-tuning: runs the training loop and sends commands to the server.

Each micro-batch requires four messages: hidden states to the server, logits to the edge, the
logits' gradient to the server, and the hidden states' gradient to the edge.
"""

import signal
from collections import deque
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.split_config import SplitConfig
from megatron_ext.parallel import Stage
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.split.model import (
    SplitBatch,
    SplitClassifier,
    allocate_gradients,
    backpropagate_gradient,
    get_tied_gradients,
)
from megatron_ext.training.step.stage_module import StageModule, StepContext
from megatron_ext.training.task import Job, Task
from megatron_ext.training.trainer import StepResult, Trainer
from megatron_ext.transport.channel import Channel
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# The maximum number of in-flight micro-batches. Each micro-batch has one message in transit, so
# queues of this capacity never block.
IN_FLIGHT = 4


class EdgeTrainer(Trainer):
    """Trains the first blocks, and synchronizes the gradient norm and updates with the server."""

    def __init__(self, job: Job, task: Task, mesh: Mesh, split: SplitConfig, server: Channel):
        super().__init__(job, task, mesh)
        self._server = server
        self._logged_bytes = (0, 0)
        self.runner = self._split_runner = SplitRunner(self.modules[0], split, server)

    def finish_gradients(self) -> Tensor:
        (server_squared_norm, *tied), stop_reason = self._server.receive()
        for gradient, server_gradient in zip(get_tied_gradients(self), tied, strict=True):
            gradient += server_gradient
        if stop_reason:
            logger.info(f"The server requested a stop: {stop_reason}.")
            signal.raise_signal(signal.SIGTERM)
        return super().finish_gradients() + server_squared_norm

    def apply_update(self, result: StepResult) -> StepResult:
        command = ["update", result.samples, result.skipped]
        self._server.send(result.norm, *get_tied_gradients(self), header=command)
        return super().apply_update(result)

    def skip_samples(self, sample_count: int) -> None:
        self._server.send(header=["skip", sample_count])
        super().skip_samples(sample_count)

    def read_traffic(self) -> dict[str, int]:
        """Return the bytes sent and received since the previous call."""
        sent, received = self._logged_bytes
        server = self._server
        self._logged_bytes = (server.bytes_sent, server.bytes_received)
        return {
            "bytes_sent": server.bytes_sent - sent,
            "bytes_received": server.bytes_received - received,
        }

    def log_total_traffic(self) -> None:
        """Log the run's traffic, compared with sending padded fp32 hidden states."""
        sent = self._server.bytes_sent
        received = self._server.bytes_received
        if not self._split_runner.transfer_count:
            return
        length = self.job.settings.batch.seq_length
        padded = 4 * self._split_runner.transfer_count * length * self.job.model.hidden_size
        logger.info(
            f"The edge sent {sent:,} bytes and received {received:,}. Hidden states in fp32, "
            f"padded to {length} tokens, would require {padded:,} bytes: "
            f"{padded / (sent + received):,.1f} times as many."
        )


class SplitRunner:
    """Runs a step's micro-batches, overlapping the edge's work with the server's."""

    def __init__(self, module: StageModule, split: SplitConfig, server: Channel) -> None:
        self._model = cast(SplitClassifier, module.model)
        self._split = split
        self._server = server
        self._head = StageModule(module.job, cast(Any, _ReceivedLogits()))
        self.transfer_count = 0  # Per-sample transfers of hidden states or their gradients.

    def train(self, work: StepContext) -> None:
        allocate_gradients(self._model)
        self._run_micro_batches(work, training=True)

    def evaluate(self, work: StepContext) -> None:
        self._run_micro_batches(work, training=False)

    def _run_micro_batches(self, work: StepContext, training: bool) -> None:
        """Run `work.batches`, prioritizing messages to the server over local backward passes."""
        work.batches = [batch for batch in work.batches if cast(SplitBatch, batch).lengths]
        self._head.start_step(work)
        self._head.train(training)
        unsent = deque(cast(list[SplitBatch], work.batches))
        unscored: deque[SplitBatch] = deque()
        outputs: deque[Tensor] = deque()
        gradients: deque[Tensor] = deque()
        while unsent or outputs:
            can_send = unsent and len(outputs) < IN_FLIGHT
            has_reply = len(gradients) < len(outputs) and self._server.has_message
            if has_reply or not (can_send or gradients):
                (values,), kind = self._server.receive()
                if kind == "gradient":
                    gradients.append(values)
                    continue
                self._compute_loss(values, unscored.popleft(), training)
                if not training:
                    outputs.popleft()
                elif not (unsent or unscored):
                    self._server.send(header=["finish"])  # `finish_gradients` receives the reply
            elif can_send:
                unscored.append(unsent.popleft())
                outputs.append(self._send_hidden_states(unscored[-1], training))
            else:
                backpropagate_gradient(outputs.popleft(), gradients.popleft())

    def _send_hidden_states(self, batch: SplitBatch, training: bool) -> Tensor:
        output = self._model(batch)[: self._model.count_boundary_rows(batch)[0]]
        seed = int(cast(Tensor, batch.seed)) if training else None
        self._server.send(
            output, header=["forward", batch.lengths, seed], bits=self._split.split_bits
        )
        self.transfer_count += len(batch.lengths) * (1 + training)
        return output

    def _compute_loss(self, logits: Tensor, batch: SplitBatch, training: bool) -> None:
        padding = len(batch.first_rows) - len(logits)
        loss = self._head(F.pad(logits.requires_grad_(training), (0, 0, 0, padding)))
        if training:
            self._server.send(*torch.autograd.grad(loss, logits), header=["backward"])


class _ReceivedLogits(nn.Module):
    """Replaces the server's blocks in the task's `forward_step`, which computes the loss."""

    stage = Stage(1, 2)
    stream_count = 1

    def input_rows(self, batch: SplitBatch) -> int:
        return len(batch.first_rows)

    def forward(self, _batch: SplitBatch, logits: Tensor) -> Tensor:
        return logits

    def logits(self, logits: Tensor, _batch: SplitBatch) -> Tensor:
        return logits
