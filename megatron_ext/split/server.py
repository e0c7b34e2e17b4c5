"""The split fine-tuning server, which holds no data and runs the commands that the edge sends."""

import os
from collections import deque
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.base.split_config import SplitConfig
from megatron_ext.checkpoint import directories
from megatron_ext.split.checkpoints import ServerCheckpoints
from megatron_ext.split.model import (
    SplitBatch,
    SplitClassifier,
    allocate_gradients,
    backpropagate_gradient,
    get_tied_gradients,
)
from megatron_ext.training.stopping import StopMonitor
from megatron_ext.training.trainer import StepResult, Trainer
from megatron_ext.transport.channel import Channel
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)


class Server:
    """Runs the last blocks and the classifier on the hidden states that the edge sends.

    Args:
        trainer: The server's part of the model, and its optimizer.
        checkpoints: The checkpoint writer for the server's part, run at the edge's request.
        split: The split configuration received from the edge.
        edge: The connection to the edge.
    """

    def __init__(
        self, trainer: Trainer, checkpoints: ServerCheckpoints, split: SplitConfig, edge: Channel
    ) -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._split = split
        self._edge = edge
        self._model = cast(SplitClassifier, trainer.modules[0].model)
        # The inputs and logits of micro-batches that await their backward pass, oldest first.
        self._pending: deque[tuple[Tensor, Tensor]] = deque()

    def serve_commands(self, stop_monitor: StopMonitor) -> None:
        """Execute the edge's commands until it sends "end"."""
        trainer = self._trainer
        edge = self._edge
        progress = trainer.progress
        settings = trainer.job.settings
        last_iteration = trainer.sizes.get_last_iteration(
            progress.iteration, progress.consumed_samples
        )
        _log_status(
            f"Serving {self._split.effective_flags}, in {settings.precision.dtype_name} on "
            f"{trainer.mesh.device.type}, after iteration {progress.iteration} of "
            f"{last_iteration}. The edge logs the losses and metrics."
        )
        while True:
            tensors, command = edge.receive()
            match command:
                case ["forward", lengths, seed]:
                    edge.send(self._compute_logits(tensors[0], lengths, seed), header="logits")
                case ["backward"]:
                    rows, logits = self._pending.popleft()
                    backpropagate_gradient(logits, tensors[0])
                    gradient = cast(Tensor, rows.grad)
                    edge.send(gradient, header="gradient", bits=self._split.gradient_bits)
                case ["finish"]:
                    flags = stop_monitor.get_local_flags()
                    reason = stop_monitor.get_stop_reason(progress.iteration + 1, flags)
                    edge.send(
                        trainer.finish_gradients(), *get_tied_gradients(trainer), header=reason
                    )
                case ["update", samples, skipped]:
                    norm, *tied = tensors
                    for gradient, total in zip(get_tied_gradients(trainer), tied, strict=True):
                        gradient.copy_(total)
                    iteration = progress.iteration + 1
                    trainer.apply_update(StepResult(iteration, samples, 0, {}, norm[None], skipped))
                    if iteration % settings.logging.log_interval == 0:
                        _log_status(f"Served iteration {iteration} of {last_iteration}.")
                case ["skip", sample_count]:
                    trainer.skip_samples(sample_count)
                case ["save"]:
                    self._checkpoints.start_save(trainer)
                case ["confirm", has_edge_saved]:
                    directory, error = self._checkpoints.confirm_save(has_edge_saved)
                    edge.send(header=error and str(error))
                    if has_edge_saved:
                        _log_status(str(error) if error else f"Saved {directory}.")
                case ["roll_back", iteration]:
                    self._checkpoints.exclude_checkpoints_after(iteration)
                    edge.send()
                case ["keep", iterations] if run := settings.checkpoints.save:
                    directories.delete_checkpoints_except(run, iterations)
                case ["end"]:
                    _log_status(
                        f"The run has ended, after iteration {progress.iteration} "
                        f"of {last_iteration}."
                    )
                    return

    def _compute_logits(self, rows: Tensor, lengths: list[int], seed: int | None) -> Tensor:
        """Return the logits for `rows`. `seed` is the dropout seed, or None during evaluation."""
        job = self._trainer.job
        model = self._model
        training = seed is not None
        samples = [{"tokens": np.zeros(length, np.int64)} for length in lengths]
        batch = cast(SplitBatch, self._trainer.task.get_batch(job, samples))
        batch.seed = torch.tensor(seed or 0)
        batch = batch.to(rows.device)
        token_count, row_count = model.count_boundary_rows(batch)
        if model.training != training:
            model.train(training)
        if training:
            allocate_gradients(model)
        with torch.set_grad_enabled(training):
            hidden = rows.requires_grad_(training).to(
                getattr(torch, job.settings.precision.dtype_name)
            )
            output = model(batch, F.pad(hidden, (0, 0, 0, row_count - token_count)))
            logits = model.logits(output, batch)[: len(lengths)]
        if training:
            self._pending.append((rows, logits))
        return logits


def _log_status(message: str) -> None:
    """Log `message`, unless one launcher started both sides and merges their output."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logger.info(message, extra=ANY_RANK)
