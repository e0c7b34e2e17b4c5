"""Embed a corpus into HDF5 blocks. Repeating an interrupted command resumes it, in any layout."""

import sys
from collections.abc import Sequence

from megatron_ext.base.config_values import build_config
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.embedding_config import BlockConfig, DumpConfig, EmbedderConfig
from megatron_ext.base.load_config import LAYOUT_FLAGS
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.model_flags import add_model_flags
from megatron_ext.cli.parsing import Parser, build_model_overrides
from megatron_ext.utils.launchers import translate_launcher_environment


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext dump-embeddings` with the arguments `argv`."""
    translate_launcher_environment()
    parser = Parser("megatron-ext dump-embeddings", __doc__)
    parser.add_config("input and output", DumpConfig)
    parser.add_config("embedding", EmbedderConfig)
    parser.add_config("blocks", BlockConfig)
    parser.add_config("parallelism", ParallelConfig, *LAYOUT_FLAGS)
    parser.add_config("special tokens", TokenizerConfig, "parse_special_tokens")
    add_model_flags(parser)
    arguments = vars(parser.parse_args(argv))
    from megatron_ext.embedding.dump import dump_embeddings  # imported late to keep --help fast

    try:
        dump_embeddings(
            build_config(DumpConfig, arguments),
            build_config(EmbedderConfig, arguments),
            build_config(BlockConfig, arguments),
            build_config(ParallelConfig, arguments),
            build_config(TokenizerConfig, arguments),
            build_model_overrides(arguments),
        )
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run the same command again to resume from the completed blocks.")
