"""Runs `megatron-ext preprocess-data`, at the path that Megatron-LM's scripts call."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from megatron_ext.cli.main import main

    main(["preprocess-data", *sys.argv[1:]])
