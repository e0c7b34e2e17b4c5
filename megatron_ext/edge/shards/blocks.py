"""Shards of a transformer, in which each block is divided into four layers.

A shard passes the activations to the next shard, followed by a tensor of sequence lengths.
Shapes: T packed tokens, D hidden size.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.checkpoint.lazy_tensor import LazyTensor, split_row_range
from megatron_ext.data.bert_batch import OutputRows
from megatron_ext.data.packing import Packer
from megatron_ext.edge.inputs.base import Tensors
from megatron_ext.edge.shards.base import Shard
from megatron_ext.embedding.batches import concatenate_ranges
from megatron_ext.models.block import Block, BlockInput
from megatron_ext.ops.copies import to_device
from megatron_ext.ops.matmul import prepack_weight
from megatron_ext.ops.residual import add_and_norm
from megatron_ext.ops.segments import Segments

LAYERS_PER_BLOCK = 4
# The offset of each layer within its block.
_ATTENTION, _ATTENTION_OUTPUT, _MLP_UP, _MLP_DOWN = range(LAYERS_PER_BLOCK)
_LINEAR_MODULE_OFFSETS = {
    "qkv": _ATTENTION,
    "attention_output": _ATTENTION_OUTPUT,
    "mlp_up": _MLP_UP,
    "mlp_down": _MLP_DOWN,
}
_RELATIVE_POSITIONS_PREFIX = "encoder.relative_positions."


class BlockShard(Shard):
    """A range of a transformer's layers. Subclasses implement `embed_inputs` and `apply_head`.

    Args:
        model: The model, with at least the modules of `layer_indices` loaded.
        layer_indices: The zero-based indices of this shard's layers.
        head_token_count: The number of leading tokens per sample that the head reads, or None for
            all tokens. The last block computes outputs only for those tokens.
        device: The device of the weights.
        dtype: The dtype of the weights.
    """

    # oneDNN caches nearly 1 MB for each distinct row count, so token counts are rounded up.
    packer: Packer | None = Packer(multiple=16, token_bucket_count=64)

    def __init__(
        self,
        model: Any,
        layer_indices: range,
        head_token_count: int | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(device, dtype)
        self.model = model
        self.layer_indices = layer_indices
        self.head_token_count = head_token_count
        self.total_layer_count = LAYERS_PER_BLOCK * model.config.num_layers

    def embed_inputs(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the embeddings as [T, D], and the length of each sequence."""
        raise NotImplementedError

    def apply_head(self, x_TD: Tensor, lengths: np.ndarray) -> Tensor:
        """Return one output row per sample, from the final hidden states that the head reads."""
        raise NotImplementedError

    def run_layers(self, *tensors: Tensor) -> Tensors:
        layer_indices = self.layer_indices
        *state, lengths = self.embed_inputs(*tensors) if layer_indices.start == 0 else tensors
        host_lengths = lengths.cpu().numpy()
        token_count = len(state[0])
        last_attention_index = self.total_layer_count - LAYERS_PER_BLOCK
        has_only_head_tokens = (
            self.head_token_count is not None and layer_indices.start > last_attention_index
        )
        padding_count = 0
        if self.packer and not has_only_head_tokens:
            padding_count = self.packer.get_padded_length(token_count) - token_count
        block_input = self._create_block_input(np.append(host_lengths, padding_count))
        if padding_count:
            state = [F.pad(x, (0, 0, 0, padding_count)) for x in state]
        for index in layer_indices:
            if index == last_attention_index and self.head_token_count is not None:
                head_tokens = self._select_leading_tokens(host_lengths, self.head_token_count)
                block_input = replace(block_input, kept=head_tokens)
                token_count = len(host_lengths) * self.head_token_count
            block_index, offset = divmod(index, LAYERS_PER_BLOCK)
            block = self.model.encoder.blocks[str(block_index)]
            state = _run_block_layer(block, offset, state, block_input)
        if layer_indices[-1] % LAYERS_PER_BLOCK == _ATTENTION_OUTPUT:
            del state[0]  # The next shard recomputes the MLP's input from the residual stream.
        if layer_indices.stop < self.total_layer_count:
            return (*(x[:token_count] for x in state), lengths)
        _, x_TD = add_and_norm(state[0][:token_count], None, self.model.encoder.final_norm)
        return (self.apply_head(x_TD, host_lengths).float(),)

    def _create_block_input(self, lengths: np.ndarray) -> BlockInput:
        block_input = BlockInput(Segments.from_lengths(lengths), compute_positions(lengths))
        block_input = to_device(block_input, self.device)
        position_bias = self.model.encoder.create_position_bias(block_input.segments)
        return replace(block_input, position_bias=position_bias)

    def _select_leading_tokens(self, lengths: np.ndarray, count: int) -> OutputRows:
        indices = (lengths.cumsum() - lengths)[:, None] + np.arange(count)
        segments = Segments.from_lengths([count] * len(lengths) + [0])  # No padding token is kept.
        return to_device(OutputRows(torch.from_numpy(indices.ravel()), segments), self.device)


