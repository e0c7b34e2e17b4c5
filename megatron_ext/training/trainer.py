"""This rank's model and optimizer, with the training step and the evaluation pass."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from megatron_ext.data.loader import StepBatches, StepLoader
from megatron_ext.data.packing import PackedBatch
from megatron_ext.data.samples import Sample, Samples
from megatron_ext.data.step_plan import BatchSizeSchedule
from megatron_ext.inference.concurrency import map_batches
from megatron_ext.models import StageModel
from megatron_ext.ops.copies import to_device
from megatron_ext.optim.grad_scaler import GradScaler
from megatron_ext.optim.lr_schedule import LearningRateSchedule
from megatron_ext.optim.registry import get_optimizer_type
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.training.global_loss import GlobalLossRunner
from megatron_ext.training.step.gradients import GradientSync
from megatron_ext.training.step.replay import CudaGraphManager
from megatron_ext.training.step.runners import PipelineRunner, SequentialRunner, StepRunner
from megatron_ext.training.step.stage_module import StageModule, StepContext
from megatron_ext.training.step.weights import Weights
from megatron_ext.training.task import ForwardStep, Job, Task
from megatron_ext.utils.errors import UserError


@dataclass
class Progress:
    """The state that resuming needs besides the weights and the optimizer state."""

    iteration: int = 0
    consumed_samples: int = 0
    scheduled_samples: int = 0  # excludes the samples of steps with `StepResult.skipped`
    loss_scale: GradScaler = field(default_factory=GradScaler)


@dataclass(frozen=True)
class StepResult:
    """The outcome of a step, equal on all ranks. `values` stays on the device until it is read."""

    iteration: int
    samples: int
    tokens: int
    loss_weights: dict[str, float]
    values: Tensor  # the gradient norm, then each loss's mean
    skipped: bool  # whether fp16 gradients overflowed, or --iterations-to-skip lists the step
    target_counts: dict[str, int] = field(default_factory=dict)  # of each loss

    @property
    def norm(self) -> Tensor:
        """The gradient norm. It is NaN if a loss is not finite, so that the update is skipped."""
        return self.values[0] + 0 * self.values[1:].sum()


class Trainer:
    """Allocates this rank's stages. The caller then initializes or loads their weights.

    Args:
        job: The run's configuration.
        task: Provides the model, the batches and the losses.
        mesh: The job's device mesh.
        is_frozen: Whether the model is only evaluated, and needs no gradients or optimizer state.
            One CPU process then evaluates several micro-batches at once.
    """

    def __init__(self, job: Job, task: Task, mesh: Mesh, is_frozen: bool = False) -> None:
        self.job = job
        self.task = task
        self.mesh = mesh
        self._is_frozen = is_frozen
        settings = job.settings
        self.sizes = BatchSizeSchedule(settings.batch, mesh.data_size)
        self.schedule = LearningRateSchedule(settings.optimizer, self.sizes)
        self.progress = Progress(loss_scale=GradScaler.from_config(settings.precision))
        with torch.device("meta"):
            models = [
                task.model_provider(job, stage) for stage in mesh.get_stages(job.model.total_layers)
            ]
        if is_frozen:
            models = [model.requires_grad_(False) for model in models]
        self.modules = [StageModule(job, model) for model in models]
        dtype = getattr(torch, settings.precision.dtype_name)
        self.weights = Weights(self.modules, mesh, dtype, settings.optimizer.optimizer_cpu_offload)
        self.optimizer = get_optimizer_type(settings.optimizer.optimizer)(
            self.weights.trained, settings.optimizer, settings.optimizer_options, mesh.device
        )
        self.gradients = GradientSync(self.weights.trained, models[0].ties(), mesh)
        self.runner: StepRunner = SequentialRunner(self.modules[0])
        if mesh.config.pipeline_size > 1:
            self.runner = PipelineRunner(self.modules, mesh, dtype)
        self.replay = CudaGraphManager(self.modules, mesh, dtype, task.replayable)
        self._global_loss = GlobalLossRunner(job, task, mesh, self.modules, self.runner)

    def run_step(self, step: StepBatches) -> StepResult:
        """Train on one global batch."""
        return self.apply_update(self.compute_gradients(step))

    def compute_gradients(self, step: StepBatches) -> StepResult:
        """Compute the reduced gradients. They are multiplied by the loss scale, and not clipped."""
        loss_scale = self.progress.loss_scale.value
        target_counts = self._count_global_targets(step)
        loss_weights = {name: step.batches[0].weights.get(name, 1.0) for name in target_counts}
        # Dividing by the global batch's target count makes the result independent of the layout.
        reciprocals = [1 / max(count, 1) for count in target_counts.values()]
        factors = [
            reciprocal * weight * loss_scale
            for reciprocal, weight in zip(reciprocals, loss_weights.values(), strict=True)
        ]
        with self.replay.run_step():
            work = self._run_passes(step, factors)
        device = self.mesh.device
        means = self._zero_duplicates(work.sums) * to_device(torch.tensor(reciprocals), device)
        totals = self.mesh.all_reduce_on_device(torch.cat([self.finish_gradients()[None], means]))
        totals[0] = totals[0].sqrt() / loss_scale
        # Only fp16 synchronizes with the device: its schedule and scale depend on the outcome.
        skipped = self.job.settings.precision.fp16 and not totals[0].isfinite().item()
        return StepResult(
            self.progress.iteration + 1,
            step.samples,
            step.tokens,
            loss_weights,
            totals,
            skipped,
            target_counts,
        )

    def finish_gradients(self) -> Tensor:
        """Complete all gradient reductions. Returns this rank's term of the squared norm."""
        for module in self.modules:
            if module.reducer:
                module.reducer.finish()
        return self.gradients.finish_reduction()

    def apply_update(self, result: StepResult) -> StepResult:
        """Step the optimizer on the gradients of `result`, and advance `progress`."""
        progress = self.progress
        precision = self.job.settings.precision
        self.optimizer.step(self.learning_rate, result.norm, progress.loss_scale.value)
        self.weights.copy_main_params_to_model_params()
        self.weights.zero_grad()
        progress.iteration += 1
        progress.consumed_samples += result.samples
        progress.scheduled_samples += 0 if result.skipped else result.samples
        if precision.fp16:
            progress.loss_scale.update(result.skipped, precision)
        return result

    def skip_samples(self, sample_count: int) -> None:
        """Count a step of `sample_count` samples, which advances no weight and no schedule."""
        self.progress.iteration += 1
        self.progress.consumed_samples += sample_count

    @property
    def learning_rate(self) -> float:
        """The learning rate of the next step."""
        return self.schedule.get_learning_rate(self.progress.scheduled_samples)

    @torch.no_grad()
    def compute_losses(
        self, steps: Iterable[StepBatches], forward_step: ForwardStep | None = None
    ) -> dict[str, float]:
        """Run `steps` in evaluation mode.

        Args:
            steps: At least one global batch.
            forward_step: Replaces the task's `forward_step`.

        Returns:
            Each loss's mean over all targets, or NaN without any. "loss" is the weighted sum of
            the losses that have targets.
        """
        target_counts: Counter[str] = Counter()
        loss_weights: dict[str, float] = {}

        def count_targets(step: StepBatches) -> StepBatches:
            target_counts.update(self._count_global_targets(step))
            loss_weights.update(step.batches[0].weights)
            return step

        for module in self.modules:
            module.eval()
        loss_sums = list(self._evaluate_steps(map(count_targets, steps), forward_step))
        for module in self.modules:
            module.train(not self._is_frozen)  # other threads may be evaluating a frozen model
        local_totals = self._zero_duplicates(torch.stack(loss_sums).double().sum(0))
        totals = self.mesh.all_reduce_on_device(local_totals).tolist()
        means = {
            name: total / count
            for (name, count), total in zip(target_counts.items(), totals, strict=True)
            if count
        }
        weighted_sum = sum(mean * loss_weights.get(name, 1.0) for name, mean in means.items())
        return dict.fromkeys(["loss", *target_counts], math.nan) | (
            {"loss": weighted_sum, **means} if means else {}
        )

    @contextmanager
    def gather_models(self) -> Iterator[list[StageModel]]:
        """Yield this rank's stages, unsharded over data ranks, so each can run independently."""
        if not self.mesh.uses_fsdp:
            yield [module.model for module in self.modules]
            return
        from torch.distributed.fsdp import FSDPModule  # slow to import

        units = [
            unit
            for module in self.modules
            for unit in module.modules()
            if isinstance(unit, FSDPModule)
        ]
        for unit in units:
            unit.unshard()
        # Build new modules that share the weights but lack FSDP2's hooks, which run collectives.
        with torch.device("meta"):
            models = [self.task.model_provider(self.job, module.stage) for module in self.modules]
        for model, module in zip(models, self.modules, strict=True):
            weights = {name: weight.detach() for name, weight in module.model.named_parameters()}
            model.load_state_dict(weights, assign=True)
        yield models
        for unit in units:
            unit.reshard()

    def _evaluate_steps(
        self, steps: Iterable[StepBatches], forward_step: ForwardStep | None
    ) -> Iterator[Tensor]:
        """Yield this rank's loss sums, for each step or for each micro-batch."""
        if not self.task.has_global_loss:
            forward_step = forward_step or self.task.forward_step
        if not (self._is_frozen and forward_step and self.mesh.size == 1):
            for step in steps:
                yield self._run_passes(step, [0.0] * len(step.batches[0].counts), forward_step).sums
            return

        def evaluate_batch(batch: PackedBatch) -> Tensor:
            work = self._create_work([batch], forward_step, [0.0] * len(batch.counts))
            # A `StageModule` holds the current step, so each thread needs its own.
            SequentialRunner(StageModule(self.job, self.modules[0].model)).evaluate(work)
            return work.sums

        batches = (batch for step in steps for batch in step.batches)
        yield from map_batches(evaluate_batch, batches, self.mesh.device)

    def _run_passes(
        self, step: StepBatches, factors: list[float], forward_step: ForwardStep | None = None
    ) -> StepContext:
        """Run the forward passes of `step` and, if gradients are enabled, the backward passes."""
        if self.task.has_global_loss and forward_step is None:
            step = self._global_loss.add_buffer_rows(step)
            work = self._create_work(step.batches, self._global_loss.forward_step, factors)
            self._global_loss.run_step(step, work)
            return work
        work = self._create_work(step.batches, forward_step or self.task.forward_step, factors)
        run_pass = self.runner.train if torch.is_grad_enabled() else self.runner.evaluate
        run_pass(work)
        return work

    def _create_work(
        self, batches: list[PackedBatch], forward_step: ForwardStep, factors: list[float]
    ) -> StepContext:
        batches = [batch.to(self.mesh.device) for batch in batches]
        device_factors = to_device(torch.tensor(factors), self.mesh.device)
        return StepContext(batches, forward_step, sorted(batches[0].counts), device_factors)

    def _count_global_targets(self, step: StepBatches) -> dict[str, int]:
        names = sorted(step.batches[0].counts)
        if not names or any(sorted(batch.counts) != names for batch in step.batches):
            raise UserError(
                "get_batch must set the same `counts` names in every batch, including an empty one."
            )
        counts = [sum(int(batch.counts[name]) for batch in step.batches) for name in names]
        if self.mesh.data_size > 1:
            is_reporter = self.mesh.tensor.rank == self.mesh.pipeline_rank == 0
            counts = self.mesh.all_reduce_on_host([count * is_reporter for count in counts])
        return dict(zip(names, counts, strict=True))

    def _zero_duplicates(self, loss_sums: Tensor) -> Tensor:
        """Return `loss_sums` on tensor rank 0, and zeros on the ranks that duplicate it."""
        return loss_sums if self.mesh.tensor.rank == 0 else torch.zeros_like(loss_sums)


def create_loader(
    trainer: Trainer,
    samples: Samples,
    get_batch: Callable[[Job, Sequence[Sample]], PackedBatch] | None = None,
) -> StepLoader:
    """Return a loader of `samples`. `get_batch` replaces the task's method."""
    job = trainer.job
    pack_samples = partial(get_batch or trainer.task.get_batch, job)
    has_global_loss = trainer.task.has_global_loss and get_batch is None
    return StepLoader(samples, pack_samples, job.settings.batch, trainer.mesh, has_global_loss)
