"""Choosing the micro-batch size when --micro-batch-size is omitted.

The size is computed from the configuration and the device's total memory, without a trial run,
so a resumed job selects the same size and generates the same dropout masks.
"""

import math
import os
from dataclasses import replace

import torch

from megatron_ext.base.settings import Settings
from megatron_ext.optim.registry import get_optimizer_type
from megatron_ext.training.task import Job
from megatron_ext.utils.log import get_logger

logger = get_logger(__name__)

# Tokens per micro-batch above which throughput stops increasing, by device type.
_MAX_TOKENS = {"cpu": 8192, "cuda": 131072}
# Fraction of device memory. The rest covers the runtime, NCCL buffers, fragmentation and heads.
_USABLE_FRACTION = 0.75
_MICRO_BATCHES_PER_PIPELINE_RANK = 4  # keeps the pipeline idle fraction below 20%


def get_device_memory(device: torch.device) -> int:
    """Return the bytes of `device` memory that one rank may use."""
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // rank_count
    ranks_per_gpu = math.ceil(rank_count / torch.cuda.device_count())
    return torch.cuda.get_device_properties(device).total_memory // ranks_per_gpu


def with_largest_micro_batch(job: Job, data_size: int, memory_bytes: float) -> Job:
    """Return `job` with the largest micro-batch that divides each step and fits `memory_bytes`."""
    batch = job.settings.batch
    pipeline_size = job.settings.parallel.pipeline_size
    assert batch.global_batch_size
    step_sizes = [batch.global_batch_size, *(batch.rampup_batch_size or ())[:2]]
    step_sizes += [stage.batch_size for stage in batch.batch_size_stages]
    samples_per_rank = max(1, math.gcd(*step_sizes) // data_size)
    free_bytes = memory_bytes * _USABLE_FRACTION - estimate_state_bytes(job, data_size)
    limit = min(
        free_bytes / estimate_sample_bytes(job), _MAX_TOKENS[job.device.type] / batch.sample_tokens
    )
    if pipeline_size > 1:
        count = _MICRO_BATCHES_PER_PIPELINE_RANK * pipeline_size
        limit = min(limit, batch.global_batch_size / (data_size * count))
    size = max((n for n in range(1, int(limit) + 1) if samples_per_rank % n == 0), default=1)
    logger.info(
        f"Using --micro-batch-size {size}, chosen from the model's size and the device's memory."
    )
    return job.with_settings(batch=replace(batch, micro_batch_size=size))


def estimate_state_bytes(job: Job, data_size: int) -> float:
    """Estimate the bytes of one rank's weights, gradients and optimizer state."""
    model = job.model
    layout = job.settings.parallel
    attention = 4 * model.hidden_size * model.num_attention_heads * model.head_size
    mlp = (2 + model.gated_mlp) * model.hidden_size * model.mlp_size
    blocks = model.total_layers * (attention + mlp) + model.decoder_num_layers * attention
    embeddings = (
        (1 + model.untie_embeddings_and_output_weights) * model.vocab_size * model.hidden_size
    )
    count = (blocks / layout.pipeline_size + embeddings) / layout.tensor_size
    optimizer = job.settings.optimizer
    optimizer_bytes = 4 * (1 + len(get_optimizer_type(optimizer.optimizer).state_names))
    if optimizer.optimizer_cpu_offload:
        optimizer_bytes = 0
    compute_bytes = 4 + _get_element_size(job.settings)
    if layout.use_torch_fsdp2 and layout.pipeline_size == 1:
        return count * (optimizer_bytes + compute_bytes) / data_size
    if layout.shards_state:
        return count * ((optimizer_bytes + 4) / data_size + compute_bytes)
    return count * (optimizer_bytes + compute_bytes)


def estimate_sample_bytes(job: Job) -> float:
    """Estimate the activation bytes of one full-length sample per micro-batch."""
    model = job.model
    layout = job.settings.parallel
    batch = job.settings.batch
    heads_width = model.num_attention_heads * model.head_size
    target_count = batch.decoder_seq_length or 0

    # Activation elements per token and block. CPU kernels and DeBERTa's attention also save
    # attention weights and masks.
    stream = 4 * model.hidden_size / (layout.tensor_size if layout.sequence_parallel else 1)
    attention = 4 * heads_width
    if job.device.type == "cpu":
        stream *= 1.25 if model.hidden_dropout else 1
    if job.device.type == "cpu" or model.disentangled_terms:
        weight_count = model.num_attention_heads * batch.seq_length
        attention += weight_count * (2 if model.attention_dropout else 1)
    mlp = (2 + 2 * model.gated_mlp) * model.mlp_size
    encoder_block = batch.seq_length * (stream + (attention + mlp) / layout.tensor_size)
    decoder_block = (
        target_count * (1.5 * stream + (2 * attention + mlp) / layout.tensor_size)
        + batch.seq_length * 2 * heads_width / layout.tensor_size
    )
    # Pipeline rank 0 stores 1 / pipeline_size of the layers for pipeline_size micro-batches.
    blocks = model.num_layers * encoder_block + model.decoder_num_layers * decoder_block
    if layout.recompute_granularity == "full" and layout.recompute_method == "uniform":
        blocks = model.total_layers * batch.sample_tokens * model.hidden_size
    blocks *= 2 if layout.is_interleaved else 1
    mask_prob = max(job.settings.data.mask_prob, job.settings.data.final_mask_prob or 0)
    scored_count = batch.seq_length * mask_prob + target_count
    logits = 3 * scored_count * model.vocab_size / layout.tensor_size
    # The logits are freed before the blocks' backward passes allocate.
    backward = 1.5 * max(encoder_block, decoder_block)
    return (blocks + max(logits, backward)) * _get_element_size(job.settings)


def _get_element_size(settings: Settings) -> int:
    return getattr(torch, settings.precision.dtype_name).itemsize