def compute_positions(lengths: np.ndarray) -> Tensor:
    """Return each packed token's position within its sequence."""
    return torch.from_numpy(concatenate_ranges(lengths))


def _run_block_layer(
    block: Block, offset: int, state: list[Tensor], block_input: BlockInput
) -> list[Tensor]:
    """Run the layer at `offset` in `block`. The last tensor of a state is the residual stream."""
    x_TD = state[-1]
    if offset == _ATTENTION:
        x_TD, context = block.run_self_attention(x_TD, block_input)
        return [context, x_TD]
    if offset == _ATTENTION_OUTPUT:
        x_TD, mlp_input_TD = block.project_attention_output(x_TD, state[0], block_input)
        return [mlp_input_TD, x_TD]
    if offset == _MLP_UP:
        has_mlp_input = len(state) == 2 or block.config.post_norm
        mlp_input_TD = state[0] if has_mlp_input else add_and_norm(x_TD, None, block.mlp_norm)[1]
        return [block.run_mlp_up(mlp_input_TD), x_TD]
    return [block.run_mlp_down(x_TD, state[0], block_input)]


def group_weights_by_layer(names: Iterable[str], config: ModelConfig) -> list[list[str]]:
    """Return the weight names of each layer.

    The first layer includes the embeddings, and the last layer the final norm and the head.
    """
    module_offsets = _LINEAR_MODULE_OFFSETS | {
        "attention_norm": _ATTENTION_OUTPUT if config.post_norm else _ATTENTION,
        "mlp_norm": _MLP_DOWN if config.post_norm else _MLP_UP,
        # DeBERTa's modules.
        "disentangled": _ATTENTION,
        "convolution": _ATTENTION,
        "convolution_norm": _MLP_DOWN,
        # The low-rank projections that split fine-tuning adds.
        "narrow": _MLP_UP if config.cut and config.cut.method == "svd" else _MLP_DOWN,
        "widen": _MLP_DOWN,
    }
    layers: list[list[str]] = [[] for _ in range(LAYERS_PER_BLOCK * config.num_layers)]
    for name in names:
        if name.startswith("encoder.blocks."):
            block_index, module_name = name.split(".")[2:4]
            layers[LAYERS_PER_BLOCK * int(block_index) + module_offsets[module_name]].append(name)
        elif name.startswith(_RELATIVE_POSITIONS_PREFIX):  # All attention layers share this table.
            for layer in layers[_ATTENTION::LAYERS_PER_BLOCK]:
                layer.append(name)
        else:
            layers[0 if name.startswith(("words.", "embeddings.")) else -1].append(name)
    return layers


def load_weight_subset(
    model: nn.Module,
    weights: Mapping[str, LazyTensor],
    names: Collection[str],
    device: torch.device,
    dtype: torch.dtype,
    prepacks: bool = True,
) -> None:
    """Load the weights `names` into the meta-device `model`, and remove unused modules.

    With `prepacks`, each block's matrices are prepacked as they are read, which limits peak memory.
    """
    _remove_unused_modules(model, "", names)
    buffer = torch.empty(0)
    # Prepacking copies a weight. To keep the originals from fragmenting the heap, weights of equal
    # size share one buffer, and smaller weights are loaded later, to reuse the freed memory.
    for name, meta_weight in sorted(model.named_parameters(), key=lambda item: -item[1].numel()):
        module_path, _, parameter_name = name.rpartition(".")
        if buffer.numel() != meta_weight.numel():
            del buffer
            buffer = torch.empty(meta_weight.numel(), dtype=dtype, device=device)
        weight = _read_in_chunks(weights[name], buffer.view(meta_weight.shape))
        is_linear = module_path.rpartition(".")[2] in _LINEAR_MODULE_OFFSETS
        if prepacks and is_linear and name.startswith("encoder.") and parameter_name == "weight":
            weight = prepack_weight(weight)
        if not weight.is_mkldnn:
            buffer = torch.empty(0)  # The weight was not copied, so it owns the old buffer.
        parameter = nn.Parameter(weight, requires_grad=False)
        setattr(model.get_submodule(module_path), parameter_name, parameter)
    for name, values in model.named_buffers():  # of a custom head
        module_path, _, buffer_name = name.rpartition(".")
        setattr(model.get_submodule(module_path), buffer_name, values.to(device))


def _read_in_chunks(source: LazyTensor, destination: Tensor) -> Tensor:
    """Copy `source` into `destination` in row chunks, and return `destination`.

    Chunking limits peak memory, since interleaving Q, K and V makes two temporary copies.
    """
    other_dimensions = [slice(0, size) for size in destination.shape[1:]]
    for row_range in split_row_range(range(len(destination)), source.shape):
        rows = slice(row_range.start, row_range.stop)
        source.read_into(destination[rows], (rows, *other_dimensions))
    return destination


def _remove_unused_modules(module: nn.Module, prefix: str, used_names: Collection[str]) -> None:
    for child_name, child in list(module.named_children()):
        child_prefix = f"{prefix}{child_name}."
        if any(name.startswith(child_prefix) for name in used_names):
            _remove_unused_modules(child, child_prefix, used_names)
        elif list(child.parameters()):
            setattr(module, child_name, None)
