"""Detects divergence from the training loss, and tracks the last iteration with healthy weights.

Each rule compares the median of a window of steps with a threshold, so isolated spikes have no
effect. Every rank sees the same losses, and so reaches the same result without communication.
"""

import math
from collections import deque
from statistics import median_low
from typing import Any

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.classifier_batch import LABEL_LOSS
from megatron_ext.training.trainer import StepResult

_WINDOW_STEPS = 20
_UPPER_QUANTILE = 0.9
# The initial loss is the maximum over the first steps that together have this many targets.
_INITIAL_TARGET_COUNT = 16
# Consecutive steps with a normal loss that show that the weights are healthy.
_CONFIRMATION_STEPS = 10
# How long each condition must last before it stops the run.
_MAX_NON_FINITE_STEPS = 20
_MAX_EXPLODED_STEPS = 60
_MAX_COLLAPSED_STEPS = 1000
# The limits at the end of a run, which cannot recover.
_MAX_FINAL_NON_FINITE_STEPS = 5
_MAX_FINAL_EXPLODED_STEPS = 10

# The stored key of each attribute that a checkpoint holds.
_STORED_KEYS = {
    "healthy_iteration": "healthy_iteration",
    "initial_loss": "_initial_loss",
    "initial_targets": "_initial_target_count",
    "explosion_threshold": "_explosion_threshold",
    "best_loss": "_best_loss",
    "normal_steps": "_normal_steps",
    "non_finite_steps": "_non_finite_steps",
    "exploded_steps": "_exploded_steps",
    "elevated_steps": "_elevated_steps",
    "collapsed_steps": "_collapsed_steps",
}


