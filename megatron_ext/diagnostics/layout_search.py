"""Estimates the cost of a parallel layout, and searches for layouts that fit in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.data.samples import Samples
from megatron_ext.diagnostics.memory_estimation import RankCost, fake_process_group, simulate_step
from megatron_ext.training.task import Job, Task
from megatron_ext.utils.errors import UserError

# A nominal cluster of 8-GPU nodes. These values only rank layouts, so only their ratios matter.
_FLOPS_PER_SECOND = 400e12
_BYTES_PER_SECOND = {"tensor": 300e9, "pipeline": 40e9, "data": 40e9}
_RANKS_PER_NODE = 8


@dataclass(frozen=True)
class Plan:
    """A layout and the simulated cost of one training step on its pipeline ranks."""

    layout: ParallelConfig
    ranks: dict[int, RankCost]  # by pipeline rank

    @property
    def peak(self) -> int:
        """The highest peak memory of any rank, in bytes."""
        return max(rank.peak for rank in self.ranks.values())

    @property
    def idle_fraction(self) -> float:
        """The fraction of time lost to the pipeline bubble and to load imbalance between ranks."""
        flops = [rank.flops for rank in self.ranks.values()]
        return 1 - sum(flops) / len(flops) / max(max(flops) * self._bubble_factor, 1)

    @property
    def seconds(self) -> float:
        """The step time on the nominal cluster: computation plus communication."""
        return max(
            rank.flops * self._bubble_factor / _FLOPS_PER_SECOND
            + sum(size / _BYTES_PER_SECOND[dimension] for dimension, size in rank.sent.items())
            for rank in self.ranks.values()
        )

    @property
    def _bubble_factor(self) -> float:
        """The factor by which filling and draining the pipeline lengthens a step."""
        first_rank = self.ranks[0]
        stage_pass_count = len(first_rank.stages) * first_rank.micro_batches
        return 1 + (self.layout.pipeline_size - 1) / stage_pass_count


@dataclass(frozen=True)
class Planner:
    """Simulates `job` on `world_size` fake ranks in different layouts."""

    job: Job
    task: Task
    samples: Samples
    world_size: int

    def simulate_layout(
        self,
        layout: ParallelConfig,
        pipeline_ranks: Iterable[int],
        memory_limit: float = float("inf"),
    ) -> Plan | None:
        """Simulate one step of `layout` on each of `pipeline_ranks`.

        Returns:
            The plan, or None if a rank needs more than `memory_limit` bytes.
        """
        layout.check_model(self.job.model)
        job = self.job.with_settings(parallel=layout)
        ranks = {}
        for pipeline_rank in pipeline_ranks:
            global_rank = pipeline_rank * self.world_size // layout.pipeline_size
            with fake_process_group(global_rank, self.world_size):
                cost = simulate_step(
                    job, self.task, self.samples, memory_limit, single_process=False
                )
            if cost is None:
                return None
            ranks[pipeline_rank] = cost
        return Plan(layout, ranks)

    def find_fitting_plans(self, memory_limit: float) -> Iterator[Plan]:
        """Yield the fastest plan within `memory_limit` bytes for each tensor and pipeline size.

        Plans are yielded in order of increasing model-parallel size.
        """
        sizes = [
            (tensor_size, pipeline_size)
            for tensor_size in range(1, _RANKS_PER_NODE + 1)
            for pipeline_size in range(1, self.world_size // tensor_size + 1)
            if self.world_size % (tensor_size * pipeline_size) == 0
        ]
        for tensor_size, pipeline_size in sorted(sizes, key=lambda pair: pair[0] * pair[1]):
            # The other intermediate stages need no more memory than stage 1.
            pipeline_ranks = sorted({0, min(1, pipeline_size - 1), pipeline_size - 1})
            try:
                plans = (
                    self.simulate_layout(layout, pipeline_ranks, memory_limit)
                    for layout in self._iterate_layout_options(tensor_size, pipeline_size)
                )
                if plan := next(filter(None, plans), None):
                    yield plan
            except UserError:  # these sizes cannot partition the model or the batch
                continue

    def _iterate_layout_options(
        self, tensor_size: int, pipeline_size: int
    ) -> Iterator[ParallelConfig]:
        """Yield layouts of `tensor_size` x `pipeline_size`, from fastest to lowest memory use."""
        has_data_ranks = tensor_size * pipeline_size < self.world_size
        layout = ParallelConfig(
            tensor_model_parallel_size=tensor_size,
            pipeline_model_parallel_size=pipeline_size,
            sequence_parallel=self.job.settings.parallel.sequence_parallel and tensor_size > 1,
            use_distributed_optimizer=has_data_ranks,
        )
        yield layout
        yield replace(layout, recompute_granularity="full")
        if has_data_ranks and pipeline_size == 1:
            layout = replace(layout, use_distributed_optimizer=False, use_torch_fsdp2=True)
            yield replace(layout, recompute_granularity="full")
