"""An argument parser whose flags come from config dataclasses."""

import argparse
import dataclasses
import difflib
import sys
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn

from megatron_ext.base.config_values import get_field_names
from megatron_ext.base.flags import Config, format_flag_name
from megatron_ext.base.model_config import ModelConfig, ModelOverrides
from megatron_ext.cli.config_file import FlagValues, log_overrides, override_flags, read_config_file
from megatron_ext.cli.help_text import (
    COMMON_FLAGS,
    find_flag_synonyms,
    format_example,
    get_example_flags,
)
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import check_not_input

_OUTPUT_FIELDS = ("output", "metrics_file")
_INPUT_FIELDS = (
    *("load", "pretrained_checkpoint", "vocab_file", "train_data", "valid_data"),
    *("data_path", "train_data_path", "valid_data_path", "test_data_path"),
)
_MODEL_FILE_PATTERNS = (
    *("*config.json", "checkpoint.json", "tokenizer.json", "vocab.*", "merges.txt"),
    *("*.safetensors", "*.bin", "*.model"),
)


class Parser(argparse.ArgumentParser):
    """A parser that reads --config, and raises `UserError` so that a job reports an error once.

    Args:
        command: The command's name, with or without the prefix "megatron-ext ".
        description: The paragraph of --help that follows the example.
        **help_defaults: Values that replace the config fields' defaults in --help, by field name.

    Attributes:
        command: The command's name, without a prefix.
        flag_values: After parsing, the flags of all sources.
        add_inherited_flags: Receives the flags of --config and the command line, and returns them
            together with those of any further source.
        fallback_flags: For flags that are defined only if they are used and nothing else defines
            them, the keyword arguments of `add_argument`.
    """

    def __init__(self, command: str, description: str | None, **help_defaults: object) -> None:
        self.command = command.removeprefix("megatron-ext ")
        program = f"megatron-ext {self.command}"
        if self.command == "pretrain":  # a script that calls `pretrain`
            program = f"python {Path(sys.argv[0]).name}"
        super().__init__(
            prog=program, usage="%(prog)s [flags]", description=description, allow_abbrev=False
        )
        self.flag_values: FlagValues = {}
        self.add_inherited_flags: Callable[[FlagValues], FlagValues] = dict
        self.fallback_flags: dict[str, dict[str, Any]] = {}
        self._help_defaults = help_defaults

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """Parse `args`, preceded by the flags that they inherit from --config or a stored run."""
        argv = list(sys.argv[1:] if args is None else args)
        reads_config = "--config" not in self._option_string_actions  # A script may define it.
        if reads_config:
            help_text = "YAML file that maps flags to values; the command line takes precedence"
            self.add_argument("--config", action="append", metavar="FILE", help=help_text)
        flags = self._split_command_line(argv)
        passed_names = set(flags)
        config_paths = flags.pop("--config", None) if reads_config else None
        for config_path in map(Path, reversed(config_paths or [])):
            file_flags = read_config_file(config_path, self)
            flags = override_flags(file_flags, flags)
            log_overrides(self, config_path, file_flags, flags, file_flags)
        self.flag_values = self.add_inherited_flags(flags)
        inherited_argv = [
            argument
            for name, values in self.flag_values.items()
            if name not in passed_names and values is not None
            for argument in self._format_flag(name, values)
        ]
        namespace, unknown = super().parse_known_args([*inherited_argv, *argv], namespace)
        if reads_config:
            del namespace.config
        _check_outputs_are_not_inputs(vars(namespace))
        return namespace, unknown

    def find_action(self, name: str) -> argparse.Action | None:
        """Return the action of the flag `name`, or None if there is no such flag."""
        if name not in self._option_string_actions and name in self.fallback_flags:
            hidden = argparse.SUPPRESS
            self.add_argument(name, default=hidden, help=hidden, **self.fallback_flags[name])
        return self._option_string_actions.get(name)

    def get_canonical_name(self, name: str) -> str:
        """Return the name that all aliases of the defined flag `name` share."""
        action = self._option_string_actions[name]
        if isinstance(action, argparse.BooleanOptionalAction):
            return name
        return next((alias for alias in action.option_strings if alias.startswith("--")), name)

    def check_values(self, action: argparse.Action, values: list[str]) -> None:
        """Raise a `UserError` unless each of `values` has the type and a choice of `action`."""
        try:
            for value in values:
                self._check_value(action, self._get_value(action, value))
        except argparse.ArgumentError as error:
            raise UserError(f"{error}.") from None

    def error(self, message: str) -> NoReturn:
        hints = ""
        if message.startswith("unrecognized"):
            words = [word.partition("=")[0] for word in message.split()]
            hints = "".join(self.suggest_flags(word) for word in words if word.startswith("-"))
        raise UserError(f"{message}.{hints} `{self.prog} --help` lists the flags.")

    def suggest_flags(self, unknown_name: str) -> str:
        """Return a sentence with flags that resemble `unknown_name`, or "" if there are none."""
        name = "--" + unknown_name.lstrip("-").replace("_", "-").lower()
        documented = (action for action in self._actions if action.help != argparse.SUPPRESS)
        known = [name for action in documented for name in action.option_strings]
        matches = (
            [name] * (name in known)
            or [synonym for synonym in find_flag_synonyms(name) if synonym in known][:1]
            or [candidate for candidate in known if candidate.startswith(name)]
            or difflib.get_close_matches(name, [*known, *self.fallback_flags], n=1, cutoff=0.75)
        )
        return f" Did you mean {' or '.join(matches[:3])}?" if matches else ""

    def format_help(self) -> str:
        """Return the example, then argparse's text with the common flags in the first group."""
        names = [*get_example_flags(self.command), *COMMON_FLAGS.split()]
        actions = (self._option_string_actions.get(name) for name in names)
        common_actions = list(dict.fromkeys(filter(None, actions)))
        for group in self._action_groups:
            group._group_actions[:] = [
                action for action in group._group_actions if action not in common_actions
            ]
        common_group = self.add_argument_group("common flags")
        common_group._group_actions[:] = common_actions
        self._action_groups.insert(0, self._action_groups.pop())
        return f"{format_example(self.command, self.prog)}\n{super().format_help()}"

    def _split_command_line(self, argv: list[str]) -> FlagValues:
        """Return the values of each defined flag in `argv`. argparse validates them later."""
        flags: FlagValues = {}
        values: list[str] = []
        max_value_count = 0
        for argument in argv:
            name, separator, attached_value = argument.partition("=")
            if action := self.find_action(name):
                name = self.get_canonical_name(name)
                earlier_values = flags.pop(name, None) or []
                values = earlier_values if isinstance(action, argparse._AppendAction) else []
                flags[name] = values
                value_count = 1 if action.nargs in (None, "?") else action.nargs
                max_value_count = len(values) + (
                    value_count if isinstance(value_count, int) else len(argv)
                )
                if separator:
                    values.append(attached_value)
            elif argument.startswith("--"):
                max_value_count = 0
            elif len(values) < max_value_count:
                values.append(argument)
        return flags

    def _format_flag(self, name: str, values: list[str]) -> list[str]:
        action = self.find_action(name)
        if action and action.nargs is None:  # With `=`, a value may start with a dash.
            return [f"{name}={value}" for value in values]
        return [name, *values]

    def add_config(self, title: str, config_type: type[Config], *field_names: str) -> None:
        """Add a flag for each field. A flag that is not passed is absent from the parsed result.

        Args:
            title: The heading of these flags in --help.
            config_type: A config whose fields are declared with `flag()`.
            *field_names: Names of the fields to add. If empty, all flag fields are added.
        """
        group = self.add_argument_group(title)
        annotations = typing.get_type_hints(config_type)
        for field in dataclasses.fields(config_type):
            if "help" not in field.metadata or (field_names and field.name not in field_names):
                continue
            flag_name = format_flag_name(field.name)
            if flag_name in self._option_string_actions:
                raise UserError(
                    f"Two configs define {flag_name}. Rename the custom config's field."
                )
            group.add_argument(
                flag_name,
                *field.metadata["aliases"],
                default=argparse.SUPPRESS,
                help=self._format_flag_help(field).replace("%", "%%"),
                **_get_argument_options(annotations[field.name]),
            )

    def _format_flag_help(self, field: dataclasses.Field[Any]) -> str:
        text, _, described_default = field.metadata["help"].partition(" (default: ")
        default = described_default.removesuffix(")") or field.default
        default = self._help_defaults.get(field.name, default)
        if default in (None, (), dataclasses.MISSING) or default is False:
            return text
        if isinstance(default, tuple):
            default = " ".join(map(str, default))
        return f"{text} (default: {default})"


