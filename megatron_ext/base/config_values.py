"""Conversion between config dataclasses and mappings from field names to values."""

import dataclasses
import json
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_ext.base.flags import Config, format_flag_name
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.json_values import to_json_value


def get_field_names(config_type: type[Config]) -> set[str]:
    return {field.name for field in dataclasses.fields(config_type)}


def build_config[ConfigT: Config](config_type: type[ConfigT], values: Mapping[str, Any]) -> ConfigT:
    """Create a config from parsed flags or JSON values.

    Args:
        config_type: The config's class.
        values: Values by field name. Names that `config_type` does not have are ignored.

    Raises:
        UserError: If a required field has no value, or a value is invalid.
    """
    fields = dataclasses.fields(config_type)
    required = [
        field.name
        for field in fields
        if field.default is field.default_factory is dataclasses.MISSING
    ]
    if missing := [format_flag_name(name) for name in required if name not in values]:
        raise UserError(f"Missing {', '.join(missing)}. --help describes each flag.")
    arguments = {}
    for field in fields:
        if field.name not in values:
            continue
        value = values[field.name]
        if isinstance(value, list):
            value = tuple(value)
        elif isinstance(value, str) and Path in (field.type, *typing.get_args(field.type)):
            value = Path(value)
        arguments[field.name] = value
    return config_type(**arguments)


def serialize_config(config: Config) -> dict[str, Any]:
    """Return `config` as JSON values for `build_config`. Keys are flag names, which are stable."""
    return json.loads(json.dumps(dataclasses.asdict(config), default=to_json_value))
