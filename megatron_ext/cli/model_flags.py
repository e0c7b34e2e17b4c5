"""The flags that complete a loaded model, for the commands that run one without training it."""

from collections.abc import Mapping
from typing import Any

from megatron_ext.base.config_values import build_config
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.model_config import ModelConfig
from megatron_ext.cli.parsing import Parser, build_model_overrides


def add_model_flags(parser: Parser) -> None:
    """Add the tokenizer and architecture flags, for checkpoints that do not store them."""
    tokenizer_fields = "tokenizer_model", "vocab_file", "tokenizer_type"
    parser.add_config("tokenizer, if the model has none", TokenizerConfig, *tokenizer_fields)
    parser.add_config("model settings that a Megatron-LM checkpoint does not store", ModelConfig)


def build_loader_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Build the loader's `tokenizer` and `overrides` keywords from `add_model_flags`' flags."""
    return {
        "tokenizer": build_config(TokenizerConfig, arguments),
        "overrides": build_model_overrides(arguments),
    }
