"""Handles Megatron-LM flags that have no config field: shorthands, ignored and unsupported flags.

A flag that a config or the user's script defines takes precedence over these tables.
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from megatron_ext.cli.megatron_tables import IGNORED_FLAGS, UNSUPPORTED_FLAGS
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_SHORTHANDS: dict[str, dict[str, Any]] = {
    "recompute-activations": {"recompute_granularity": "selective"},
    "checkpoint-activations": {"recompute_granularity": "full"},
    "swiglu": {"activation": "silu", "gated_mlp": True},
    # As in Megatron's legacy models. megatron-core's models ignore this flag.
    "openai-gelu": {"activation": "gelu_tanh", "head_activation": "gelu_tanh"},
    "use-rotary-position-embeddings": {"position_embedding_type": "rope"},
}


def parse_with_megatron_flags(parser: Parser, argv: Sequence[str] | None) -> dict[str, Any]:
    """Parse `argv`, expand Megatron's shorthands, and log its ignored flags.

    Returns:
        The parsed values, by destination name.

    Raises:
        UserError: `argv` has an unsupported Megatron flag or an unknown flag.
    """
    seen_flags: dict[str, Any] = {}

    class RecordFlagAction(argparse.Action):
        def __call__(self, _: Any, parsed: Any, value: Any, option: str | None = None) -> None:
            name = self.option_strings[0].removeprefix("--")
            seen_flags[name] = value
            vars(parsed).update(_SHORTHANDS.get(name, {}))

    for entry in [*_SHORTHANDS, *IGNORED_FLAGS.split(), *UNSUPPORTED_FLAGS.split()]:
        name, takes_value, value = entry.partition("=")
        nargs = "*" if value == "*" else None if takes_value else 0
        parser.fallback_flags[f"--{name}"] = {"action": RecordFlagAction, "nargs": nargs}
    namespace, unknown = parser.parse_known_args(argv)
    parsed = vars(namespace)

    neutral_values = dict(entry.partition("=")[::2] for entry in UNSUPPORTED_FLAGS.split())
    if parsed.get("position_embedding_type") == "rope":
        del neutral_values["no-position-embedding"]
    unsupported = [
        name
        for name, value in seen_flags.items()
        if name in neutral_values and not _is_neutral_value(value, neutral_values[name])
    ]
    if unsupported:
        raise UserError(
            "These Megatron flags are not implemented in this command, and so not supported: "
            f"{', '.join(f'--{name}' for name in unsupported)}. They could change the result; "
            "remove them." + (f" Unrecognized arguments: {' '.join(unknown)}." if unknown else "")
        )
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if ignored := [f"--{name}" for name in seen_flags if name not in _SHORTHANDS]:
        logger.info(f"Ignoring flags that have no effect: {', '.join(ignored)}")
    for name in ignored:  # A run does not store them.
        parser.flag_values.pop(name, None)
    if "swiglu" in seen_flags and "hidden_size" in parsed:
        # Megatron scales a gated MLP's size by 2/3, which preserves its parameter count.
        parsed.setdefault("ffn_hidden_size", max(1, parsed["hidden_size"] * 8 // 3 // 64) * 64)
    return parsed


def _is_neutral_value(value: Any, neutral_value: str) -> bool:
    with suppress(ValueError, TypeError):
        return float(value) == float(neutral_value)
    return bool(neutral_value) and value == neutral_value
