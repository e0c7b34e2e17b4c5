"""The edge's and the server's halves of a classifier that is split in or after one block.

Shapes: T tokens, D hidden size, R the rank of the low-rank projection.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.data.bert_batch import BertBatch
from megatron_ext.models import ClassifierModel
from megatron_ext.models.block import Block, BlockInput
from megatron_ext.models.low_rank_blocks import BottleneckBlock, SvdBlock
from megatron_ext.models.stack import get_block_class
from megatron_ext.parallel import Stage
from megatron_ext.training.trainer import Trainer
from megatron_ext.utils.errors import UserError


@dataclass(kw_only=True)
class SplitBatch(BertBatch):
    """A batch with `lengths`, the token counts: the only text metadata sent to the server."""

    lengths: list[int]


class SplitClassifier(ClassifierModel):
    """One half of a classifier. Both halves hold a part of the split block.

    Args:
        config: The model's architecture. `config.cut` is None for an exact split.
        stage: Stage 0 of 2 for the edge, or stage 1 for the server.
        layer: The one-based index of the split block.
    """

    def __init__(self, config: ModelConfig, stage: Stage, layer: int) -> None:
        if config.heads_read_decoder:
            raise UserError(
                "split-finetune cannot split a classifier that runs a decoder, as BART's does. "
                "Pass an encoder as --pretrained-checkpoint, or use finetune-classifier."
            )
        index = layer - 1
        is_edge = stage.is_first
        super().__init__(
            config, stage, range(layer) if is_edge else range(index, config.num_layers)
        )
        recompute = cast(Block, self.encoder.blocks[str(index)]).recompute
        edge_class, server_class = _BLOCK_CLASSES[config.cut.method if config.cut else None]
        if config.cut is None:
            edge_class = get_block_class(config, index)
        block = (edge_class if is_edge else server_class)(config, index, stage.tensor, recompute)
        # Remove the other half's parameters. The remaining parameters keep their unsplit names.
        for name, _ in list(block.named_children()):
            if (name in _get_server_modules(config)) == is_edge:
                setattr(block, name, nn.Identity())
        self.encoder.blocks[str(index)] = block
        if is_edge:
            self.encoder.final_norm = None
        self._splits_last_block = layer == config.num_layers

    def count_boundary_rows(self, batch: SplitBatch) -> tuple[int, int]:
        """Return the row count of the activation between the halves, without and with padding."""
        if batch.kept and self._splits_last_block:
            return len(batch.lengths), len(batch.kept.indices)
        return sum(batch.lengths), batch.rows


class _EdgeSvdBlock(SvdBlock):
    """Runs attention and the first two SVD factors of the MLP's up-projection."""

    def run_steps(self, x_TD: Tensor, inputs: BlockInput) -> Tensor:
        x_TD, context = self.run_self_attention(x_TD, inputs)
        _, mlp_input_TD = self.project_attention_output(x_TD, context, inputs)
        return self.narrow(mlp_input_TD)


class _ServerSvdBlock(SvdBlock):
    """Runs the last SVD factor of the MLP's up-projection, and the down-projection."""

    def run_steps(self, x_TR: Tensor, inputs: BlockInput) -> Tensor:
        return self.run_mlp_down(None, self.run_mlp_up(x_TR), inputs)


class _ServerBottleneckBlock(BottleneckBlock):
    """Projects the bottleneck activations back to the hidden size."""

    def run_steps(self, x_TR: Tensor, inputs: BlockInput) -> Tensor:
        return self.widen(x_TR)


class _ServerExactBlock(Block):
    """Returns its input unchanged, since the edge runs the entire block in an exact split."""

    def run_steps(self, x_TD: Tensor, inputs: BlockInput) -> Tensor:
        return x_TD


# The classes of the edge's and the server's parts, by `Cut.method`.
_BLOCK_CLASSES: dict[str | None, tuple[type[Block], type[Block]]] = {
    None: (Block, _ServerExactBlock),
    "svd": (_EdgeSvdBlock, _ServerSvdBlock),
    "bottleneck": (BottleneckBlock, _ServerBottleneckBlock),
}


def _get_server_modules(config: ModelConfig) -> set[str]:
    """Return the names of the split block's modules that the server holds."""
    if config.cut is None:
        return set()
    if config.cut.method == "bottleneck":
        return {"widen"}
    return {"mlp_up", "mlp_down"} | ({"mlp_norm"} if config.post_norm else set())


def get_tied_gradients(trainer: Trainer) -> list[Tensor]:
    """Return the gradients of the parameters that both halves hold."""
    ties = trainer.modules[0].model.ties()
    return [weight.grad for weight in trainer.weights.trained if weight.name in ties]


def backpropagate_gradient(output: Tensor, gradient: Tensor) -> None:
    """Run `output.backward(gradient)`, avoiding the 0.5 s import of sympy in its first call."""
    (output * gradient).sum().backward()


def allocate_gradients(model: torch.nn.Module) -> None:
    """Give each trained CPU parameter a zero gradient, if it has none.

    A linear layer accumulates inside its GEMM only if the gradient exists in the forward pass.
    Whether a backward pass precedes that depends on message timing, and would change the rounding.
    """
    for parameter in model.parameters():
        if parameter.is_cpu and parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
