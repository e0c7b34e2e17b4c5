"""DeBERTa-v2's first block, which runs in parallel with a convolution over the tokens.

Shapes: T tokens, D hidden size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.models import dropout
from megatron_ext.models.block import Block, BlockInput, create_norm
from megatron_ext.ops.matmul import linear
from megatron_ext.ops.residual import Branch, add_and_norm
from megatron_ext.parallel import TensorGroup


class TokenConvolution(nn.Module):
    """A 1-D convolution over packed tokens, with zero padding at both ends of every sample."""

    def __init__(self, hidden_size: int, kernel_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden_size, hidden_size, kernel_size))
        self.bias = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x_TD: Tensor, positions_T: Tensor) -> Tensor:
        radius = self.weight.shape[2] // 2
        padded = F.pad(x_TD, (0, 0, radius, radius))
        padded_positions = F.pad(positions_T, (0, radius))
        neighbors = []
        for shift in range(-radius, radius + 1):
            # Two tokens are in one sample if the later one's position is at least their distance.
            is_same_sample = padded_positions.narrow(0, max(shift, 0), len(x_TD)) >= abs(shift)
            neighbor_TD = padded.narrow(0, radius + shift, len(x_TD))
            neighbors.append(torch.where(is_same_sample[:, None], neighbor_TD, 0))
        return linear(torch.stack(neighbors, 2).flatten(1), self.weight.flatten(1), self.bias)


class ConvolutionBlock(Block):
    """Computes `norm(block(x) + activation(convolution(x)))`. The block must be post-norm.

    Between the four steps, the residual stream has 2 x D columns: the block's, then the
    convolution's output. Sharded inference can therefore still split the block after any step.
    """

    def __init__(
        self, config: ModelConfig, layer: int, group: TensorGroup, recompute: str | None = None
    ) -> None:
        super().__init__(config, layer, group, recompute)
        self.convolution = TokenConvolution(config.hidden_size, config.convolution_size)
        self.convolution_norm = create_norm(config)

    def run_self_attention(self, x_TD: Tensor, inputs: BlockInput) -> tuple[Tensor, Tensor]:
        group = self.group
        # A token's neighbors may be on another rank, so every rank convolves all rows.
        branch = self.convolution(
            group.gather_from_sequence_parallel_region(x_TD), inputs.positions
        )
        if inputs.kept:
            branch = branch.index_select(0, inputs.kept.indices)
        seed = inputs.get_seed(dropout.CROSS_OUTPUT)  # an encoder block has no cross-attention
        branch = dropout.apply_dropout(
            group.scatter_to_sequence_parallel_region(branch), self.config.hidden_dropout, seed
        )
        branch = branch.tanh() if self.config.convolution_activation == "tanh" else F.gelu(branch)
        x_TD, context = super().run_self_attention(x_TD, inputs)
        return torch.cat([x_TD, branch], 1), context

    def project_attention_output(
        self, x_TD: Tensor, context: Tensor, inputs: BlockInput
    ) -> tuple[Tensor, Tensor]:
        x_TD, branch = _split_stream(x_TD)
        x_TD, mlp_input_TD = super().project_attention_output(x_TD, context, inputs)
        return torch.cat([x_TD, branch], 1), mlp_input_TD

    def run_mlp_up(self, input_TD: Tensor) -> Tensor:
        # A shard that starts at this step passes the residual stream.
        return super().run_mlp_up(input_TD[:, : self.config.hidden_size].contiguous())

    def run_mlp_down(self, x_TD: Tensor | None, up_TF: Tensor, inputs: BlockInput) -> Tensor:
        assert x_TD is not None
        x_TD, branch = _split_stream(x_TD)
        x_TD = super().run_mlp_down(x_TD, up_TF, inputs)
        return add_and_norm(x_TD, Branch(branch), self.convolution_norm)[1]


def _split_stream(stream: Tensor) -> tuple[Tensor, Tensor]:
    x_TD, branch = stream.chunk(2, 1)
    return x_TD.contiguous(), branch.contiguous()
