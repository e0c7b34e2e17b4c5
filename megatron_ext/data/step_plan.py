"""The sample indices of each step, and their partition into micro-batches."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from megatron_ext.base.training_config import BatchConfig
from megatron_ext.utils.errors import UserError


@dataclass(frozen=True)
class BatchSizeSchedule:
    """The global batch size schedule of a run.

    Args:
        config: The batch sizes, the ramp-up and the length of the run.
        data_size: The data-parallel size.

    Raises:
        UserError: The batch sizes are not divisible as the ramp-up and `data_size` require.
    """

    config: BatchConfig
    data_size: int

    def __post_init__(self) -> None:
        if self.config.epoch_samples:  # Epoch-based training supports any batch size.
            return
        sizes = [
            ("--step-batch-size-schedule: batch size", stage.batch_size)
            for stage in self.config.batch_size_stages
        ] or [("--global-batch-size", self.final_size)]
        if self.config.rampup_batch_size:
            start_size, increment, rampup_samples = self.config.rampup_batch_size
            if (
                min(start_size, increment) < 1
                or rampup_samples < 0
                or start_size > self.final_size
                or (self.final_size - start_size) % increment
            ):
                raise UserError(
                    f"--rampup-batch-size {start_size} {increment} {rampup_samples} must reach "
                    f"--global-batch-size {self.final_size} from a positive start size, in an "
                    "integer number of positive increments."
                )
            sizes.append(("--rampup-batch-size: start size", start_size))
            sizes.append(("--rampup-batch-size: increment", increment))
        for name, size in sizes:
            if size % self.unit_size:
                raise UserError(
                    f"{name} {size} is not a multiple of --micro-batch-size "
                    f"{self.config.micro_batch_size} x {self.data_size} data-parallel rank(s). "
                    f"The next multiple is {-(-size // self.unit_size) * self.unit_size}."
                )

    @property
    def unit_size(self) -> int:
        """The number of samples in one micro-batch on every data-parallel rank."""
        return self.config.micro_batch_size * self.data_size

    @property
    def final_size(self) -> int:
        """The global batch size after the ramp-up, or in the last stage of the step schedule."""
        return self.config.global_batch_size or self.unit_size

    def count_samples(self, step_count: int) -> int:
        """Return the sample count of the first `step_count` steps, ignoring --rampup-batch-size.

        If `config.epoch_samples` is set, the last batch of each epoch may be partial.
        """
        if stages := self.config.batch_size_stages:
            sample_count = 0
            for stage, next_stage in pairwise(stages):
                remaining_samples = max(0, next_stage.start_samples - sample_count)
                stage_steps = min(step_count, -(-remaining_samples // stage.batch_size))
                sample_count += stage_steps * stage.batch_size
                step_count -= stage_steps
            return sample_count + step_count * self.final_size
        epoch_samples = self.config.epoch_samples or self.final_size
        epoch_count, remaining_steps = divmod(step_count, -(-epoch_samples // self.final_size))
        return epoch_count * epoch_samples + remaining_steps * self.final_size

    def count_run_samples(self) -> int:
        """Return the length of the run in samples."""
        return self.config.train_samples or self.count_samples(self.config.train_iters or 0)

    def get_batch_size(self, consumed_samples: int) -> int:
        """Return the size of the global batch that follows `consumed_samples` samples."""
        if self.config.epoch_samples:
            return min(self.final_size, self._get_epoch_end(consumed_samples) - consumed_samples)
        for stage in reversed(self.config.batch_size_stages):
            if consumed_samples >= stage.start_samples:
                return stage.batch_size
        rampup = self.config.rampup_batch_size or (self.final_size, 0, 0)
        start_size, increment, rampup_samples = rampup
        if consumed_samples >= rampup_samples:
            return self.final_size
        increment_count = (self.final_size - start_size) // increment
        return start_size + consumed_samples * increment_count // rampup_samples * increment

    def get_last_iteration(self, iteration: int, consumed_samples: int) -> int:
        """Return the run's final iteration number. Pretraining drops a partial last batch.

        Args:
            iteration: The number of completed iterations.
            consumed_samples: The number of samples in the completed iterations.
        """
        train_samples = self.config.train_samples
        if train_samples is None:
            return self.config.train_iters or 0
        if self.config.epoch_samples:
            while consumed_samples < train_samples:
                epoch_end = self._get_epoch_end(consumed_samples)
                iteration += -(-(epoch_end - consumed_samples) // self.final_size)
                consumed_samples = epoch_end
            return iteration
        for stage, next_stage in pairwise(self.config.batch_size_stages):
            if consumed_samples < next_stage.start_samples:
                stage_steps = -(-(next_stage.start_samples - consumed_samples) // stage.batch_size)
                available_steps = max(0, train_samples - consumed_samples) // stage.batch_size
                if available_steps < stage_steps:
                    return iteration + available_steps
                iteration += stage_steps
                consumed_samples += stage_steps * stage.batch_size
        size = self.get_batch_size(consumed_samples)
        while size < self.final_size and consumed_samples + size <= train_samples:
            iteration += 1
            consumed_samples += size
            size = self.get_batch_size(consumed_samples)
        return iteration + max(0, train_samples - consumed_samples) // self.final_size

    def iterate_steps(self, iteration: int, consumed_samples: int) -> Iterator[tuple[int, range]]:
        """Yield the 1-based number and the sample indices of each iteration after `iteration`."""
        last_iteration = self.get_last_iteration(iteration, consumed_samples)
        for next_iteration in range(iteration + 1, last_iteration + 1):
            size = self.get_batch_size(consumed_samples)
            yield next_iteration, range(consumed_samples, consumed_samples + size)
            consumed_samples += size

    def _get_epoch_end(self, consumed_samples: int) -> int:
        epoch_samples = self.config.epoch_samples
        assert epoch_samples
        epoch_end = consumed_samples + epoch_samples - consumed_samples % epoch_samples
        return min(epoch_end, self.config.train_samples or epoch_end)


def partition_by_length(lengths: np.ndarray, partition_count: int) -> list[np.ndarray]:
    """Partition sample indices so that the partitions have nearly equal token counts.

    Samples are assigned in descending order of length, each to the partition with the fewest
    tokens. For m * `partition_count` samples of at most S tokens, no partition exceeds m * S.

    Args:
        lengths: The token count of each sample.
        partition_count: The number of partitions. A partition may be empty.

    Returns:
        The ascending indices into `lengths` of each partition.
    """
    heap = [(0, partition) for partition in range(partition_count)]
    assignments = np.empty(len(lengths), dtype=np.int64)
    for index in np.argsort(-lengths, kind="stable").tolist():
        token_count, partition = heap[0]
        assignments[index] = partition
        heapq.heapreplace(heap, (token_count + int(lengths[index]), partition))
    order = np.argsort(assignments, kind="stable")
    return np.split(order, np.cumsum(np.bincount(assignments, minlength=partition_count))[:-1])


def partition_into_micro_batches(
    lengths: np.ndarray, data_size: int, max_tokens: int, min_count_per_rank: int = 1
) -> list[np.ndarray]:
    """Call `partition_by_length` with as few micro-batches as `max_tokens` allows.

    Args:
        lengths: The token count of each sample.
        data_size: The data-parallel size. Every rank gets the same number of micro-batches.
        max_tokens: The token limit of a micro-batch that has more than one sample.
        min_count_per_rank: The minimum number of micro-batches on each rank.
    """
    count_per_rank = max(min_count_per_rank, -(-int(lengths.sum()) // (data_size * max_tokens)))
    while True:
        partitions = partition_by_length(lengths, count_per_rank * data_size)
        if all(len(indices) < 2 or lengths[indices].sum() <= max_tokens for indices in partitions):
            return partitions
        count_per_rank += 1 + count_per_rank // 16
