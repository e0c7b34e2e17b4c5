"""The parsed command line of a training command."""

import json
from argparse import Namespace
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from megatron_ext.base.config_values import get_field_names
from megatron_ext.base.model_config import ModelOverrides
from megatron_ext.base.parallel_config import LayoutCheckConfig
from megatron_ext.base.settings import Settings

# The files that describe a run, in its --save directory.
RUN_CONFIG_FILE = "run_config.yaml"
RUN_INFO_FILE = "run_info.json"


@dataclass(frozen=True)
class Invocation:
    """The command and the flags that a run stores. Keys are flag names, with their dashes.

    Attributes:
        command: The command's name, or "pretrain" for a script.
        flags: The flags that repeat the run, with absolute paths.
        output_flags: The flags that name the run's logs, which only a resumed run reuses.
    """

    command: str
    flags: dict[str, Any]
    output_flags: dict[str, str]


def read_run_info(run_directory: Path) -> dict[str, Any]:
    """Return the content of `RUN_INFO_FILE`, which is empty if the file is absent or damaged."""
    try:
        info = json.loads((run_directory / RUN_INFO_FILE).read_bytes())
    except OSError, ValueError:
        return {}
    return info if isinstance(info, dict) else {}


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A training command's configuration before the model and the data are loaded.

    Attributes:
        settings: Validated configs. A field that depends on the model, the data or the device holds
            a placeholder until start-up resolves it through `with_defaults`.
        model_overrides: The architecture flags that the command line set.
        explicit_fields: The fields of `settings` that the command line set.
        layout_check: Whether to run --dry-run or --verify-layout instead of training.
        script_flags: The flags that a script or a command added to the parser.
        invocation: The flags to store in the --save directory, or None to store none.
    """

    settings: Settings
    model_overrides: ModelOverrides
    explicit_fields: frozenset[str]
    layout_check: LayoutCheckConfig = field(default_factory=LayoutCheckConfig)
    script_flags: Namespace = field(default_factory=Namespace)
    invocation: Invocation | None = field(default=None, compare=False)

    def is_explicit(self, field_name: str) -> bool:
        return field_name in self.explicit_fields

    def with_values(self, **values: Any) -> Self:
        """Return a copy with `values` applied, by field name, to the configs in `settings`."""
        groups: dict[str, Any] = {}
        unknown_names = set(values)
        for group_field in fields(self.settings):
            group = getattr(self.settings, group_field.name)
            if group and (names := values.keys() & get_field_names(type(group))):
                groups[group_field.name] = replace(group, **{name: values[name] for name in names})
                unknown_names -= names
        if unknown_names:
            raise TypeError(f"Settings has no field {', '.join(sorted(unknown_names))}.")
        return replace(self, settings=replace(self.settings, **groups))

    def with_defaults(self, **values: Any) -> Self:
        """Return a copy with `values` applied to the fields that are not in `explicit_fields`."""
        return self.with_values(
            **{name: value for name, value in values.items() if not self.is_explicit(name)}
        )

    def without_dropout(self) -> Self:
        overrides = self.model_overrides.with_values(hidden_dropout=0.0, attention_dropout=0.0)
        return replace(self, model_overrides=overrides)
