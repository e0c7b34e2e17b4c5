"""Writes a run's flags, resolved settings and library versions into its directory."""

import importlib.metadata
import json
import platform
from contextlib import suppress
from dataclasses import fields
from typing import Any

import torch
import yaml

from megatron_ext.base.config_values import serialize_config
from megatron_ext.base.flags import format_flag_name
from megatron_ext.base.run_config import RUN_CONFIG_FILE, RUN_INFO_FILE, RunConfig, read_run_info
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.files import atomic_write
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

_PACKAGES = (
    *("megatron-ext", "triton", "numpy", "tokenizers", "transformers", "safetensors"),
    *("megatron-core", "deepspeed"),
)
# These are stored as flags even if they were not passed, since their defaults depend on the number
# of ranks, the data or the release. Passing any other default could change how a run resolves.
_PINNED_FIELDS = (
    *("objective", "seed", "global_batch_size", "optimizer", "lr", "min_lr", "lr_decay_style"),
    *("weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "adam_eps"),
)


def write_run_description(
    run_config: RunConfig, trainer: Trainer, pins_defaults: bool = True
) -> None:
    """On rank 0, describe the run in its --save directory. A write error is only a warning.

    Args:
        run_config: The parsed command line.
        trainer: The trainer, whose job has the resolved settings.
        pins_defaults: Whether to add the values of `_PINNED_FIELDS` to the stored flags.
    """
    job = trainer.job
    directory = job.settings.checkpoints.save
    invocation = run_config.invocation
    if directory is None or invocation is None or trainer.mesh.rank != 0:
        return
    settings: dict[str, Any] = {}
    for group_field in fields(job.settings):
        if group := getattr(job.settings, group_field.name):
            settings |= serialize_config(group)
    if not settings["step_batch_size_schedule"]:
        settings["global_batch_size"] = trainer.sizes.final_size
    flags = dict(invocation.flags)
    for name in _PINNED_FIELDS if pins_defaults else ():
        if settings.get(name) is not None:
            flags.setdefault(format_flag_name(name), settings[name])
    versions = _collect_versions()
    _log_changed_versions(read_run_info(directory).get("versions", {}), versions)
    info = {
        "command": invocation.command,
        "output_flags": invocation.output_flags,
        "start_iteration": trainer.progress.iteration,
        "versions": versions,
        "world_size": trainer.mesh.size,
        "device": torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else "cpu",
        "settings": settings,
        "model": serialize_config(job.model),
    }
    mapping = {name.removeprefix("--"): value for name, value in flags.items()}
    config_text = (
        f"# The flags of this {invocation.command} run. {RUN_INFO_FILE} has all settings.\n"
        "# To repeat the run, pass this file as --config, with a new --save.\n"
        + yaml.safe_dump(mapping, sort_keys=False, allow_unicode=True)
    )
    texts = {RUN_INFO_FILE: json.dumps(info, indent=2) + "\n", RUN_CONFIG_FILE: config_text}
    for file_name, text in texts.items():
        try:
            with atomic_write(directory / file_name) as file:
                file.write(text.encode())
        except OSError as error:
            logger.warning(
                f"Cannot write {directory / file_name}: {error.strerror}. To resume this run, "
                "pass all of its flags."
            )


def _collect_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def _log_changed_versions(stored: dict[str, str], current: dict[str, str]) -> None:
    if changes := [
        f"{name} from {stored[name]} to {version}"
        for name, version in current.items()
        if stored.get(name, version) != version
    ]:
        logger.info(f"Versions changed since the previous launch: {', '.join(changes)}.")