def build_model_overrides(arguments: Mapping[str, Any]) -> ModelOverrides:
    """Select the model's fields from parsed `arguments`. --vocab-size is the tokenizer's flag."""
    names = get_field_names(ModelConfig) - {"vocab_size"}
    return ModelOverrides(**{name: arguments[name] for name in names & arguments.keys()})


def _check_outputs_are_not_inputs(arguments: Mapping[str, Any]) -> None:
    """Raise `UserError` if an output flag names a data file, or a file of the loaded model."""
    for output_name in _OUTPUT_FIELDS:
        output = arguments.get(output_name)
        if not isinstance(output, Path) or not output.is_file():
            continue
        for input_name in _INPUT_FIELDS:
            values = arguments.get(input_name)
            for value in values if isinstance(values, list) else [values]:
                if not isinstance(value, str | Path):
                    continue
                description = f"{format_flag_name(input_name)} {value}"
                for path in _list_input_files(Path(value)):
                    check_not_input(output, path, description, format_flag_name(output_name))


def _list_input_files(source: Path) -> list[Path]:
    """Return `source` itself, or the model files in it if it is a directory."""
    if source.is_dir():
        return [path for pattern in _MODEL_FILE_PATTERNS for path in source.glob(pattern)]
    return [source]


def _get_argument_options(annotation: Any) -> dict[str, Any]:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return _get_argument_options(arguments[0])
    if origin is Literal:
        return {"choices": arguments}
    if origin is tuple:
        return {"type": arguments[0], "nargs": "+" if arguments[-1] is ... else len(arguments)}
    if annotation is bool:
        return {"action": "store_true"}
    return {"type": annotation, "metavar": annotation.__name__.upper()}
