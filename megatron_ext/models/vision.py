"""ViT (Dosovitskiy et al. 2021) and DeiT (Touvron et al. 2021), for inference.

Shapes: B images, C channels, H x W pixels, N tokens per image, D hidden size.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatron_ext.base.model_config import ModelConfig
from megatron_ext.models.stack import Stack
from megatron_ext.models.stage_model import StageModel
from megatron_ext.ops.matmul import linear
from megatron_ext.parallel import ColumnParallelLinear


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The settings of a vision transformer that `ModelConfig` lacks."""

    image: tuple[int, int, int]  # C, H, W
    patch: tuple[int, int]  # height, width
    has_distillation_token: bool
    heads: dict[str, int]  # output sizes of `classifier`, `distillation` and `pooler`, if present


class PatchEmbedding(nn.Module):
    """A convolution whose stride equals its kernel size, computed as one matmul."""

    def __init__(self, vision: VisionConfig, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, vision.image[0], *vision.patch))
        self.bias = nn.Parameter(torch.empty(hidden_size))

    def forward(self, pixels_BCHW: Tensor) -> Tensor:
        """Return [B, patches, D]."""
        height, width = self.weight.shape[2:]
        patches = pixels_BCHW.unfold(2, height, height).unfold(3, width, width)
        rows = patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2)
        return linear(rows, self.weight.flatten(1), self.bias).unflatten(0, (len(patches), -1))


class ImageEmbeddings(nn.Module):
    """The class token, DeiT's distillation token and the patches, plus position embeddings."""

    def __init__(self, vision: VisionConfig, hidden_size: int) -> None:
        super().__init__()
        self.patches = PatchEmbedding(vision, hidden_size)
        self.cls_token = nn.Parameter(torch.empty(1, 1, hidden_size))
        self.distillation_token = (
            nn.Parameter(torch.empty(1, 1, hidden_size)) if vision.has_distillation_token else None
        )
        patch_count = (vision.image[1] // vision.patch[0]) * (vision.image[2] // vision.patch[1])
        token_count = 1 + vision.has_distillation_token + patch_count
        self.position_embeddings = nn.Parameter(torch.empty(1, token_count, hidden_size))

    def forward(self, pixels_BCHW: Tensor) -> Tensor:
        """Return [B, N, D]."""
        special_tokens = [
            token.expand(len(pixels_BCHW), -1, -1)
            for token in (self.cls_token, self.distillation_token)
            if token is not None
        ]
        return torch.cat([*special_tokens, self.patches(pixels_BCHW)], 1) + self.position_embeddings


class VisionModel(StageModel):
    """The modules of a vision transformer. Sharded inference runs them, so it has no `forward`."""

    classifier: nn.Module
    distillation: nn.Module
    pooler: nn.Module

    def __init__(self, config: ModelConfig, vision: VisionConfig) -> None:
        super().__init__(config)
        self.heads = vision.heads
        self.embeddings = ImageEmbeddings(vision, config.hidden_size)
        self.encoder = Stack(config, range(config.num_layers), self.stage)
        for name, output_size in vision.heads.items():
            self.add_module(name, ColumnParallelLinear(config.hidden_size, output_size))

    @property
    def head_token_count(self) -> int:
        """The number of leading tokens of each image that the head reads."""
        return 2 if "distillation" in self.heads else 1

    def apply_head(self, leading_BND: Tensor) -> Tensor:
        """Return the logits, or else the pooler's output, or else the class token's hidden state.

        Args:
            leading_BND: The final hidden states of each image's leading tokens.
        """
        first_BD = leading_BND[:, 0]
        if "distillation" in self.heads:
            return (self.classifier(first_BD) + self.distillation(leading_BND[:, 1])) / 2
        if "classifier" in self.heads:
            return self.classifier(first_BD)
        return self.pooler(first_BD).tanh() if "pooler" in self.heads else first_BD
