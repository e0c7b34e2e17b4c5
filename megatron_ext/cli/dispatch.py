"""Dispatch of a task to training, --dry-run or --verify-layout."""

from typing import TYPE_CHECKING

from megatron_ext.base.run_config import RunConfig

if TYPE_CHECKING:
    from megatron_ext.training.task import Task
    from megatron_ext.training.trainer import Trainer


def run_task(task: Task, run_config: RunConfig) -> Trainer:
    """Train `task` and return its trainer. --dry-run and --verify-layout raise `SystemExit`."""
    if run_config.layout_check.dry_run:
        from megatron_ext.diagnostics.dry_run import report_dry_run

        report_dry_run(task, run_config)
        raise SystemExit
    if run_config.layout_check.verify_layout:
        from megatron_ext.diagnostics.verify_layout import verify_layout

        verify_layout(task, run_config)
        raise SystemExit
    from megatron_ext.training.startup import run_training

    return run_training(task, run_config)
