"""The flags that all training commands share, and their conversion to a `RunConfig`.

This module does not import torch, so --help and flag errors are immediate.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from megatron_ext.base.checkpoint_config import CheckpointConfig
from megatron_ext.base.config_values import build_config, get_field_names
from megatron_ext.base.data_config import DataConfig, TokenizerConfig
from megatron_ext.base.flags import Config, format_flag_name
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.base.parallel_config import LayoutCheckConfig, ParallelConfig
from megatron_ext.base.run_config import RunConfig
from megatron_ext.base.settings import Settings
from megatron_ext.base.training_config import (
    BatchConfig,
    LogConfig,
    OptimizerConfig,
    PrecisionConfig,
    StopConfig,
)
from megatron_ext.cli.megatron_flags import parse_with_megatron_flags
from megatron_ext.cli.parsing import Parser, build_model_overrides
from megatron_ext.cli.stored_flags import describe_invocation
from megatron_ext.optim.registry import get_optimizer_config_types
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.launchers import translate_launcher_environment

# Maps each field name of `Settings` to its config class.
_SETTINGS_GROUPS: dict[str, type[Config]] = {
    "data": DataConfig,
    "tokenizer": TokenizerConfig,
    "batch": BatchConfig,
    "optimizer": OptimizerConfig,
    "precision": PrecisionConfig,
    "parallel": ParallelConfig,
    "logging": LogConfig,
    "checkpoints": CheckpointConfig,
    "stopping": StopConfig,
}

AddFlags = Callable[[ArgumentParser], object]


def parse_training_flags(
    parser: Parser,
    argv: Sequence[str] | None,
    command_configs: Mapping[str, type[Config]],
    add_flags: AddFlags | None = None,
    data_fields: Sequence[str] = (),
) -> tuple[dict[str, Any], Namespace]:
    """Add the training flags to `parser`, and parse `argv`.

    Args:
        parser: The command's parser.
        argv: The command line, or None for `sys.argv`.
        command_configs: The command's additional configs, by their heading in --help.
        add_flags: Callback that adds script-specific flags to `parser`.
        data_fields: The fields of `DataConfig` to add as flags. If empty, all fields are added.

    Returns:
        The config fields that `argv` sets, including `RunConfig.invocation`, and the values of all
        other flags.
    """
    translate_launcher_environment()
    configs = {
        **command_configs,
        "model": ModelConfig,
        **_SETTINGS_GROUPS,
        **{
            f"--optimizer {name}": config_type
            for name, config_type in get_optimizer_config_types().items()
            if config_type
        },
        "layout checks": LayoutCheckConfig,
    }
    for title, config_type in configs.items():
        parser.add_config(title, config_type, *(data_fields if config_type is DataConfig else ()))
    if add_flags:
        add_flags(parser)
    parsed = parse_with_megatron_flags(parser, argv)
    field_names = set().union(*map(get_field_names, configs.values()))
    arguments = {name: value for name, value in parsed.items() if name in field_names}
    script_flags = {name: value for name, value in parsed.items() if name not in field_names}
    if not any(arguments.get(name) for name in ("skip_train", "dry_run", "verify_layout")):
        arguments["invocation"] = describe_invocation(parser)
    return arguments, Namespace(**script_flags)


def build_run_config(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any], script_flags: Namespace
) -> RunConfig:
    """Validate parsed flags, and group them into configs.

    Args:
        arguments: The config fields that the command line sets.
        defaults: The command's defaults, and placeholders for the fields resolved at start-up.
        script_flags: The values of all other flags.
    """
    values = {**defaults, **arguments}
    groups: dict[str, Any] = {
        name: build_config(config_type, values) for name, config_type in _SETTINGS_GROUPS.items()
    }
    settings = Settings(**groups)
    options = _build_optimizer_options(settings.optimizer.optimizer, arguments)
    return RunConfig(
        settings=replace(settings, optimizer_options=options),
        model_overrides=build_model_overrides(arguments),
        explicit_fields=frozenset(arguments),
        layout_check=build_config(LayoutCheckConfig, arguments),
        script_flags=script_flags,
        invocation=arguments.get("invocation"),
    )


def _build_optimizer_options(name: str, arguments: Mapping[str, Any]) -> Config | None:
    config_types = get_optimizer_config_types()
    if name not in config_types:
        raise UserError(
            f"--optimizer {name} is not registered. Choose from {', '.join(config_types)}, or add "
            "it with register_optimizer (docs/extending.md)."
        )
    config_type = config_types[name]
    own_fields = get_field_names(config_type) if config_type else set()
    for other_name, other_type in config_types.items():
        if other_type and (unused := arguments.keys() & get_field_names(other_type) - own_fields):
            raise UserError(f"{format_flag_name(min(unused))} requires --optimizer {other_name}.")
    return build_config(config_type, arguments) if config_type else None
