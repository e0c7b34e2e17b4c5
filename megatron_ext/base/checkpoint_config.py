"""Flags for loading, saving and converting checkpoints."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megatron_ext.base.flags import Config, flag
from megatron_ext.utils.errors import UserError

_DEFAULT_SAVE_MINUTES = 10


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Config):
    """The checkpoint that a training run starts from, and the checkpoints that it saves."""

    save: Path | None = flag(None, "Directory to write checkpoints to")
    load: Path | None = flag(None, "Run directory or iter_* directory to resume from")
    save_interval: int | None = flag(None, "Iterations between checkpoints", minimum=1)
    save_interval_in_mins: float | None = flag(
        None,
        "Minutes between checkpoints (default: 10 with --save and no --save-interval)",
        minimum=0,
    )
    keep_last: int | None = flag(None, "Keep only the best and the N newest checkpoints", minimum=1)
    pretrained_checkpoint: str | None = flag(
        None, "Initial weights: a native or Megatron-LM checkpoint, or a Hugging Face model"
    )
    bert_binary_head: bool = flag(False, "Add a sentence-order head if the loaded model has none")
    finetune: bool = flag(False, "Load only the weights from --load, and start at iteration 0")
    no_load_optim: bool = flag(
        False, "Reset the optimizer state on resume, unless this run saved that state"
    )
    no_save_optim: bool = flag(
        False, "Omit the optimizer state; with Adam, checkpoints are a third of the size"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetune and not (self.load or self.pretrained_checkpoint):
            raise UserError("--finetune requires --load or --pretrained-checkpoint.")

    @property
    def timer_seconds(self) -> float:
        """The time after a save at which the next one is due. It is infinite without a timer."""
        if self.save_interval_in_mins is not None:
            return 60 * self.save_interval_in_mins
        return math.inf if self.save_interval else 60 * _DEFAULT_SAVE_MINUTES


@dataclass(frozen=True, kw_only=True)
class ConvertConfig(Config):
    """The flags of `convert-checkpoint`."""

    load: str = flag(help="A native or Megatron-LM checkpoint, or a Hugging Face name or directory")
    save: Path = flag(help="Output directory, which must be new or empty")
    to: Literal["huggingface", "native"] = flag("huggingface", "Output format")
