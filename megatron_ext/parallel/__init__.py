"""Process groups of a job, and tensor-parallel layers."""

from megatron_ext.parallel.cross_entropy import IGNORE_INDEX, vocab_parallel_cross_entropy
from megatron_ext.parallel.layers import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from megatron_ext.parallel.stages import Stage
from megatron_ext.parallel.tensor_group import TensorGroup

__all__ = [
    "IGNORE_INDEX",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "Stage",
    "TensorGroup",
    "VocabParallelEmbedding",
    "vocab_parallel_cross_entropy",
]
