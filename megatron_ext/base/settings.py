"""The combined configuration of a training command."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.base.flags import Config
from megatron_ext.base.objective_config import ObjectiveConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.base.training_config import (
    BatchConfig,
    LogConfig,
    OptimizerConfig,
    PrecisionConfig,
    StopConfig,
)

if TYPE_CHECKING:  # pretraining does not import the fine-tuning and decoding configs
    from megatron_ext.base.finetune_config import FinetuneConfig


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every config of a training command except the model's, which may come from a checkpoint."""

    data: DataConfig
    tokenizer: TokenizerConfig
    batch: BatchConfig
    optimizer: OptimizerConfig
    optimizer_options: Config | None = None  # the flags of a registered optimizer
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    logging: LogConfig = field(default_factory=LogConfig)
    checkpoints: CheckpointConfig = field(default_factory=CheckpointConfig)
    stopping: StopConfig = field(default_factory=StopConfig)
    objective: ObjectiveConfig | None = None  # only for encoder-decoder pretraining
    finetuning: FinetuneConfig | None = None
