"""`finetune`: the fine-tuning commands as a Python function."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megatron_ext.base.flags import format_flag_name
from megatron_ext.cli.failures import suggest_key_flags
from megatron_ext.cli.finetuning import run_finetuning
from megatron_ext.data.readers.in_memory import as_record_file
from megatron_ext.tasks.predictor import Predictor, load_predictor
from megatron_ext.tasks.registry import get_task_descriptions
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def finetune(
    task: str, *, train_data: Data | None = None, valid_data: Data | None = None, **flags: Any
) -> Predictor | None:
    """Run `megatron-ext finetune-<task>` in this process.

    Args:
        task: A registered task, such as "classifier", "token-classifier", "qa" or "embedder".
        train_data: The training file, or its records.
        valid_data: The validation file, or its records.
        **flags: The command's other flags, with `_` for `-`. A switch takes True or False, a flag
            with several values takes a list, and None selects the default.

    Returns:
        A predictor with the best checkpoint, or the last if there is no `valid_data`. None after
        `dry_run` or `verify_layout`, and under a launcher with several ranks.

    Raises:
        UserError: A flag or a record is invalid.
    """
    if task not in get_task_descriptions():
        raise UserError(f"Unknown task {task!r}. Choose from {', '.join(get_task_descriptions())}.")
    flags = {
        name: value for name, value in flags.items() if value is not None and value is not False
    }
    with ExitStack() as resources:
        for name, data in (("train_data", train_data), ("valid_data", valid_data)):
            if data is not None:
                flags[name] = resources.enter_context(as_record_file(data, name))
        is_single_process = os.environ.get("WORLD_SIZE", "1") == "1"
        if is_single_process and not flags.keys() & {"save", "load", "config"}:
            # The predictor is loaded from a checkpoint.
            directory = resources.enter_context(tempfile.TemporaryDirectory())
            flags = {"save": directory, "keep_last": 1} | flags
            logger.info("`save` is not set, so the checkpoints are deleted when this call returns.")
        argv = [argument for item in flags.items() for argument in _format_flag(*item)]
        try:
            with suggest_key_flags(f"finetune-{task}"):
                trainer = run_finetuning(task, argv)
        except SystemExit as exit_request:
            if exit_request.code:
                raise
            return None
        settings = trainer.job.settings
        if trainer.mesh.size > 1 or settings.checkpoints.save is None:
            return None
        del trainer  # frees the optimizer state before the weights are loaded again
        return load_predictor(
            Path(settings.checkpoints.save),
            device=settings.parallel.device,
            bf16=settings.precision.bf16,
            fp16=settings.precision.fp16,
        )


def _format_flag(name: str, value: Any) -> list[str]:
    flag = format_flag_name(name)
    if value is True:
        return [flag]
    if isinstance(value, list | tuple):
        return [flag, *map(str, value)] if value else []
    return [f"{flag}={value}"]
