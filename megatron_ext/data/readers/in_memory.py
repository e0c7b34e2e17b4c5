"""Passing records from Python to the code that reads record files."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_ext.utils.errors import UserError


@contextmanager
def as_record_file(
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any]], name: str
) -> Iterator[Path]:
    """Yield `data` if it is a path, or else a temporary JSON Lines file of its records.

    Args:
        data: A path, or an iterable of mappings.
        name: The argument's name. Errors cite the record at index i as `NAME.jsonl, line i + 1`.
    """
    if isinstance(data, str | os.PathLike):
        yield Path(data)
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{name}.jsonl")
        with path.open("w", encoding="utf-8") as file:
            for index, record in enumerate(data):
                file.write(_serialize_record(record, f"{name}[{index}]"))
        yield path


def _serialize_record(record: Any, location: str) -> str:
    if not isinstance(record, Mapping):
        raise UserError(
            f"{location} is a {type(record).__name__}, but a record must be a mapping. Pass a path "
            'or a list of dicts, such as dataframe.to_dict("records").'
        )
    return json.dumps(dict(record), default=_convert_value) + "\n"


def _convert_value(value: Any) -> Any:
    """Convert a NumPy value or a set. Any other object, such as a timestamp, becomes text."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
