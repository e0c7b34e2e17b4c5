"""Flags from several sources: reading a --config file, and overriding one source with another."""

import argparse
import glob
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_ext.base.run_config import RUN_CONFIG_FILE
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

if TYPE_CHECKING:
    from megatron_ext.cli.parsing import Parser

logger = get_logger(__name__)

# The command-line values of each flag, by its name with dashes. A switch has no values, and None
# cancels the flag of an overridden source.
type FlagValues = dict[str, list[str] | None]

_BOOLEANS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(
    ["false", "no", "off"], False
)
# Mutually exclusive flags. Each one cancels the others of an overridden source.
_ALTERNATIVES = (
    {"--bf16", "--fp16"},
    {"--epochs", "--train-iters", "--train-samples"},
    {"--lr-decay-iters", "--lr-decay-samples"},
    {"--lr-wsd-decay-iters", "--lr-wsd-decay-samples"},
    {"--lr-warmup-fraction", "--lr-warmup-iters", "--lr-warmup-samples"},
    {"--global-batch-size", "--step-batch-size-schedule"},
    {"--rampup-batch-size", "--step-batch-size-schedule"},
    {"--tokenizer-model", "--vocab-file"},
    {"--partition", "--schedule"},
    {"--query", "--input"},
)


def override_flags(base: FlagValues, overrides: FlagValues) -> FlagValues:
    """Return `base` with `overrides` applied, which come last."""
    replaced = set(overrides)
    for names in _ALTERNATIVES:
        if any(overrides.get(name) is not None for name in names):
            replaced |= names
    return {name: values for name, values in base.items() if name not in replaced} | overrides


def log_overrides(
    parser: Parser, path: Path, old: FlagValues, new: FlagValues, names: Iterable[str]
) -> None:
    """Log each flag among `names` whose value in `new` differs from that in the file at `path`."""

    def format_values(values: list[str] | None) -> str:
        return "unset" if values is None else " ".join(values) or "set"

    if changes := [
        f"{name} from {format_values(old.get(name))} to {format_values(new.get(name))}"
        for name in names
        if convert_values(parser, name, old.get(name))
        != convert_values(parser, name, new.get(name))
    ]:
        logger.info(f"Overriding {path}: {'; '.join(changes)}.")


def convert_values(parser: Parser, name: str, values: list[str] | None) -> Any:
    """Return the `values` of a flag as one value for a config file, with absolute paths."""
    action = parser.find_action(name)
    if not values or action is None:
        return None if values is None else True

    def convert_value(value: str) -> Any:
        if action.type in (int, float):
            with suppress(ValueError):  # argparse reports it.
                return action.type(value)
        # These flags also take blend weights, prefixes of files, and names of hub models.
        may_be_path = name.endswith(("-data-path", "-checkpoint", "-model"))
        is_path = action.type is Path or (may_be_path and _is_path_or_prefix(value))
        return os.path.abspath(value) if is_path else value

    converted = list(map(convert_value, values))
    return converted if _takes_list(action) else converted[0]


def read_config_file(path: Path, parser: Parser) -> FlagValues:
    """Read and validate a YAML mapping of `parser`'s flags. `path` may be a run's directory."""
    import yaml

    if path.is_dir():
        path /= RUN_CONFIG_FILE
    try:
        # Nodes keep their source text, so `1e-4` and `no` mean what they do on a command line.
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line_number}: invalid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not a text file. Save it as UTF-8.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must map flags to values, with lines such as `seed: 1`.")
    flags: FlagValues = {}
    for key_node, value_node in root.value:
        try:
            name, action = _resolve_key(str(key_node.value), parser)
            if name in flags:
                raise UserError(f"{name} is set twice. Remove one of the entries.")
            flags[name] = _read_values(value_node, name, action, parser)
        except UserError as error:
            raise UserError(f"{path}, line {key_node.start_mark.line + 1}: {error}") from None
        if flags[name] is None and isinstance(action, argparse.BooleanOptionalAction):
            flags[action.option_strings[1]] = []
    return flags


def _is_path_or_prefix(value: str) -> bool:
    """Return whether `value` is an existing path, or the prefix of an indexed dataset."""
    patterns = (glob.escape(value) + suffix for suffix in ("", ".idx", ".part-*.idx"))
    return any(map(glob.glob, patterns))


def _takes_list(action: argparse.Action) -> bool:
    return action.nargs not in (None, "?") or isinstance(action, argparse._AppendAction)


def _resolve_key(key: str, parser: Parser) -> tuple[str, argparse.Action]:
    spelling = "--" + key.removeprefix("--")
    name = spelling if parser.find_action(spelling) else spelling.replace("_", "-")
    action = parser.find_action(name)
    if action is None:
        raise UserError(f"`{parser.prog}` has no flag {name}.{parser.suggest_flags(name)}")
    if name in ("--config", "--help"):
        raise UserError(f"{name} is allowed only on the command line.")
    return parser.get_canonical_name(name), action


def _read_values(node: Any, name: str, action: argparse.Action, parser: Parser) -> list[str] | None:
    if node.tag.endswith(":null") or node.value == []:
        return None
    items = node.value if node.id == "sequence" else [node]
    if any(item.id != "scalar" for item in items):
        raise UserError(f"{name} takes a value or a list of values, without further nesting.")
    values = [os.path.expanduser(item.value) for item in items]
    if action.nargs == 0:
        is_set = _BOOLEANS.get(" ".join(values).lower())
        if is_set is None:
            raise UserError(f"{name} is a switch. Set it to true or false.")
        return [] if is_set else None
    expected_count = action.nargs if _takes_list(action) else 1
    if isinstance(expected_count, int) and len(values) != expected_count:
        raise UserError(f"{name} takes {expected_count} value(s), but has {len(values)}.")
    parser.check_values(action, values)
    return values
