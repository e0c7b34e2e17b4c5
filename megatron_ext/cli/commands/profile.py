"""Measure a model's layer times on this device, and add them to the files that `schedule` reads."""

import os
from collections.abc import Sequence

from megatron_ext.base.config_values import build_config, get_field_names
from megatron_ext.base.inference_config import InputConfig, ProfileConfig, ProfileFiles, ShardConfig
from megatron_ext.cli.model_flags import add_model_flags, build_loader_options
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.errors import UserError


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext profile` with the flags in `argv`."""
    parser = Parser("megatron-ext profile", __doc__)
    input_fields = get_field_names(InputConfig) - {"id_key"}
    parser.add_config("sample input, which determines the text lengths", InputConfig, *input_fields)
    parser.add_config("device type", ProfileConfig)
    parser.add_config("profile files to update", ProfileFiles)
    parser.add_config("model and device", ShardConfig, *get_field_names(ShardConfig) - {"int8"})
    add_model_flags(parser)
    arguments = vars(parser.parse_args(argv))
    shard_config = build_config(ShardConfig, arguments)
    input_config = build_config(InputConfig, arguments)
    profile_config = build_config(ProfileConfig, arguments)
    files = build_config(ProfileFiles, arguments)
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError("`profile` measures one device. Run it without torchrun, on each device.")
    # A deferred import, so that --help and flag errors do not wait for torch.
    from megatron_ext.edge.partition.device_profiling import profile_device

    summary = profile_device(
        shard_config, input_config, profile_config, files, **build_loader_options(arguments)
    )
    print(summary)
