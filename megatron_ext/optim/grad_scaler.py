"""Loss scaling for fp16."""

from dataclasses import dataclass
from typing import Self

from megatron_ext.base.training_config import PrecisionConfig
from megatron_ext.utils.errors import UserError

_MAX_OVERFLOWS_AT_MIN_SCALE = 50


@dataclass
class GradScaler:
    """Megatron's dynamic loss scale, equal on all ranks since they share the gradient norm."""

    value: float = 1.0
    growth_tracker: int = 0  # consecutive steps without an overflow
    overflow_count: int = 0  # overflows since the last scale increase
    overflows_at_min_scale: int = 0  # consecutive overflows at a scale that cannot decrease

    @classmethod
    def from_config(cls, config: PrecisionConfig) -> Self:
        return cls((config.loss_scale or config.initial_loss_scale) if config.fp16 else 1.0)

    def update(self, found_inf: bool, config: PrecisionConfig) -> None:
        """Update the loss scale after a step. `found_inf` is True if the gradients overflowed."""
        is_at_minimum = config.loss_scale or self.value <= config.min_loss_scale
        if found_inf and is_at_minimum:
            self.overflows_at_min_scale += 1
        else:
            self.overflows_at_min_scale = 0
        if self.overflows_at_min_scale >= _MAX_OVERFLOWS_AT_MIN_SCALE:
            flag_name = "--loss-scale" if config.loss_scale else "--min-loss-scale"
            raise UserError(
                f"The last {self.overflows_at_min_scale} steps all overflowed at {flag_name} "
                f"{self.value:g}, so no weights were updated. Lower {flag_name}, or pass --bf16 "
                "instead of --fp16."
            )
        if config.loss_scale:
            return
        if found_inf:
            self.growth_tracker = 0
            self.overflow_count += 1
            if self.overflow_count >= config.hysteresis:
                self.value = max(self.value / 2, config.min_loss_scale)
            return
        self.growth_tracker += 1
        if self.growth_tracker >= config.loss_scale_window:
            self.value *= 2
            self.growth_tracker = 0
            self.overflow_count = 0
