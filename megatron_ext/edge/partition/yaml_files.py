"""Reading and writing the YAML files of `profile` and `schedule`."""

from pathlib import Path
from typing import Any

import yaml

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.outputs import write_output_file


def read_yaml(path: Path, *, scalars_as_strings: bool) -> Any:
    """Parse the YAML file `path`.

    Args:
        path: The file to read.
        scalars_as_strings: Whether to disable type inference. Required for files with host names,
            since a host named `no` or `01` would be parsed as a boolean or an integer.
    """
    try:
        with path.open("rb") as file:
            return yaml.load(file, yaml.BaseLoader if scalars_as_strings else yaml.SafeLoader)
    except OSError as error:
        raise UserError(
            f"Cannot read {path}: {error.strerror}. Run `profile` on each device, then `schedule`."
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def write_yaml(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically, creating the parent directories."""
    text = yaml.safe_dump(content, default_flow_style=None, sort_keys=False, allow_unicode=True)
    with write_output_file(path, "the file") as file:
        file.write(text.encode())
