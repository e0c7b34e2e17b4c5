"""Layers whose weights are sharded over a tensor group. Activations are [rows, features]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.model_config import Activation
from megatron_ext.ops.accumulation import AccumulatingLinear, can_accumulate_gradient
from megatron_ext.ops.activation import (
    add_bias_and_activate,
    apply_activation,
    apply_linear_with_activation,
)
from megatron_ext.ops.matmul import is_prepacked, linear, pad_rows
from megatron_ext.parallel.cross_entropy import vocab_parallel_cross_entropy
from megatron_ext.parallel.shards import to_local
from megatron_ext.parallel.tensor_group import ONE_RANK, TensorGroup


def _create_weight(row_count: int, column_count: int) -> Tensor:
    """Create a random weight. On the meta device, as in `pretrain`, initialization is deferred."""
    weight = torch.empty(row_count, column_count)
    return weight if weight.is_meta else weight.normal_(std=0.02)


def _apply_column_parallel_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: TensorGroup
) -> Tensor:
    if can_accumulate_gradient(x, weight):
        return AccumulatingLinear.apply(x, weight, bias, group, None)
    return linear(group.copy_to_tensor_parallel_region(x), weight, bias)


class ColumnParallelLinear(nn.Module):
    """Linear layer whose output features are sharded across tensor ranks.

    Args:
        input_size: The number of input features.
        output_size: The number of output features, over all ranks.
        group: The tensor-parallel group. The default, a single rank, gives an unsharded layer.
        bias: Whether the layer has a bias.
    """

    def __init__(
        self, input_size: int, output_size: int, group: TensorGroup = ONE_RANK, bias: bool = True
    ) -> None:
        super().__init__()
        self.group = group
        self.weight = group.shard_parameter(_create_weight(output_size, input_size), dim=0)
        self.bias = group.shard_parameter(torch.zeros(output_size), dim=0) if bias else None

    def forward(
        self, x: Tensor, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        """Return this rank's output features. See `apply_linear_with_activation` for `gated`."""
        weight = to_local(self.weight)
        bias = None if self.bias is None else to_local(self.bias)
        if activation is None:
            return _apply_column_parallel_linear(x, weight, bias, self.group)
        if x.is_cuda:
            output = _apply_column_parallel_linear(x, weight, None, self.group)
            return add_bias_and_activate(output, bias, activation, gated)
        if can_accumulate_gradient(x, weight):
            output = _apply_column_parallel_linear(x, weight, bias, self.group)
            return apply_activation(output, activation, gated)
        return apply_linear_with_activation(
            self.group.copy_to_tensor_parallel_region(x), weight, bias, activation, gated
        )

    def apply_to_replicated(self, x: Tensor) -> Tensor:
        """Apply the layer to `x`, which is the output of `copy_to_tensor_parallel_region`.

        Layers that share an input then share one collective.
        """
        return linear(x, to_local(self.weight), None if self.bias is None else to_local(self.bias))


class RowParallelLinear(nn.Module):
    """Linear layer whose input features are sharded, and whose partial outputs are summed.

    Args:
        input_size: The number of input features, over all ranks.
        output_size: The number of output features.
        group: The tensor-parallel group. The default, a single rank, gives an unsharded layer.
        bias: Whether the layer has a bias.
    """

    def __init__(
        self, input_size: int, output_size: int, group: TensorGroup = ONE_RANK, bias: bool = True
    ) -> None:
        super().__init__()
        self.group = group
        self.weight = group.shard_parameter(_create_weight(output_size, input_size), dim=1)
        self.bias = nn.Parameter(torch.zeros(output_size)) if bias else None

    @property
    def fuses_bias(self) -> bool:
        """Whether the weight is prepacked or quantized, so that its kernel adds the bias."""
        return self.group.size == 1 and is_prepacked(self.weight)

    def forward(self, x: Tensor, add_bias: bool = True) -> Tensor:
        """Apply the layer. Pass `add_bias=False` to fuse the bias into a later kernel."""
        if self.fuses_bias:
            return linear(x, self.weight, self.bias if add_bias else None)
        # Add the bias after the reduction, which would otherwise sum it once per rank.
        weight = to_local(self.weight)
        if can_accumulate_gradient(x, weight):
            output = AccumulatingLinear.apply(x, weight, None, None, self.group)
        else:
            output = self.group.reduce_from_tensor_parallel_region(linear(x, weight))
        return output + self.bias if add_bias and self.bias is not None else output


class VocabParallelEmbedding(nn.Module):
    """Word embedding sharded along the vocabulary. It also serves as the tied output layer.

    Args:
        vocab_size: The full vocabulary size, which the group size need not divide.
        hidden_size: The embedding size.
        group: The tensor-parallel group.
    """

    def __init__(self, vocab_size: int, hidden_size: int, group: TensorGroup = ONE_RANK) -> None:
        super().__init__()
        self.group = group
        self.vocab_size = vocab_size
        self.weight = group.shard_parameter(_create_weight(vocab_size, hidden_size), dim=0)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.group.size == 1:
            return F.embedding(tokens, self.weight)
        vocab_range = self.group.get_local_range(self.vocab_size)
        is_local = (tokens >= vocab_range.start) & (tokens < vocab_range.stop)
        embeddings = F.embedding((tokens - vocab_range.start) * is_local, to_local(self.weight))
        return self.group.reduce_from_tensor_parallel_region(embeddings * is_local[..., None])

    def compute_logits(self, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return the gathered logits, [rows, vocab_size]. `bias` is sharded like the weight."""
        local_logits = self._compute_local_logits(hidden, bias)[
            :, : len(self.group.get_local_range(self.vocab_size))
        ]
        return self.group.gather_columns(local_logits, self.vocab_size)

    def cross_entropy(
        self, hidden: Tensor, targets: Tensor, bias: Tensor | None = None, smoothing: float = 0.0
    ) -> Tensor:
        """Return the loss of each row, without gathering the logits.

        Args:
            hidden: Hidden states, [rows, hidden_size].
            targets: Token ids, [rows]. A negative id is ignored.
            bias: The output bias, sharded like the weight.
            smoothing: The label smoothing, as in `F.cross_entropy`.
        """
        return vocab_parallel_cross_entropy(
            self._compute_local_logits(hidden, bias),
            targets,
            self.group,
            smoothing,
            self.vocab_size,
        )

    def _compute_local_logits(self, hidden: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else pad_rows(to_local(bias))
        return linear(
            self.group.copy_to_tensor_parallel_region(hidden), pad_rows(to_local(self.weight)), bias
        )