class DivergenceDetector:
    """Follows the loss of each step.

    A loss is *elevated* if it is well above the run's best. That only keeps `healthy_iteration`
    from advancing. It has *exploded* if it is far above the loss of an untrained model, and
    *collapsed* if it is more than twice the run's best.

    Args:
        model: Provides the class counts, which give the cross entropy of an untrained model.
        reports_cause: If false, `cause` is never set.

    Attributes:
        healthy_iteration: The newest iteration whose weights later steps showed to be healthy.
        cause: The reason why the run counts as diverged, or None.
        is_stationary: Whether all steps draw from one distribution. If not, a lasting rise of the
            loss may be a domain shift, and is not a collapse.
    """

    def __init__(self, model: ModelConfig, reports_cause: bool = True) -> None:
        self._reports_cause = reports_cause
        self._class_counts = {
            "lm_loss": model.vocab_size,
            "decoder_loss": model.vocab_size,
            "sop_loss": 2,
            LABEL_LOSS: len(model.labels),
            "tag_loss": len(model.labels),
            "span_loss": 0,  # it varies with the length of the context
        }
        self.healthy_iteration = 0
        self.cause: str | None = None
        self.is_stationary = False
        self._non_finite_steps = 0
        self._normal_steps = _CONFIRMATION_STEPS
        self.reset_initial_loss()
        self.reset_best_loss()

    def reset_initial_loss(self) -> None:
        """Measure the initial loss again, because the data or the objective changed."""
        self._initial_loss: float | None = None
        self._initial_target_count = 0
        self._explosion_threshold: float | None = None

    def reset_best_loss(self) -> None:
        """Accept the current level of the loss as normal, unless it has exploded."""
        self._best_loss: float | None = None  # the lowest upper quantile of any window
        self.reset_streaks()

    def reset_streaks(self) -> None:
        """Give new settings the full number of steps in which the loss may recover."""
        self._window: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._exploded_steps = 0
        self._elevated_steps = 0
        self._collapsed_steps = 0

    @property
    def is_suspect(self) -> bool:
        """Whether the latest steps give a reason to distrust the current weights."""
        is_last_loss_high = self._window and self._window[-1] > self._get_explosion_threshold()
        return bool(self._non_finite_steps or self._elevated_steps or is_last_loss_high)

    def add_step(self, result: StepResult, loss: float) -> None:
        """Record the weighted `loss` of a step. Pass infinity for a non-finite loss or gradient."""
        if self.cause:
            return
        is_finite = math.isfinite(loss)
        self._non_finite_steps = 0 if is_finite else self._non_finite_steps + 1
        if is_finite and self._initial_target_count < _INITIAL_TARGET_COUNT:
            self._update_initial_loss(result, loss)
        self._window.append(loss)
        is_normal = is_finite and loss <= self._get_elevation_threshold()
        self._normal_steps = self._normal_steps + 1 if is_normal else 0
        if self._normal_steps >= _CONFIRMATION_STEPS:
            self.healthy_iteration = result.iteration - 1  # a step evaluates the previous weights
        self._update_streaks()
        self._check_limits(result.iteration, _MAX_NON_FINITE_STEPS, _MAX_EXPLODED_STEPS)

    def finish_job(self, iteration: int, is_run_complete: bool) -> None:
        """Judge the weights of `iteration`, which no further step of this job will evaluate."""
        if is_run_complete and not self.cause:
            max_non_finite_steps = min(_MAX_FINAL_NON_FINITE_STEPS, iteration)
            self._check_limits(iteration, max_non_finite_steps, _MAX_FINAL_EXPLODED_STEPS)
        if not (self.cause or self.is_suspect):
            self.healthy_iteration = iteration

    def state_dict(self) -> dict[str, Any]:
        """Return the state as JSON values."""
        state = {key: getattr(self, name) for key, name in _STORED_KEYS.items()}
        return state | {"window": [loss if loss < math.inf else None for loss in self._window]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        for key, name in _STORED_KEYS.items():
            setattr(self, name, state[key])
        self._window.extend(math.inf if loss is None else loss for loss in state["window"])

    def _update_initial_loss(self, result: StepResult, loss: float) -> None:
        if self._initial_loss is None:
            self._initial_loss = loss
        # A custom loss may be heavy-tailed or mostly zero, so each step counts as one target.
        is_custom = not result.loss_weights.keys() <= self._class_counts.keys()
        self._initial_target_count += 1 if is_custom else max(result.target_counts.values())
        class_counts = {name: self._class_counts.get(name, 0) for name in result.loss_weights}
        if min(class_counts.values()) > 1:
            chance_loss = sum(
                weight * math.log(class_counts[name])
                for name, weight in result.loss_weights.items()
            )
            # The cap applies if the loss explodes within the first steps.
            reference = max(chance_loss, min(loss, abs(self._initial_loss) + 10))
            threshold = reference + max(reference, 2)
        else:  # the scale of a squared error or of a custom loss is unknown
            threshold = 10 * abs(loss) + 2
        self._explosion_threshold = max(threshold, self._explosion_threshold or 0)

    def _get_explosion_threshold(self) -> float:
        return self._explosion_threshold or math.inf

    def _get_elevation_threshold(self) -> float:
        threshold = self._get_explosion_threshold()
        if self._best_loss is None:
            return threshold
        return min(threshold, self._best_loss + 0.25 * (abs(self._best_loss) + 1))

    def _update_streaks(self) -> None:
        median = median_low(self._window)
        is_elevated = median > self._get_elevation_threshold()
        self._elevated_steps = self._elevated_steps + 1 if is_elevated else 0
        if len(self._window) < _WINDOW_STEPS:
            return
        # Comparing the median with an upper quantile makes the margin grow with the noise.
        upper_loss = sorted(self._window)[int(_UPPER_QUANTILE * _WINDOW_STEPS)]
        best_loss = math.inf if self._best_loss is None else self._best_loss
        if upper_loss < best_loss:
            self._best_loss = best_loss = upper_loss
        has_exploded = median > self._get_explosion_threshold()
        has_collapsed = self.is_stationary and median > best_loss + abs(best_loss) + 1
        self._exploded_steps = self._exploded_steps + 1 if has_exploded else 0
        self._collapsed_steps = self._collapsed_steps + 1 if has_collapsed else 0
        if self._elevated_steps >= _MAX_COLLAPSED_STEPS and not self.is_stationary:
            self.reset_best_loss()

    def _check_limits(
        self, iteration: int, max_non_finite_steps: int, max_exploded_steps: int
    ) -> None:
        if not self._reports_cause:
            return
        if self._non_finite_steps >= max_non_finite_steps:
            self.cause = (
                "the loss or its gradient was not finite in every step from iteration "
                f"{iteration - self._non_finite_steps + 1} to {iteration}"
            )
        elif self._exploded_steps >= max_exploded_steps:
            median = median_low(self._window)
            problem = "the loss or its gradient has not been finite in most steps"
            if math.isfinite(median):
                problem = (
                    f"the loss, now {median:.3g}, has been far above its initial value, "
                    f"{self._initial_loss:.3g},"
                )
            self.cause = f"{problem} since iteration {iteration - self._exploded_steps}"
        elif self._collapsed_steps >= _MAX_COLLAPSED_STEPS:
            self.cause = (
                f"the loss rose from {self._best_loss:.3g} to {median_low(self._window):.3g}, and "
                f"has not recovered since iteration {iteration - self._collapsed_steps}"
            )
