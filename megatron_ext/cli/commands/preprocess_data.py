"""Tokenize record files into Megatron's .bin and .idx. Rerun an interrupted command to resume."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_ext.base.config_values import build_config
from megatron_ext.base.data_config import PreprocessConfig, TokenizerConfig
from megatron_ext.base.flags import format_flag_name
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Megatron-LM's flags that do not affect the output.
_IGNORED_OPTIONS = ("dataset_impl", "partitions", "log_interval", "chunk_size")
_IGNORED_SWITCHES = ("keep_newlines", "keep_sequential_samples")


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext preprocess-data` with the arguments `argv`."""
    parser = Parser("megatron-ext preprocess-data", __doc__)
    parser.add_config("data", PreprocessConfig)
    parser.add_config("tokenizer", TokenizerConfig)
    # Older Megatron-LM READMEs abbreviate --vocab-file in this command.
    hidden = argparse.SUPPRESS
    parser.add_argument("--vocab", dest="vocab_file", type=Path, default=hidden, help=hidden)
    for name in _IGNORED_OPTIONS + _IGNORED_SWITCHES:
        action = "store" if name in _IGNORED_OPTIONS else "store_true"
        parser.add_argument(format_flag_name(name), action=action, help=argparse.SUPPRESS)
    arguments = vars(parser.parse_args(argv))
    config = build_config(PreprocessConfig, arguments)
    tokenizer_config = build_config(TokenizerConfig, arguments)
    if ignored_names := [name for name in _IGNORED_OPTIONS + _IGNORED_SWITCHES if arguments[name]]:
        flags = ", ".join(map(format_flag_name, ignored_names))
        logger.info(f"Ignoring flags that have no effect on the output: {flags}")
    try:
        _run_preprocessing(config, tokenizer_config)
    except KeyboardInterrupt:
        sys.exit("Interrupted. Rerun the same command to resume.")


def _run_preprocessing(config: PreprocessConfig, tokenizer_config: TokenizerConfig) -> None:
    # Imported here to keep --help fast.
    from megatron_ext.data.indexed import preprocess
    from megatron_ext.tokenization.loading import load_tokenizer

    preprocess.check_inputs(config.input, config)
    tokenizer = load_tokenizer(tokenizer_config) or preprocess.train_tokenizer(
        config.input, config, tokenizer_config
    )
    outcome = "Done" if preprocess.preprocess_records(config, tokenizer) else "Already up to date"
    if config.num_parts > 1:
        outcome += f": part {config.part_index}. When all {config.num_parts} parts are done"
    for prefix in preprocess.list_output_prefixes(config):
        logger.info(f"{outcome}: train with --data-path {prefix}")
    if not config.split_sentences:
        logger.info(
            "--split-sentences is not set, so BERT pretraining on this dataset requires "
            "--bert-no-binary-head."
        )
