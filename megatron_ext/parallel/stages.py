"""Pipeline stages, and the assignment of blocks to them."""

from dataclasses import dataclass, field

from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.parallel.tensor_group import ONE_RANK, TensorGroup


@dataclass(frozen=True)
class Stage:
    """A pipeline stage and its parallel layout. `Stage()` is the full model on one rank.

    Attributes:
        index: The stage's position in the pipeline.
        count: The number of stages, including virtual ones.
        tensor: The tensor-parallel group.
        layout: The job's parallel configuration.
    """

    index: int = 0
    count: int = 1
    tensor: TensorGroup = ONE_RANK
    layout: ParallelConfig = field(default_factory=ParallelConfig)

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def partition_layers(self, costs: list[float]) -> list[range]:
        """Return the range of block indices of every stage.

        Args:
            costs: The cost of each block, including any embedding or head on the same stage.
        """
        if self.layout.num_layers_per_virtual_pipeline_stage:
            costs = [1.0] * len(costs)
        return partition_costs(costs, self.count)


def partition_costs(costs: list[float], partition_count: int) -> list[range]:
    """Partition `costs` into `partition_count` non-empty ranges, minimizing the largest sum."""

    def partition_greedily(max_cost: float) -> list[range]:
        # Fill the last stage first: in a 1F1B schedule the first stages hold the most activations.
        ranges = []
        stop = len(costs)
        for stages_before in reversed(range(partition_count)):
            start = stop - 1
            total = costs[stop - 1]
            while start > stages_before and total + costs[start - 1] <= max_cost:
                start -= 1
                total += costs[start]
            ranges.append(range(start, stop))
            stop = start
        return ranges[::-1]

    low = max(costs)
    high = 2 * sum(costs)
    for _ in range(60):
        middle = (low + high) / 2
        if partition_greedily(middle)[0].start == 0:
            high = middle
        else:
            low = middle
    return partition_greedily(high)
