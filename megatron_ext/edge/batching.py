"""Creation of the data rank's micro-batches, and the default micro-batch sizes."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megatron_ext.base.inference_config import InputConfig
from megatron_ext.edge.inputs.base import MicroBatch
from megatron_ext.edge.shards.base import ShardedModel


class _DefaultSizes(NamedTuple):
    image_count: int
    text_count: int
    token_count: int


# The smallest sizes at which matmuls reach peak throughput. Larger micro-batches would increase
# the pipeline bubble, the time that stages are idle while the pipeline fills and drains.
_CPU_SIZES = _DefaultSizes(image_count=4, text_count=256, token_count=1024)
_GPU_SIZES = _DefaultSizes(image_count=64, text_count=4096, token_count=32768)


def create_micro_batches(
    model: ShardedModel,
    config: InputConfig,
    inputs: Iterable[Any] | None,
    all_ranks_use_gpus: bool,
    start_index: int = 0,
) -> Iterator[MicroBatch]:
    """Batch `inputs`, or if it is None, the contents of `config.input` from `start_index`.

    Without `config.micro_batch_size`, texts are batched up to a token limit, and the limits depend
    on `all_ranks_use_gpus`.
    """
    defaults = _GPU_SIZES if all_ranks_use_gpus else _CPU_SIZES
    default_size = defaults.text_count if model.modality == "text" else defaults.image_count
    size = config.micro_batch_size or default_size
    max_tokens = None if config.micro_batch_size else defaults.token_count
    if inputs is not None:
        return model.batches(inputs, size, config.seq_length, max_tokens)
    assert config.input
    return model.read_batches(
        config.input,
        size,
        config.text_keys,
        config.label_key,
        config.seq_length,
        max_tokens,
        start_index,
    )


def time_batches[T](batches: Iterable[T]) -> Iterator[tuple[T, float]]:
    """Yield each micro-batch and the time in seconds that `batches` spent producing it."""
    start_time = time.perf_counter()
    for batch in batches:
        yield batch, time.perf_counter() - start_time
        start_time = time.perf_counter()
