"""usage: torchrun ... -m megatron_ext verify-layout COMMAND_OR_SCRIPT [its flags]

Run a few steps of a training command, such as pretrain-bert or your own pretrain.py, in its
parallel layout and in one process. Print the largest differences in loss and gradients, and fail
if they exceed rounding error. No checkpoint or metrics file is written.

  --verify-steps INT     steps to compare (default: 3)
  --device-memory FLOAT  GiB per rank; a model that does not fit is compared at a reduced width
"""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_ext.cli.help_text import format_example
from megatron_ext.cli.main import get_commands, main
from megatron_ext.utils.errors import UserError


def run(argv: Sequence[str]) -> None:
    target, *flags = argv or ["--help"]
    flags.insert(0, "--verify-layout")
    if target in ("-h", "--help"):
        print(f"{format_example('verify-layout', 'megatron-ext')}\n{__doc__}")
    elif target in get_commands() and target.startswith(("pretrain", "finetune")):
        main([target, *flags])
    elif Path(target).is_file():
        sys.argv = [target, *flags]
        sys.path.insert(0, str(Path(target).resolve().parent))  # as `python SCRIPT` does
        runpy.run_path(target, run_name="__main__")
        raise UserError(
            f"{target} did not pass its command line to pretrain(), so nothing was compared."
        )
    else:
        raise UserError(
            "verify-layout needs a training command, such as pretrain-bert, or the path of a "
            f"script that calls pretrain(); {target} is neither."
        )
