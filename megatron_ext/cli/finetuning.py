"""The command line of `finetune-TASK`, for any registered task."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from megatron_ext.base.config_values import build_config
from megatron_ext.base.finetune_config import MICRO_BATCH_TOKENS, FinetuneConfig, TaskConfig
from megatron_ext.base.flags import Config, format_flag_name
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.base.run_config import RunConfig
from megatron_ext.cli.dispatch import run_task
from megatron_ext.cli.parsing import Parser
from megatron_ext.cli.stored_flags import add_stored_flags
from megatron_ext.cli.training_flags import AddFlags, build_run_config, parse_training_flags
from megatron_ext.tasks.registry import get_task_config_type, get_task_descriptions, get_task_type
from megatron_ext.utils.errors import UserError

if TYPE_CHECKING:
    from megatron_ext.training.trainer import Trainer

# The initial loss scale is lower than in pretraining, so that a short fp16 run skips few steps.
_DEFAULTS = {"log_interval": 10, "show_samples": 3, "initial_loss_scale": 2.0**16}
_WARMUP_FIELDS = {"lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples"}
# For --help: the defaults that are resolved after the model and the data are loaded.
_HELP_DEFAULTS = {
    **{field.name: "the model's" for field in fields(ModelConfig) if field.default is not False},
    "seq_length": "the longest in the data, up to the model's positions",
    "micro_batch_size": f"a rank's samples in one step, up to {MICRO_BATCH_TOKENS} tokens",
    "eval_interval": "only after each epoch",
    "eval_iters": "all of --valid-data",
}


def run_finetuning(task_name: str, argv: Sequence[str]) -> Trainer:
    """Run `finetune-<task_name>` with the flags in `argv`."""
    config_type = get_task_config_type(task_name)
    arguments, script_flags = parse_finetuning_flags(
        f"finetune-{task_name}", f"{get_task_descriptions()[task_name]}.", argv, config_type
    )
    run_config = build_finetuning_config(arguments, script_flags, config_type)
    task_config = build_config(config_type, arguments)
    return run_task(get_task_type(task_name)(task_config), run_config)


def parse_finetuning_flags(
    command: str,
    description: str,
    argv: Sequence[str],
    config_type: type[TaskConfig],
    add_flags: AddFlags | None = None,
    **help_defaults: object,
) -> tuple[dict[str, Any], Namespace]:
    """Parse a fine-tuning command line, without importing torch.

    Args:
        command: The command's name.
        description: The first paragraph of --help.
        argv: The command's flags.
        config_type: The task's config class, which declares the task's flags and defaults.
        add_flags: Callback that adds command-specific flags to the parser.
        **help_defaults: Further defaults to show in --help, by field name.

    Returns:
        The config fields that `argv` sets, and the values of all other flags.
    """
    task_defaults = {
        "global_batch_size": (
            f"{config_type.default_batch_size}, or an explicit --micro-batch-size x data ranks"
        ),
        "lr_warmup_fraction": config_type.default_warmup_fraction,
        "lr": config_type.default_lr,
        **config_type.help_defaults,
    }
    parser = Parser(
        f"megatron-ext {command}",
        description,
        **_DEFAULTS | _HELP_DEFAULTS | task_defaults | help_defaults,
    )
    parser.add_inherited_flags = partial(
        add_stored_flags, parser, required_flags=[["--train-data"]]
    )
    configs: dict[str, type[Config]] = {"fine-tuning": FinetuneConfig, "task": config_type}
    return parse_training_flags(parser, argv, configs, add_flags, ["skip_bad_records"])


def build_finetuning_config(
    arguments: Mapping[str, Any], script_flags: Namespace, config_type: type[TaskConfig]
) -> RunConfig:
    """Validate the result of `parse_finetuning_flags`, and apply the task's defaults."""
    if "train_data" not in arguments:
        raise UserError("Missing --train-data, the record file to train on.")
    if not arguments.keys() & {"pretrained_checkpoint", "load"}:
        raise UserError("Missing --pretrained-checkpoint, the model to start from.")
    length_fields = sorted(arguments.keys() & {"epochs", "train_iters", "train_samples"})
    if len(length_fields) > 1:
        raise UserError(f"Pass only one of {' and '.join(map(format_flag_name, length_fields))}.")
    for name in arguments.keys() & {"rampup_batch_size", "step_batch_size_schedule"}:
        raise UserError(f"{format_flag_name(name)} applies only to pretraining. Remove the flag.")
    defaults = _DEFAULTS | get_placeholders(arguments)
    if not arguments.keys() & _WARMUP_FIELDS:
        defaults["lr_warmup_fraction"] = config_type.default_warmup_fraction
    run_config = build_run_config(arguments, defaults, script_flags)
    finetuning = build_config(FinetuneConfig, arguments)
    if arguments.get("eval_iters") == 0:
        finetuning = replace(finetuning, valid_data=None)
    return replace(run_config, settings=replace(run_config.settings, finetuning=finetuning))


def get_placeholders(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return valid values for the required fields that depend on the model and the data."""
    placeholders = {"seq_length": 512, "micro_batch_size": 1, "lr": 1.0}
    return placeholders if "train_iters" in arguments else placeholders | {"train_samples": 1}
