"""The interface between a model and the training loop, and weight initialization."""

from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.parallel import Stage
from megatron_ext.parallel.shards import get_local_region, get_local_storage
from megatron_ext.utils.seeds import derive_seed

# Values per random generator. A rank samples only the chunks that overlap its local shard.
_CHUNK_SIZE = 2**20


class StageModel(nn.Module):
    """One pipeline stage of a model. Its parameters have the same names in every layout.

    Args:
        config: The model's architecture.
        stage: The pipeline stage and its tensor group. Default: the entire model on one rank.

    Attributes:
        stream_count: The maximum number of rows that a stage sends for each token of a batch.
    """

    stream_count = 1

    def __init__(self, config: ModelConfig, stage: Stage | None = None) -> None:
        super().__init__()
        self.config = config
        self.stage = stage or Stage()

    def ties(self) -> dict[str, set[int]]:
        """Return the indices of the stages that hold each tied parameter.

        Every stage must return the same value.
        """
        return {}

    def input_rows(self, batch: Any) -> int:
        """Return the number of rows that the previous stage sends, before sequence parallelism."""
        return batch.rows

    def sees_split_rows(self, name: str) -> bool:
        """Return whether the replicated parameter `name` is in the sequence-parallel region.

        Each tensor rank applies such a parameter to its own rows, so its gradient is all-reduced.
        """
        return False

    def init_std(self, name: str) -> float:
        """Return the standard deviation with which the matrix `name` is initialized."""
        return self.config.init_method_std

    def initialize(self, name: str, parameter: Tensor, seed: int) -> None:
        """Initialize the local shard of a parameter.

        Matrices are normally distributed, vectors named `weight` are 1, and other vectors are 0.

        Args:
            name: The parameter's name in the state dict.
            parameter: The parameter, which may be a DTensor.
            seed: The run's seed.
        """
        if parameter.ndim < 2:
            get_local_storage(parameter).fill_(name.endswith("weight"))
        else:
            initialize_normal(parameter, self.init_std(name), derive_seed(seed, name))


def initialize_normal(parameter: Tensor, std: float, seed: int) -> None:
    """Fill the local shard from N(0, std²), with values independent of the sharding and device."""
    shard = get_local_storage(parameter)
    rows, *columns = get_local_region(parameter)
    chunk_rows = max(1, _CHUNK_SIZE // parameter.shape[1:].numel())
    for chunk_start in range(rows.start - rows.start % chunk_rows, rows.stop, chunk_rows):
        generator = torch.Generator().manual_seed(derive_seed(seed, chunk_start))
        row_count = min(chunk_rows, parameter.shape[0] - chunk_start)
        chunk = torch.empty(row_count, *parameter.shape[1:]).normal_(std=std, generator=generator)
        start = max(chunk_start, rows.start)
        stop = min(chunk_start + row_count, rows.stop)
        values = chunk[start - chunk_start : stop - chunk_start, *columns]
        shard[start - rows.start : stop - rows.start] = values
