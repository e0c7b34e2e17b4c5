"""The data loader, which builds this data-parallel rank's micro-batches for each step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import DataLoader

from megatron_ext.base.training_config import BatchConfig
from megatron_ext.data.packing import PackedBatch
from megatron_ext.data.samples import Sample, Samples
from megatron_ext.data.step_plan import partition_by_length, partition_into_micro_batches
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.launchers import ignore_termination_signals
from megatron_ext.utils.seeds import derive_seed

_DEFAULT_GPU_WORKER_COUNT = 2


@dataclass
class StepBatches:
    """The micro-batches of one data-parallel rank in one step."""

    batches: list[PackedBatch]
    samples: int  # the sample count of the global batch
    tokens: int  # the token count of the global batch, excluding padding
    partitions: Sequence[np.ndarray] = ()  # each micro-batch's indices into the global batch
    global_samples: Sequence[Sample] = ()  # the entire global batch, if the loader includes it

    def pin_memory(self) -> StepBatches:
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])


class StepLoader:
    """Partitions each global batch into micro-batches, and packs this rank's micro-batches.

    Every rank computes the same partition from the sample lengths, so no data is communicated.

    Args:
        samples: The sample stream.
        get_batch: Packs the samples of one micro-batch.
        config: The batch sizes, the sequence length and the seed.
        mesh: The parallel layout and this rank's coordinates in it.
        includes_global_samples: Whether each step also has the samples of all other ranks.
    """

    def __init__(
        self,
        samples: Samples,
        get_batch: Callable[[Sequence[Sample]], PackedBatch],
        config: BatchConfig,
        mesh: Mesh,
        includes_global_samples: bool = False,
    ) -> None:
        self.samples = samples
        self.get_batch = get_batch
        self.config = config
        self.mesh = mesh
        self.includes_global_samples = includes_global_samples

    def __getitem__(self, step: tuple[int, range]) -> StepBatches:
        """Return the micro-batches of `step`: an iteration number and its sample indices."""
        iteration, sample_range = step
        indices = np.arange(sample_range.start, sample_range.stop, dtype=np.int64)
        lengths = np.asarray(self.samples.lengths(indices))
        if lengths.max(initial=0) > self.config.sample_tokens:
            raise UserError(
                f"Sample {indices[lengths.argmax()]} has {lengths.max()} tokens, more than "
                f"--seq-length {self.config.seq_length}. Truncate it in the dataset, or increase "
                "--seq-length."
            )
        data_rank = self.mesh.data_rank
        local_partitions = self._partition_samples(lengths)[data_rank :: self.mesh.data_size]
        batches = []
        for batch_index, partition in enumerate(local_partitions):
            batch = self.get_batch(self.samples.take(indices[partition]))
            seed = derive_seed(self.config.seed, iteration, data_rank, batch_index)
            batch.seed = torch.tensor(seed)
            batches.append(batch)
        global_samples = self.samples.take(indices) if self.includes_global_samples else ()
        token_count = int(lengths.sum())
        return StepBatches(batches, len(indices), token_count, local_partitions, global_samples)

    def iterate_steps(self, steps: Iterable[tuple[int, range]]) -> Iterator[StepBatches]:
        """Iterate over `steps`. On a GPU, workers prefetch the batches into pinned memory."""
        is_on_gpu = self.mesh.device.type == "cuda"
        worker_count = self.config.num_workers
        if worker_count is None:
            worker_count = _DEFAULT_GPU_WORKER_COUNT if is_on_gpu else 0
        if not worker_count:
            return map(self.__getitem__, steps)
        loader: DataLoader[StepBatches] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=steps,
            num_workers=worker_count,
            pin_memory=is_on_gpu,
            timeout=self.mesh.timeout.total_seconds(),
            worker_init_fn=ignore_termination_signals,
            multiprocessing_context="fork",  # so that users' providers need not be picklable
        )
        return _report_worker_timeout(iter(loader))

    def _partition_samples(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Return the indices into `lengths` of each micro-batch, for all data-parallel ranks."""
        micro_batch_size = self.config.micro_batch_size
        data_size = self.mesh.data_size
        layout = self.mesh.config
        if layout.pipeline_size == 1:
            max_tokens = micro_batch_size * self.config.sample_tokens
            return partition_into_micro_batches(
                lengths, data_size, max_tokens, self.config.min_micro_batches
            )
        # A pipeline schedule has a fixed number of micro-batches, at least one for each stage.
        count_per_rank = -(-len(lengths) // (micro_batch_size * data_size))
        count_per_rank = max(count_per_rank, layout.pipeline_size)
        if layout.num_layers_per_virtual_pipeline_stage:
            count_per_rank += -count_per_rank % layout.pipeline_size
        return partition_by_length(lengths, count_per_rank * data_size)


def _report_worker_timeout(batches: Iterator[StepBatches]) -> Iterator[StepBatches]:
    try:
        yield from batches
    except RuntimeError as error:
        if not str(error).startswith("DataLoader timed out"):
            raise
        raise UserError(
            f"{error}: a worker has stalled. Check the data's file system, or increase "
            "--distributed-timeout-minutes."
        ) from None
