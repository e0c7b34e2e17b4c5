"""Runs `megatron-ext convert-checkpoint` from a source checkout, without installation."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from megatron_ext.cli.main import main

    main(["convert-checkpoint", *sys.argv[1:]])
