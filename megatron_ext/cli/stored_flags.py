"""Selects the flags that a run stores, and restores them for `--load RUN`."""

import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from megatron_ext.base.run_config import RUN_CONFIG_FILE, Invocation, read_run_info
from megatron_ext.cli.config_file import (
    FlagValues,
    convert_values,
    log_overrides,
    override_flags,
    read_config_file,
)
from megatron_ext.cli.parsing import Parser
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# With one of these flags, a command trains nothing, and so has nothing to save.
_READ_ONLY_FLAGS = {"--dry-run", "--verify-layout", "--skip-train"}
# These flags describe one launch of a run, and are not stored.
_LAUNCH_FLAGS = _READ_ONLY_FLAGS | {
    *("--load", "--save", "--finetune", "--no-load-optim"),
    *("--exit-interval", "--exit-duration-in-mins", "--verify-steps", "--device-memory"),
    *("--profile", "--profile-step-start", "--profile-step-end", "--profile-ranks"),
    *("--profile-dir", "--rank", "--world-size", "--address", "--port", "--interface"),
    "--secret-file",
}
# A resumed run continues these outputs. A repetition must not write to them.
_OUTPUT_FLAGS = ("--metrics-file", "--tensorboard-dir", "--wandb-save-dir", "--wandb-exp-name")
_MODEL_PARALLEL_FLAGS = ("--tensor-model-parallel-size", "--pipeline-model-parallel-size")
_LAYOUT_FLAGS = (
    *_MODEL_PARALLEL_FLAGS,
    "--num-layers-per-virtual-pipeline-stage",
    "--pipeline-model-parallel-split-rank",
)
_DATA_FLAGS = {"--data-path", "--train-data-path"}


def add_stored_flags(
    parser: Parser,
    flags: FlagValues,
    required_flags: Sequence[Collection[str]],
    subdirectory: str = "",
) -> FlagValues:
    """Return `flags` with the stored flags of the --load run added, unless they define a run.

    Args:
        parser: The command's parser.
        flags: The flags of the command line and of --config.
        required_flags: `flags` define a run by themselves if they have one flag of each group.
        subdirectory: The directory within the run that holds the stored flags.
    """
    names = {name for name, values in flags.items() if values is not None}
    if not (load := flags.get("--load")) or names & {"--finetune", "--demo"}:
        return flags
    load_path = Path(load[0])
    is_checkpoint = (
        load_path.name.startswith("iter_") and not (load_path / RUN_CONFIG_FILE).exists()
    )
    run_directory = load_path.parent if is_checkpoint else load_path
    config_path = run_directory / subdirectory / RUN_CONFIG_FILE
    has_required_flags = all(names.intersection(group) for group in required_flags)
    if has_required_flags and (names & _DATA_FLAGS or not parser.command.startswith("pretrain")):
        return flags
    if not config_path.is_file():
        if not has_required_flags:
            logger.info(f"There is no {config_path}, so --load needs all flags of the run.")
        return flags
    info = read_run_info(config_path.parent)
    _check_same_command(info.get("command"), parser.command, run_directory)
    stored = read_config_file(config_path, parser)
    if has_required_flags and not stored.keys() & _DATA_FLAGS:  # a script with its own data
        return flags

    start_iteration = info.get("start_iteration")
    if start_iteration and not any(config_path.parent.glob("iter_*")):
        raise UserError(
            f"--load {run_directory} holds no checkpoint, and its last job started after iteration "
            f"{start_iteration}. Pass the checkpoint that it started from as --load, with --config "
            f"{config_path} and --save {run_directory}."
        )
    if is_checkpoint and "--save" not in names:
        stored.pop("--save-interval-in-mins", None)  # it requires --save
    if not names & {"--dry-run", *_MODEL_PARALLEL_FLAGS}:
        stored = _fit_layout(stored)
    if not is_checkpoint and not names & _READ_ONLY_FLAGS:
        flags = {"--save": load} | flags
        if (save := flags["--save"]) and Path(save[0]).resolve() == run_directory.resolve():
            for name, value in info.get("output_flags", {}).items():
                is_path = (action := parser.find_action(name)) and action.type is Path
                stored[name] = [str(run_directory / value) if is_path else value]
    merged = override_flags(stored, flags)
    compared_names = [name for name in stored | merged if name not in _LAUNCH_FLAGS]
    logger.info(f"Using the flags in {config_path}.")
    log_overrides(parser, config_path, stored, merged, compared_names)
    return merged


def describe_invocation(parser: Parser) -> Invocation:
    """Return the flags that a run stores, after `parser` has parsed them."""
    flags = {
        name: convert_values(parser, name, values)
        for name, values in parser.flag_values.items()
        if values is not None
    }
    load = parser.flag_values.get("--load")
    if load and "--finetune" in flags and flags["--load"] != flags.get("--save"):
        flags["--pretrained-checkpoint"] = flags["--load"] if os.path.exists(load[0]) else load[0]
    output_flags = {name: flags.pop(name) for name in _OUTPUT_FLAGS if name in flags}
    for name, value in output_flags.items():
        # An output inside the run's directory moves with it.
        if "--save" in flags and Path(value).is_relative_to(flags["--save"]):
            output_flags[name] = os.path.relpath(value, flags["--save"])
    run_flags = {name: value for name, value in flags.items() if name not in _LAUNCH_FLAGS}
    return Invocation(parser.command, run_flags, output_flags)


def _check_same_command(stored_command: str | None, command: str, run_directory: Path) -> None:
    # A script that calls `pretrain` may resume a run of any pretraining command, and vice versa.
    commands = {stored_command or command, command}
    is_script = "pretrain" in commands and all(name.startswith("pretrain") for name in commands)
    if len(commands) > 1 and not is_script:
        raise UserError(
            f"--load {run_directory} is a run of {stored_command}. Resume it with that command, "
            "or pass it as --pretrained-checkpoint."
        )


def _fit_layout(stored: FlagValues) -> FlagValues:
    """Return `stored` without its model-parallel layout if this job has too few ranks for it."""
    replica_size = math.prod(int((stored.get(name) or ["1"])[0]) for name in _MODEL_PARALLEL_FLAGS)
    world_size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if replica_size < 1 or world_size % replica_size == 0:
        return stored
    logger.warning(
        f"The stored layout needs a multiple of {replica_size} ranks, and this job has "
        f"{world_size}, so it runs without tensor and pipeline parallelism."
    )
    return {name: values for name, values in stored.items() if name not in _LAYOUT_FLAGS}
