"""Sends metrics to Weights & Biases."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron_ext.base.settings import Settings
from megatron_ext.training.monitoring.sinks import MetricsRecord
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_FINISH_TIMEOUT_SECONDS = 60  # `wandb sync` can upload the rest later


class WandbSink:
    """Logs the scalars to one W&B run. Any failure of the client is only a warning.

    Args:
        settings: Provides the --wandb-* flags, and --save for their defaults.
        run_id: The W&B run to create, or to continue if it exists.
        hyperparameters: JSON values to store as the run's config.
    """

    def __init__(self, settings: Settings, run_id: str, hyperparameters: dict[str, Any]) -> None:
        config = settings.logging
        save = settings.checkpoints.save
        self._run: Any = None
        self._has_failed = False
        with self._catch_errors():
            import wandb  # an optional dependency

            run = wandb.init(
                project=config.wandb_project,
                entity=config.wandb_entity,
                name=config.wandb_exp_name or (save.resolve().name if save else None),
                dir=config.wandb_save_dir or save,
                id=run_id,
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(console="off", finish_timeout=_FINISH_TIMEOUT_SECONDS),
            )
            self._run = run
            run.config.update(hyperparameters, allow_val_change=True)
            # W&B drops rows whose own step decreases, as it would after resuming a killed job.
            run.define_metric("*", step_metric="iteration")

    def write_record(self, record: MetricsRecord) -> None:
        if self._run is not None:
            steps = {key: record.row[key] for key in ("iteration", "consumed_samples")}
            with self._catch_errors():
                self._run.log(record.scalars | steps)

    def close(self) -> None:
        if self._run is not None:
            with self._catch_errors():
                self._run.finish()

    @contextmanager
    def _catch_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client raises errors of many types
            if not self._has_failed:
                self._has_failed = True
                reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
                logger.warning(
                    f"Cannot log to Weights & Biases: {reason}. Training continues. Set "
                    "WANDB_MODE=offline to log without a connection or an account."
                )
