"""Convert a model saved in any parallel layout to the Hugging Face or the native format."""

from collections.abc import Sequence

from megatron_ext.base.checkpoint_config import ConvertConfig
from megatron_ext.base.config_values import build_config
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.model_config import NO_OVERRIDES, ModelConfig
from megatron_ext.cli.parsing import Parser, build_model_overrides
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.launchers import translate_launcher_environment
from megatron_ext.utils.log import get_logger, is_rank_zero

logger = get_logger(__name__)


def run(argv: Sequence[str]) -> None:
    parser = Parser("megatron-ext convert-checkpoint", __doc__)
    parser.add_config("conversion", ConvertConfig)
    tokenizer_flags = "tokenizer_model", "vocab_file", "tokenizer_type", "vocab_size"
    parser.add_config("tokenizer, for a model that stores none", TokenizerConfig, *tokenizer_flags)
    parser.add_config("model, for arguments that a Megatron-LM checkpoint lacks", ModelConfig)
    arguments = vars(parser.parse_args(argv))
    config = build_config(ConvertConfig, arguments)
    tokenizer = build_config(TokenizerConfig, arguments)
    translate_launcher_environment()
    if not is_rank_zero():
        return
    # Deferred, so that --help does not import torch.
    from megatron_ext.checkpoint import open_model
    from megatron_ext.checkpoint.export import export_huggingface, export_native

    overrides = build_model_overrides(arguments)
    source = open_model(config.load, tokenizer, overrides)
    requested = vars(source.apply_overrides(overrides))
    stored = vars(source.apply_overrides(NO_OVERRIDES))
    if changes := [
        format_flag_name(name)
        for name in requested
        if name in overrides and requested[name] != stored[name]
    ]:
        raise UserError(
            f"convert-checkpoint does not modify the model. Remove {', '.join(changes)}."
        )
    if config.to == "native":
        export_native(source, config.save)
    else:
        export_huggingface(source.without_custom_heads(), config.save)
    logger.info(f"Wrote the weights and tokenizer of {source.name} to {config.save}.")
