"""The model interface that the pipeline, the profiler and the scheduler use."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatron_ext.checkpoint.lazy_tensor import LazyTensor, fingerprint_weights
from megatron_ext.edge.inputs.base import BatchLimits, InputItem, InputReader, MicroBatch, Tensors
from megatron_ext.inference import prepare_for_inference
from megatron_ext.utils.errors import UserError
from megatron_ext.utils.storage import compute_digest

# The values of `problem_type` in a Hugging Face config.
SINGLE_LABEL = "single_label_classification"
MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"


class Shard(nn.Module):
    """A range of consecutive layers, which maps a tuple of tensors to a tuple of tensors.

    Floating-point tensors are activations, with features in the last dimension, and may be
    quantized between shards. Integer tensors must reach the next shard unchanged. The last shard
    returns one float32 tensor, with a row for each sample or, from a per-token head, each token.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device = device
        self.dtype = dtype

    @torch.no_grad()
    def forward(self, tensors: Sequence[Tensor]) -> Tensors:
        """Move `tensors` to this shard's device and dtype, and run its layers."""
        inputs = (
            tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)
            for tensor in tensors
        )
        return self.run_layers(*inputs)

    def run_layers(self, *tensors: Tensor) -> Tensors:
        """Compute this shard's outputs from inputs that are on its device."""
        raise NotImplementedError


class ShardedModel(ABC):
    """A model whose layers can be loaded separately. The constructor reads no weight values.

    Public methods number layers from 1, and their ranges are inclusive.

    Attributes:
        name: The model's name or path.
        labels: The name of each output of the head, or None if the output is an embedding.
        problem_type: `SINGLE_LABEL`, `MULTI_LABEL` or `REGRESSION`, as in a Hugging Face config.
        weights: All weights, by name.
        layer_weight_names: For each layer, the keys of its entries in `weights`.
        reader: The input reader, which converts inputs to micro-batches.
        has_identical_blocks: Whether all four-layer blocks but the first and the last have the same
            cost, so that only one of those blocks must be profiled.
    """

    name: str
    labels: tuple[str, ...] | None
    problem_type = SINGLE_LABEL
    weights: Mapping[str, LazyTensor]
    layer_weight_names: Sequence[Sequence[str]]
    reader: InputReader
    has_identical_blocks = True

    @property
    def layer_count(self) -> int:
        """The number of layers."""
        return len(self.layer_weight_names)

    @property
    def modality(self) -> str:
        """The input modality: "text" or "images"."""
        return self.reader.modality

    def compute_weight_bytes(self, dtype: torch.dtype = torch.float32) -> list[int]:
        """Return the size of each layer's weights in `dtype`."""
        return [
            sum(math.prod(self.weights[name].shape) for name in names) * dtype.itemsize
            for names in self.layer_weight_names
        ]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the layer sizes, and of the leading values of a few weights."""
        sampled_layers = [self.layer_weight_names[0], *self.layer_weight_names[-4:]]
        sampled_weights = {name: self.weights[name] for names in sampled_layers for name in names}
        return compute_digest(self.compute_weight_bytes(), fingerprint_weights(sampled_weights))

    def load_shard(
        self,
        first_layer: int,
        last_layer: int,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
        int8: bool = False,
    ) -> Shard:
        """Return layers `first_layer` to `last_layer`, reading only their weights.

        With `int8`, the transformer blocks multiply matrices in int8.
        """
        if not 1 <= first_layer <= last_layer <= self.layer_count:
            raise UserError(
                f"{self.name} has no layers {first_layer} to {last_layer}. Pass a range within 1 "
                f"to {self.layer_count}."
            )
        layer_indices = range(first_layer - 1, last_layer)
        shard = self._build_shard(layer_indices, torch.device(device), dtype, int8)
        return prepare_for_inference(shard, int8=int8)

    def read_batches(
        self,
        path: str | Path,
        micro_batch_size: int = 8,
        text_keys: Sequence[str] = (),
        label_key: str | None = None,
        seq_length: int | None = None,
        max_tokens: int | None = None,
        start_index: int = 0,
    ) -> Iterator[MicroBatch]:
        """Yield the micro-batches of a record file or a directory of images, in order.

        Args:
            path: The record file or the image directory.
            micro_batch_size: The maximum number of samples in a micro-batch.
            text_keys: The field of the text, or the two fields of a pair.
            label_key: The field of the ground-truth label.
            seq_length: Texts are truncated to this many tokens. Default: the model's limit.
            max_tokens: The maximum total number of tokens in a micro-batch of several texts.
            start_index: The number of leading inputs to skip.
        """
        items = self.reader.read_items(Path(path), text_keys, label_key)
        limits = BatchLimits(micro_batch_size, max_tokens, seq_length)
        return self.reader.create_batches(islice(items, start_index, None), limits)

    def count_inputs(
        self, path: str | Path, text_keys: Sequence[str] = (), label_key: str | None = None
    ) -> int:
        """Count the inputs at `path`, validating records and labels but not decoding images."""
        return sum(1 for _ in self.reader.read_items(Path(path), text_keys, label_key))

    def batches(
        self,
        items: Iterable[Any],
        micro_batch_size: int = 8,
        seq_length: int | None = None,
        max_tokens: int | None = None,
    ) -> Iterator[MicroBatch]:
        """Yield micro-batches of texts, text pairs or image paths. See `read_batches`."""
        limits = BatchLimits(micro_batch_size, max_tokens, seq_length)
        return self.reader.create_batches(map(InputItem, items), limits)

    def create_random_input(self, batch_size: int, seq_length: int = 128) -> Tensors:
        """Return a synthetic input for layer 1. `seq_length` is capped at the model's maximum."""
        return self.reader.create_random_input(batch_size, seq_length)

    def list_weight_names(self, layer_indices: range) -> set[str]:
        """Return the names of the weights of the zero-based `layer_indices`."""
        return {name for index in layer_indices for name in self.layer_weight_names[index]}

    @abstractmethod
    def _build_shard(
        self, layer_indices: range, device: torch.device, dtype: torch.dtype, int8: bool
    ) -> Shard:
        """Load the zero-based `layer_indices`. With `int8`, the caller quantizes the shard."""
