"""Megatron's learning rate schedules, measured in consumed samples."""

import math
from collections.abc import Callable

from megatron_ext.base.training_config import DEFAULT_WSD_DECAY_STYLE, OptimizerConfig
from megatron_ext.data.step_plan import BatchSizeSchedule
from megatron_ext.utils.errors import UserError

# The fraction of the range from --min-lr to --lr, by the completed fraction of the decay.
_DECAY_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 * 0.5**progress - 1,
    "minus_sqrt": lambda progress: 1 - math.sqrt(progress),
}


class LearningRateSchedule:
    """Linear warm-up followed by the decay of --lr-decay-style.

    Args:
        config: Provides the learning rates and the warm-up and decay lengths.
        sizes: Converts lengths in iterations to samples, and provides the run's length.
    """

    def __init__(self, config: OptimizerConfig, sizes: BatchSizeSchedule) -> None:
        self._config = config
        self._decay_end = (
            config.lr_decay_samples
            or sizes.count_samples(config.lr_decay_iters or 0)
            or sizes.count_run_samples()
        )
        self._warmup_end = (
            (config.lr_warmup_fraction or 0) * self._decay_end
            or config.lr_warmup_samples
            or sizes.count_samples(config.lr_warmup_iters)
        )
        if self._warmup_end > self._decay_end:
            raise UserError(
                f"The warm-up ({self._warmup_end:.0f} samples) is longer than the decay "
                f"({self._decay_end} samples). Lower --lr-warmup-iters or raise --lr-decay-iters."
            )
        self._decay_start = self._warmup_end
        self._decay_style: str = config.lr_decay_style
        if config.lr_decay_style == "WSD":
            self._decay_start = self._decay_end - self._count_wsd_decay_samples(sizes)
            self._decay_style = config.lr_wsd_decay_style or DEFAULT_WSD_DECAY_STYLE
        if self._decay_start < 0:
            unit = "samples" if config.lr_wsd_decay_samples else "iters"
            raise UserError(
                f"WSD's decay ({self._decay_end - self._decay_start:.0f} samples) is longer than "
                f"the schedule ({self._decay_end} samples). Lower --lr-wsd-decay-{unit}."
            )

    def get_learning_rate(self, consumed_samples: int) -> float:
        """Return the learning rate of the step that starts after `consumed_samples` samples."""
        max_lr = self._config.lr
        min_lr = self._config.min_lr
        style = self._config.lr_decay_style
        if self._warmup_end and consumed_samples <= self._warmup_end:
            return max_lr * consumed_samples / self._warmup_end
        if style == "constant":
            return max_lr
        if consumed_samples > self._decay_end:
            return min_lr
        if style == "inverse-square-root":
            return max(
                min_lr, max_lr * math.sqrt(max(self._warmup_end, 1) / max(consumed_samples, 1))
            )
        if consumed_samples < self._decay_start:
            return max_lr
        progress = (consumed_samples - self._decay_start) / (self._decay_end - self._decay_start)
        return min_lr + (max_lr - min_lr) * _DECAY_FUNCTIONS[self._decay_style](progress)

    def _count_wsd_decay_samples(self, sizes: BatchSizeSchedule) -> int:
        config = self._config
        if not config.lr_wsd_decay_iters:
            return config.lr_wsd_decay_samples or 0
        last_step = config.lr_decay_iters or sizes.config.train_iters or 0
        if config.lr_decay_samples or last_step < config.lr_wsd_decay_iters:
            return sizes.count_samples(config.lr_wsd_decay_iters)
        return self._decay_end - sizes.count_samples(last_step - config.lr_wsd_decay_iters)
