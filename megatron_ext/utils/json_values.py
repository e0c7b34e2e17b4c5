"""JSON serialization of the values that user-defined tasks return."""

from pathlib import Path
from typing import Any

from megatron_ext.utils.errors import UserError


def to_json_value(value: Any) -> Any:
    """Convert a path, NumPy or torch `value` for JSON. This is a `default` hook of `json.dumps`."""
    if isinstance(value, Path):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(
        f"A {type(value).__name__} cannot be stored as JSON: {value!r:.80}. A task's config and "
        "predictions must consist of numbers, strings, lists, dicts and arrays."
    )
