"""Converting the values of `RecordReader`'s raw keys: lists, which tables hold as text, and ids."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from megatron_ext.data.readers.record_formats import JsonNumber

# An item of a printed NumPy array: a string literal, or an integer.
_ARRAY_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++""")
_ARRAY = re.compile(rf"\[\s*+(?:(?:{_ARRAY_ITEM.pattern})\s*+)++\]")


def convert_record_id(value: Any) -> Any:
    """Return a raw field as a JSON value of its original type. A date or bytes become text."""
    if isinstance(value, JsonNumber):
        return json.loads(value)
    if isinstance(value, list):
        return [convert_record_id(item) for item in value]
    if isinstance(value, dict):
        return {key: convert_record_id(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, str | int | float | None) else str(value)


def decode_list(value: Any) -> list[Any] | None:
    """Return the list that `value` is, or that it spells in JSON, Python or NumPy, or else None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(value)
    text = value.strip() if isinstance(value, str) else ""
    # pandas writes an array without commas, and Python would concatenate its adjacent strings.
    if _ARRAY.fullmatch(text):
        text = f"[{', '.join(_ARRAY_ITEM.findall(text))}]"
    if text.startswith("[") and text.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                if isinstance(items := parse(text), list):
                    return items
    return None


def parse_string_list(value: Any, key: str, separator: str | None = None) -> list[str]:
    """Return the field `key`, whose value is `value`, as a list of strings.

    Text that is not a list literal is split at `separator`, or by default at whitespace.

    Raises:
        ValueError: The value, or one of its items, is null or a container.
    """
    items = decode_list(value)
    if items is None and isinstance(value, str | int):
        items = str(value).split(separator)
    if items is None or not all(isinstance(item, str | int | float) for item in items):
        raise ValueError(f"{key!r} must be a list of strings, but is {value!r:.60}")
    return [str(item) for item in items]
