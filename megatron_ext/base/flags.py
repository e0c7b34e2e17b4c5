"""Config fields that are also command-line flags: the field `seq_length` is `--seq-length`."""

import dataclasses
import math
from typing import Any

from megatron_ext.utils.errors import UserError


def flag(
    default: Any = dataclasses.MISSING,
    help: str = "",
    *,
    aliases: tuple[str, ...] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    exclusive_maximum: float | None = None,
) -> Any:
    """Declare a dataclass field that is also a flag. Its annotation determines how it is parsed.

    Args:
        default: The default value. If it is omitted, the flag is required.
        help: The --help text.
        aliases: Other names of the flag, including the leading dashes.
        minimum: Inclusive lower bound of the field's value.
        maximum: Inclusive upper bound of the field's value.
        exclusive_maximum: Exclusive upper bound of the field's value.
    """
    metadata = {
        "help": help,
        "aliases": aliases,
        "minimum": minimum,
        "maximum": maximum,
        "exclusive_maximum": exclusive_maximum,
    }
    return dataclasses.field(default=default, metadata=metadata)


def format_flag_name(field_name: str) -> str:
    """Return the command-line flag of a config field."""
    return "--" + field_name.replace("_", "-")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Base class of frozen configs. It validates the range of each numeric field on creation."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float):
                continue
            minimum = field.metadata.get("minimum")
            maximum = field.metadata.get("maximum")
            exclusive_maximum = field.metadata.get("exclusive_maximum")
            argument = f"{format_flag_name(field.name)} {value}"
            if not math.isfinite(value):
                raise UserError(f"{argument} must be a finite number.")
            if minimum is not None and value < minimum:
                raise UserError(f"{argument} must be at least {minimum}.")
            if maximum is not None and value > maximum:
                raise UserError(f"{argument} must be at most {maximum}.")
            if exclusive_maximum is not None and value >= exclusive_maximum:
                raise UserError(f"{argument} must be below {exclusive_maximum}.")
