"""Predict the most probable tokens for each mask token of each text."""

import os
from collections.abc import Sequence

from megatron_ext.base.config_values import build_config
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.finetune_config import FillMaskConfig
from megatron_ext.cli.model_flags import add_model_flags, build_loader_options
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.outputs import reserve_standard_output


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext fill-mask` with the flags in `argv`."""
    parser = Parser("megatron-ext fill-mask", __doc__)
    parser.add_config("model, input and output", FillMaskConfig)
    parser.add_config("special tokens", TokenizerConfig, "parse_special_tokens")
    add_model_flags(parser)
    arguments = vars(parser.parse_args(argv))
    config = build_config(FillMaskConfig, arguments)
    reserve_standard_output(config.output)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("`fill-mask` runs in one process. Run it without torchrun.")
    # Deferred imports, so that --help and flag errors do not wait for torch.
    from megatron_ext.checkpoint import open_model
    from megatron_ext.tasks.fill_mask import fill_masks

    fill_masks(open_model(config.load, **build_loader_options(arguments)), config)
