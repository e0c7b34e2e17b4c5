"""The `megatron-ext split-finetune` command: fine-tuning across an edge device and a server."""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from megatron_ext.base.config_values import build_config
from megatron_ext.base.finetune_config import ClassifierConfig
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.inference_config import NetworkConfig
from megatron_ext.base.parallel_config import ParallelConfig
from megatron_ext.base.split_config import SplitConfig
from megatron_ext.cli.config_file import FlagValues
from megatron_ext.cli.finetuning import (
    build_finetuning_config,
    get_placeholders,
    parse_finetuning_flags,
)
from megatron_ext.cli.parsing import Parser
from megatron_ext.cli.stored_flags import add_stored_flags
from megatron_ext.cli.training_flags import build_run_config
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger, is_rank_zero

if TYPE_CHECKING:
    from megatron_ext.training.trainer import Trainer

logger = get_logger(__name__)

_DESCRIPTION = (
    "Fine-tune a classifier on two ranks. Rank 0, the edge, holds the data and the blocks up to "
    "--split-layer. Rank 1, the server, holds the other blocks and receives its settings from the "
    "edge."
)


def run(argv: Sequence[str]) -> Trainer:
    arguments, flags = parse_finetuning_flags(
        "split-finetune",
        _DESCRIPTION,
        argv,
        ClassifierConfig,
        _add_split_flags,
        distributed_backend="always gloo",
    )
    world_size = arguments.pop("world_size", 2 if "rank" in flags or "address" in flags else None)
    network = build_config(NetworkConfig, vars(flags) | {"world_size": world_size})
    network.export_environment()
    _check_split_layout(arguments)
    if not is_rank_zero():
        run_config = build_run_config(arguments, get_placeholders(arguments), flags)
        from megatron_ext.split.startup import run_server

        return run_server(run_config, network)
    run_config = build_finetuning_config(arguments, flags, ClassifierConfig)
    classifier = build_config(ClassifierConfig, arguments)
    split = build_config(SplitConfig, vars(flags))
    if split.split_method == "exact" and split.split_rank:
        logger.info(
            "--split-rank has no effect, since --split-method exact sends the full hidden state."
        )
    from megatron_ext.split.startup import run_edge

    return run_edge(run_config, network, classifier, split)


def _add_split_flags(parser: Any) -> None:
    parser.add_inherited_flags = partial(_add_side_flags, parser)
    parser.add_config("split", SplitConfig)
    parser.add_config(
        "network", NetworkConfig, "rank", "address", "port", "interface", "secret_file"
    )


def _add_side_flags(parser: Parser, flags: FlagValues) -> FlagValues:
    """Add the flags that this side stored, if --load is its only data or directory flag."""
    if (flags.get("--rank") or [os.environ.get("RANK", "0")]) == ["0"]:
        return add_stored_flags(parser, flags, [["--train-data"]], "edge")
    return add_stored_flags(parser, flags, [["--train-data", "--save"]], "server")


def _check_split_layout(arguments: dict[str, Any]) -> None:
    layout = build_config(ParallelConfig, arguments)
    if check_fields := arguments.keys() & {"dry_run", "verify_layout"}:
        raise UserError(
            f"{format_flag_name(min(check_fields))} is not supported by split-finetune; pass it to "
            "finetune-classifier."
        )
    if "skip_train" in arguments:
        raise UserError("--skip-train is not supported by split-finetune. Run `evaluate` instead.")
    if layout.tensor_size * layout.pipeline_size > 1:
        raise UserError(
            "Each side of split-finetune is one rank. Remove the parallel sizes "
            "(--tensor-model-parallel-size and --pipeline-model-parallel-size)."
        )
    if arguments.get("optimizer", "adam") != "adam":
        raise UserError("split-finetune supports only --optimizer adam.")
    if os.environ.get("WORLD_SIZE") != "2":
        raise UserError(
            "split-finetune runs on two ranks. Start it with `torchrun --nproc_per_node 2`, or on "
            "each machine with --rank and --address."
        )
