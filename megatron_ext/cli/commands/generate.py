"""Generate a text for each record of a file with an encoder-decoder."""

import sys
from collections.abc import Sequence

from megatron_ext.base.config_values import build_config
from megatron_ext.base.decoding_config import DecodingConfig, GenerateConfig, GeneratorConfig
from megatron_ext.base.load_config import LAYOUT_FLAGS
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.launchers import translate_launcher_environment
from megatron_ext.utils.outputs import reserve_standard_output


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext generate` with the arguments `argv`."""
    translate_launcher_environment()
    parser = Parser("megatron-ext generate", __doc__)
    parser.add_config("input and output", GenerateConfig)
    parser.add_config("model", GeneratorConfig)
    parser.add_config("decoding", DecodingConfig)
    parser.add_config(
        "parallelism", ParallelConfig, *LAYOUT_FLAGS, "pipeline_model_parallel_split_rank"
    )
    arguments = vars(parser.parse_args(argv))
    config = build_config(GenerateConfig, arguments)
    reserve_standard_output(config.output)
    from megatron_ext.generation.files import generate_file  # imported late to keep --help fast

    try:
        generate_file(
            config,
            build_config(GeneratorConfig, arguments),
            build_config(DecodingConfig, arguments),
            build_config(ParallelConfig, arguments),
        )
    except KeyboardInterrupt:
        sys.exit("Interrupted. Rerun the same command to resume.")
