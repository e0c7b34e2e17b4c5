"""The `schedule` command: plan from stored profiles. This module does not import torch."""

from collections import Counter
from collections.abc import Iterable, Sequence

from megatron_ext.base.inference_config import ProfileFiles, ScheduleConfig
from megatron_ext.edge.partition.profile_files import ProfileKey, ProfileStore
from megatron_ext.edge.partition.rendering import render_plan
from megatron_ext.edge.partition.schedule_file import write_schedule
from megatron_ext.edge.partition.scheduler import (
    DeviceType,
    PlannedStage,
    compute_bottleneck,
    find_best_plan,
)
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.files import check_not_input
from megatron_ext.utils.log import ANY_RANK, get_logger

logger = get_logger(__name__)

_DTYPE_FLAGS = {"bfloat16": "--bf16", "float16": "--fp16"}


def create_schedule(config: ScheduleConfig, files: ProfileFiles) -> str:
    """Find the best plan for the profiles in `files`, and write it to `config.output`.

    Returns:
        A summary of the plan, ending with the `infer` flags that run it.
    """
    store = ProfileStore(files)
    for path in files.paths:
        check_not_input(config.output, path, "a profile")
    model_name = _select_model(store, config)
    sizes = store.get_model_sizes(model_name)
    hosts_by_type = {name: hosts for name, hosts in store.get_hosts_by_type().items() if hosts}
    profiles_by_type = {name: store.get_layer_seconds(name, model_name) for name in hosts_by_type}
    key = _select_profile_key(profiles_by_type.values(), config, files, model_name)
    bandwidths = {}
    for name, profiles in profiles_by_type.items():
        if key in profiles:
            bandwidths[name] = store.get_bandwidth(name)
        else:
            logger.info(
                f"Skipping device type {name}: it has no {key.dtype_name} profile with micro-batch "
                f"size {key.micro_batch_size}.",
                extra=ANY_RANK,
            )

    device_types = []
    for name, bandwidth in bandwidths.items():
        layer_seconds = profiles_by_type[name][key]
        if len(layer_seconds) != len(sizes.weight_bytes) or not bandwidth:
            raise UserError(
                f"{files.device_types_file}: {name} requires a positive bw_Mbps, and a time_s "
                f"value for each of the {len(sizes.weight_bytes)} layers of {model_name}; it has "
                f"{len(layer_seconds)}."
            )
        # A link has the bandwidth of its slower endpoint.
        link_bandwidths = {peer: min(bandwidth, bandwidths[peer]) for peer in bandwidths}
        memory_bytes = store.get_memory_bytes(name)
        device_types.append(
            DeviceType(name, hosts_by_type[name], memory_bytes, layer_seconds, link_bandwidths)
        )
    plan = find_best_plan(sizes.create_workload(key, config.quant), device_types)
    write_schedule(config.output, plan)
    return _format_summary(plan, device_types, key, config)


def _select_model(store: ProfileStore, config: ScheduleConfig) -> str:
    names = store.model_names
    if not names:
        raise UserError(f"{store.files.models_file} lists no model. Run `profile` first.")
    name = config.load or (names[0] if len(names) == 1 else "")
    if name not in names:
        raise UserError(
            f"--load must name a model in {store.files.models_file}: {', '.join(names)}."
        )
    return name


def _select_profile_key(
    profiles: Iterable[dict[ProfileKey, list[float]]],
    config: ScheduleConfig,
    files: ProfileFiles,
    model_name: str,
) -> ProfileKey:
    """Return the most common profile key that matches `config`. Ties select the newest key."""
    keys = [key for type_profiles in profiles for key in reversed(type_profiles)]
    matching_keys = [
        key
        for key in keys
        if (config.dtype or key.dtype_name).removeprefix("torch.") == key.dtype_name
        and config.micro_batch_size in (None, key.micro_batch_size)
    ]
    if not matching_keys:
        available = ", ".join(f"{dtype} at {size}" for dtype, size in sorted(set(keys))) or "none"
        raise UserError(
            f"No host in {files.devices_file} has a profile of {model_name} for this --dtype and "
            f"--micro-batch-size. Available profiles: {available}. Run `profile` on each device."
        )
    return max(matching_keys, key=matching_keys.count)


def _format_summary(
    plan: Sequence[PlannedStage],
    device_types: Sequence[DeviceType],
    key: ProfileKey,
    config: ScheduleConfig,
) -> str:
    lines = [render_plan(plan, key.micro_batch_size)]
    if len(plan) > 1 and (bottleneck_seconds := compute_bottleneck(plan)):
        single_device_seconds = min(sum(device_type.layer_seconds) for device_type in device_types)
        speedup = single_device_seconds / bottleneck_seconds
        lines.append(f"Speedup over the fastest single device: {speedup:.2f}x.")
    hosts = Counter(host for device_type in device_types for host in device_type.hosts)
    if unused_hosts := hosts - Counter(stage.host for stage in plan):
        lines.append(f"Unused hosts: {', '.join(unused_hosts.elements())}.")
    flags = [f"--schedule {config.output}", f"--micro-batch-size {key.micro_batch_size}"]
    if config.quant:
        flags.append(f"--quant {config.quant}")
    if key.dtype_name in _DTYPE_FLAGS:
        flags.append(_DTYPE_FLAGS[key.dtype_name])
    lines.append(f"Run this plan with `infer {' '.join(flags)}`.")
    return "\n".join(lines)
