"""Run `megatron-ext dump-embeddings` from a source checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from megatron_ext.cli.main import main

    main(["dump-embeddings", *sys.argv[1:]])
