"""The `profile` command: profile one device, and store the result in the profile files."""

import socket
from itertools import islice

from megatron_ext.base.data_config import TokenizerConfig
from megatron_ext.base.inference_config import (
    InputConfig,
    ProfileConfig,
    ProfileFiles,
    ShardConfig,
    parse_comma_list,
)
from megatron_ext.base.model_config import NO_OVERRIDES, ModelOverrides
from megatron_ext.edge.batching import create_micro_batches
from megatron_ext.edge.partition.profile_files import ProfileKey, ProfileStore
from megatron_ext.edge.partition.profiler import ProfilingBatch, get_usable_memory, profile_layers
from megatron_ext.edge.partition.scheduler import MEGABYTE
from megatron_ext.edge.shards.factory import ShardedModel, open_sharded
from megatron_ext.ops.device import choose_device
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.locks import lock_shared_path
from megatron_ext.utils.log import get_logger
from megatron_ext.utils.storage import append_suffix

logger = get_logger(__name__)

_SAMPLED_BATCH_COUNTS = {"text": 64, "images": 1}
_PROFILING_SECONDS = 3.0
# The shape of the synthetic micro-batch that is profiled without --input.
_DEFAULT_SEQ_LENGTH = 128
_DEFAULT_MICRO_BATCH_SIZE = 8


def profile_device(
    shard_config: ShardConfig,
    input_config: InputConfig,
    profile_config: ProfileConfig,
    files: ProfileFiles,
    *,
    tokenizer: TokenizerConfig | None = None,
    overrides: ModelOverrides = NO_OVERRIDES,
) -> str:
    """Measure a model's layers on this device, and merge the result into `files`.

    Args:
        shard_config: The model, device and dtype.
        input_config: The input options. If `input_config.input` is None, synthetic input is used.
        profile_config: The device type and hosts to record the profile under.
        files: The profile files to update. Missing files are created.
        tokenizer: Tokenizer options for a checkpoint that does not include a tokenizer.
        overrides: Model settings that a Megatron-LM checkpoint does not store.

    Returns:
        A summary of the measurement.
    """
    hosts = parse_comma_list(profile_config.hosts or socket.gethostname())
    device = choose_device(shard_config.device)
    ranks_per_device = max(map(hosts.count, hosts))
    memory_bytes = get_usable_memory(shard_config, device, ranks_per_device)
    model = open_sharded(shard_config.load, shard_config.weights_file, tokenizer, overrides)
    batch = _create_profiling_batch(model, input_config)
    micro_batch_size = input_config.micro_batch_size or batch.micro_batch_size
    key = ProfileKey(shard_config.dtype_name, micro_batch_size)
    profile = profile_layers(model, batch, key, device, _PROFILING_SECONDS)

    type_name = profile_config.device_type or hosts[0]
    # Devices that share a file system may merge their profiles at the same time.
    with lock_shared_path(append_suffix(files.models_file, ".merge")):
        store = ProfileStore(files, missing_ok=True)
        store.add_profile(type_name, shard_config.load, profile)
        store.set_device_type(type_name, hosts, memory_bytes, profile_config.bandwidth_mbps)
        store.save_files()
    seconds = sum(profile.layer_seconds)
    return (
        f"{model.layer_count} layers take {1000 * seconds:,.1f} ms for a micro-batch of "
        f"{micro_batch_size}: {micro_batch_size / seconds:,.1f} inputs/s.\n"
        f"Added the device type {type_name}, with {memory_bytes / MEGABYTE:,.0f} MB, to "
        f"{', '.join(map(str, files.paths))}."
    )


def _create_profiling_batch(model: ShardedModel, config: InputConfig) -> ProfilingBatch:
    if config.input:
        # Use the CPU's default micro-batch size, since a plan requires one size for all devices.
        batches = create_micro_batches(model, config, None, all_ranks_use_gpus=False)
        sampled_batches = list(islice(batches, _SAMPLED_BATCH_COUNTS[model.modality]))
        if not sampled_batches:
            raise UserError(
                f"--input {config.input} is empty. Pass a file with representative records."
            )
        return ProfilingBatch.select_median(sampled_batches)
    micro_batch_size = config.micro_batch_size or _DEFAULT_MICRO_BATCH_SIZE
    seq_length = config.seq_length or _DEFAULT_SEQ_LENGTH
    if model.modality == "text":
        logger.info(f"Assuming texts of {seq_length} tokens. Pass --input to use actual lengths.")
    return ProfilingBatch(model.create_random_input(micro_batch_size, seq_length), micro_batch_size)
