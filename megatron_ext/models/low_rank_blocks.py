"""Blocks with the low-rank projection of `ModelConfig.cut`.

Split fine-tuning trains them. They are defined here because its checkpoints also load as one
model, for inference. Shapes are as in `models.block`, and R is the projection's rank.
"""

from torch import Tensor, nn

from megatron_ext.models.block import Block, BlockInput
from megatron_ext.parallel import ColumnParallelLinear


class SvdBlock(Block):
    """The MLP's first matrix is a product of three factors, and the MLP has no residual.

    `narrow` holds the first two factors, and `mlp_up` the third.
    """

    def create_mlp(self, input_size: int) -> None:
        assert self.config.cut
        rank = self.config.cut.rank
        self.narrow = nn.Sequential(
            ColumnParallelLinear(input_size, rank, bias=False),
            ColumnParallelLinear(rank, rank, bias=False),
        )
        super().create_mlp(rank)

    def run_mlp_up(self, input_TD: Tensor) -> Tensor:
        return super().run_mlp_up(self.narrow(input_TD))

    def run_mlp_down(self, x_TD: Tensor | None, up_TF: Tensor, inputs: BlockInput) -> Tensor:
        return super().run_mlp_down(None, up_TF, inputs)


class BottleneckBlock(Block):
    """The block's output is projected to R values per token by `narrow`, and back by `widen`."""

    def create_mlp(self, input_size: int) -> None:
        assert self.config.cut
        rank = self.config.cut.rank
        self.narrow = nn.Sequential(ColumnParallelLinear(self.config.hidden_size, rank))
        self.widen = ColumnParallelLinear(rank, self.config.hidden_size)
        super().create_mlp(input_size)

    def run_mlp_down(self, x_TD: Tensor | None, up_TF: Tensor, inputs: BlockInput) -> Tensor:
        return self.widen(self.narrow(super().run_mlp_down(x_TD, up_TF, inputs)))
