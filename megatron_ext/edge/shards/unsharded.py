"""Fine-tuned models that `infer` runs in one process: those with a decoder, or a custom class."""

from collections.abc import Callable
from typing import Any

import torch

from megatron_ext.base.finetune_config import PredictorConfig
from megatron_ext.base.inference_config import ShardConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.checkpoint import ModelSource
from megatron_ext.edge.inputs.base import MicroBatch
from megatron_ext.edge.inputs.task_records import UntokenizedTaskReader
from megatron_ext.edge.shards.base import Shard, ShardedModel
from megatron_ext.parallel.mesh import Mesh
from megatron_ext.tasks.predictor import Predictor
from megatron_ext.utils.errors import UserError


class UnshardedModel(ShardedModel):
    """A model with a single layer, which cannot be loaded as a shard."""

    reader: UntokenizedTaskReader

    def __init__(self, source: ModelSource) -> None:
        self.name = source.name
        self.weights = source.weights
        self.labels = source.config.labels or None
        self.layer_weight_names = [list(source.weights)]
        self.reader = UntokenizedTaskReader(source)

    def create_sharding_error(self) -> UserError:
        """Return the error for an attempt to shard this model."""
        return UserError(
            f"{self.name} cannot be sharded, since its task, {self.reader.task.name}, is not an "
            "encoder with a head. Run infer in one process, without --partition, --schedule or "
            "--quant."
        )

    def load_predictor(self, config: ShardConfig) -> Callable[[MicroBatch], list[dict[str, Any]]]:
        """Load the entire model, and return a function from a micro-batch to its rows."""
        reader = self.reader
        precision = PredictorConfig(
            load=config.load, bf16=config.bf16, fp16=config.fp16, int8=config.int8
        )
        mesh = Mesh(ParallelConfig(device=config.device), single_process=True)
        trainer = Predictor(reader.task, reader.inputs, precision, mesh).trainer

        def predict_rows(batch: MicroBatch) -> list[dict[str, Any]]:
            records = [pending.record for pending in batch.rows]
            rows = reader.task.predict_rows(trainer, reader.inputs, records)
            return [
                {**pending.fields, **row} for pending, row in zip(batch.rows, rows, strict=True)
            ]

        return predict_rows

    def _build_shard(
        self, layer_indices: range, device: torch.device, dtype: torch.dtype, int8: bool
    ) -> Shard:
        raise self.create_sharding_error()
