"""Pretrain a T5 with Megatron-LM's flags: `python pretrain_t5.py --help` lists them.

For a task of your own, copy pretrain_glm.py, which has the same model and data.
"""

import sys

from megatron_ext.cli.main import main

if __name__ == "__main__":
    main(["pretrain-t5", *sys.argv[1:]])
