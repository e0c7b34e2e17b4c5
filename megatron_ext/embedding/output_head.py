"""The layers that a sentence-transformers model applies to its pooled vectors."""

import hashlib
import json
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.checkpoint.formats.sentence_transformers import TRUNCATION, OutputLayer
from megatron_ext.utils.errors import UserError


class OutputHead(nn.Sequential):
    """Applies a model's output layers. With no layers, it is the identity.

    Args:
        layers: The layers, in order.
        input_dimension: The dimension of the pooled vectors.
        model_name: The model's name in error messages.
        is_trainable: If set, the parameters require gradients, and the caller loads their values.

    Attributes:
        dimension: The dimension of the output.
    """

    def __init__(
        self,
        layers: Sequence[OutputLayer],
        input_dimension: int,
        model_name: str = "the model",
        is_trainable: bool = False,
    ) -> None:
        super().__init__()
        self.dimension = input_dimension
        for layer in layers:
            module, output_dimension = _create_module(layer, self.dimension)
            if not is_trainable:
                self._load_weights(module, layer, model_name)
            self.append(module.requires_grad_(is_trainable))
            self.dimension = output_dimension

    def _load_weights(self, module: nn.Module, layer: OutputLayer, model_name: str) -> None:
        weights = layer.read_weights()
        expected_shapes = {name: list(p.shape) for name, p in module.named_parameters()}
        stored_shapes = {name: list(weight.shape) for name, weight in weights.items()}
        if stored_shapes != expected_shapes:
            raise UserError(
                f"The {layer.name} module of {model_name} has the weights {stored_shapes}, but "
                f"its config and an input of dimension {self.dimension} require "
                f"{expected_shapes}. Remove --pooling if it changes the dimension."
            )
        module.load_state_dict(weights)


def compute_layers_digest(layers: Sequence[OutputLayer]) -> str:
    """Hash the settings and weights of `layers`, independently of their file format."""
    digest = hashlib.sha256()
    for layer in layers:
        digest.update(json.dumps([layer.name, layer.config], sort_keys=True).encode())
        for _, weight in sorted(layer.read_weights().items()):
            digest.update(weight.float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _create_module(layer: OutputLayer, dimension: int) -> tuple[nn.Module, int]:
    """Return the module for an input of `dimension`, and the dimension of its output."""
    if layer.name == "Dense":
        return _Dense(layer, dimension), layer.config["out_features"]
    if layer.name == "LayerNorm":
        return _LayerNorm(dimension), dimension
    if layer.name == TRUNCATION:
        output_dimension = min(dimension, layer.config[TRUNCATION])
        return _Truncation(output_dimension), output_dimension
    return _Normalization(), dimension


# The attribute names of these modules are the tensor names in the model's files.
class _Dense(nn.Module):
    def __init__(self, layer: OutputLayer, input_dimension: int) -> None:
        super().__init__()
        output_dimension = layer.config["out_features"]
        self.linear = nn.Linear(input_dimension, output_dimension, layer.config["bias"])
        self.activation = getattr(nn, layer.config["activation_function"])()
        self.residual: nn.Module | None = None
        if layer.config["use_residual"] and input_dimension == output_dimension:
            self.residual = nn.Identity()
        elif layer.config["use_residual"]:
            self.residual = nn.Linear(input_dimension, output_dimension, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class _LayerNorm(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class _Normalization(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class _Truncation(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.dimension = dimension

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[:, : self.dimension].contiguous()
