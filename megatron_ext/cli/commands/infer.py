"""Run a model on texts or images, with its layers pipelined across heterogeneous devices."""

from collections.abc import Sequence
from datetime import timedelta

from megatron_ext.base.config_values import build_config
from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.finetune_config import PredictionOverrides
from megatron_ext.base.inference_config import (
    InputConfig,
    NetworkConfig,
    OutputConfig,
    PlacementConfig,
    ShardConfig,
)
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.cli.model_flags import add_model_flags, build_loader_options
from megatron_ext.cli.parsing import Parser
from megatron_ext.edge.shards.registry import format_model_list
from megatron_ext.utils.outputs import reserve_standard_output


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext infer` with the flags in `argv`."""
    parser = Parser("megatron-ext infer", __doc__)
    parser.add_config("input, on the data rank", InputConfig)
    parser.add_config("task settings (default: as in training)", PredictionOverrides)
    parser.add_config("output, on the data rank", OutputConfig)
    parser.add_config("placement, on the data rank", PlacementConfig)
    parser.add_config("network", NetworkConfig)
    parser.add_config("timeout", ParallelConfig, "distributed_timeout_minutes")
    parser.add_config("model and device", ShardConfig)
    parser.add_config("special tokens", TokenizerConfig, "parse_special_tokens")
    add_model_flags(parser)
    arguments = vars(parser.parse_args(argv))
    network_config = build_config(NetworkConfig, arguments)
    output_config = build_config(OutputConfig, arguments)
    network_config.export_environment()
    if output_config.list_models:
        print(format_model_list())
        return
    reserve_standard_output(output_config.output)
    shard_config = build_config(ShardConfig, arguments)
    task_overrides = build_config(PredictionOverrides, arguments)
    input_config = build_config(InputConfig, arguments | {"task_overrides": task_overrides})
    placement_config = build_config(PlacementConfig, arguments)
    timeout = timedelta(minutes=build_config(ParallelConfig, arguments).distributed_timeout_minutes)
    # A deferred import, so that --help and flag errors do not wait for torch.
    from megatron_ext.edge.inference import infer_to_file

    report = infer_to_file(
        shard_config,
        input_config,
        output_config.output,
        placement_config,
        timeout=timeout,
        interface=network_config.interface,
        secret_file=network_config.secret_file,
        **build_loader_options(arguments),
    )
    if report:
        print(f"{report}\nWrote {output_config.output}.")
