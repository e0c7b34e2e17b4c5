"""Execution of a step's micro-batches, sequentially or with a pipeline schedule."""

from typing import Any, Protocol

import torch

from megatron_ext.parallel.mesh import Mesh
from megatron_ext.training.step.stage_module import StageModule, StepContext
from megatron_ext.utils.errors import UserError


class StepRunner(Protocol):
    """Runs this rank's micro-batches of one step."""

    def train(self, work: StepContext) -> None:
        """Accumulate the losses in `work.sums`, and their gradients in the parameters."""

    def evaluate(self, work: StepContext) -> None:
        """Accumulate the losses in `work.sums`, without a backward pass."""


class SequentialRunner:
    """Runs micro-batches one at a time on a single pipeline stage."""

    def __init__(self, module: StageModule) -> None:
        self._module = module

    def train(self, work: StepContext) -> None:
        self._module.start_step(work)
        for _ in work.batches:
            self._module(None).backward()  # FSDP2 on a GPU needs an argument

    def evaluate(self, work: StepContext) -> None:
        self._module.start_step(work)
        for _ in work.batches:
            self._module(None)


class PipelineRunner:
    """Runs torch's 1F1B schedule, interleaved if this rank has several stages.

    Every stage builds the same micro-batches, so only hidden states are sent between stages.
    """

    def __init__(self, modules: list[StageModule], mesh: Mesh, dtype: torch.dtype) -> None:
        if mesh.device.type == "cuda" and mesh.config.distributed_backend == "gloo":
            raise UserError(
                "gloo cannot send CUDA tensors between pipeline stages. Remove "
                "--distributed-backend gloo and use one GPU per rank, or pass --device cpu."
            )
        self._modules = modules
        self._mesh = mesh
        self._dtype = dtype
        self._schedule: Any = None
        self._schedule_key: tuple[int, bool] | None = None

    def train(self, work: StepContext) -> None:
        self._run_schedule(work, training=True)

    def evaluate(self, work: StepContext) -> None:
        self._run_schedule(work, training=False)

    def _run_schedule(self, work: StepContext, training: bool) -> None:
        if self._schedule_key != (len(work.batches), training):
            self._schedule = None  # free its buffers first
            self._schedule = self._create_schedule(len(work.batches))
            self._schedule_key = (len(work.batches), training)
        for module in self._modules:
            module.start_step(work)
        # A placeholder for the input and target, which the schedule splits into micro-batches.
        indices = torch.arange(len(work.batches))
        inputs = [indices] if self._modules[0].stage.is_first else []
        run_schedule = self._schedule.step if training else self._schedule.eval
        run_schedule(*inputs, target=indices, return_outputs=False)

    def _create_schedule(self, micro_batch_count: int) -> Any:
        from torch.distributed import pipelining  # slow to import

        stages: list[Any] = []
        for module in self._modules:
            boundary = torch.empty(module.boundary_shape, dtype=self._dtype, device="meta")
            boundary.requires_grad_()
            index = torch.empty(1, dtype=torch.int64, device="meta")
            loss = torch.empty((), device="meta", requires_grad=True)
            stages.append(
                pipelining.PipelineStage(
                    module,
                    module.stage.index,
                    module.stage.count,
                    self._mesh.device,
                    input_args=(index if module.stage.is_first else boundary,),
                    output_args=(loss if module.stage.is_last else boundary,),
                    group=self._mesh.groups["pipeline"],
                )
            )
        options: dict[str, Any] = {"loss_fn": lambda loss, _: loss, "scale_grads": False}
        if len(stages) == 1:
            return pipelining.Schedule1F1B(stages[0], micro_batch_count, **options)
        return pipelining.ScheduleInterleaved1F1B(stages, micro_batch_count, **options)
