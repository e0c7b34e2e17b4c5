"""Choose the devices, their order and the layer partition that run a profiled model fastest."""

from collections.abc import Sequence

from megatron_ext.base.config_values import build_config
from megatron_ext.base.inference_config import ProfileFiles, ScheduleConfig
from megatron_ext.cli.parsing import Parser
from megatron_ext.edge.partition.offline_scheduling import create_schedule
from megatron_ext.utils.outputs import reserve_standard_output


def run(argv: Sequence[str]) -> None:
    """Run `megatron-ext schedule` with the flags in `argv`."""
    parser = Parser("megatron-ext schedule", __doc__)
    parser.add_config("schedule", ScheduleConfig)
    parser.add_config("files written by `profile`", ProfileFiles)
    arguments = vars(parser.parse_args(argv))
    config = build_config(ScheduleConfig, arguments)
    reserve_standard_output(config.output)
    print(create_schedule(config, build_config(ProfileFiles, arguments)))
