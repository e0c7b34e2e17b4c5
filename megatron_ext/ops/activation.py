"""Linear layer fused with its activation function."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.base.model_config import Activation
from megatron_ext.ops.fusion import compile_on_gpu
from megatron_ext.ops.matmul import linear


def apply_linear_with_activation(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool = False
) -> Tensor:
    """Return `activation(linear(x, weight, bias))`, with a fused kernel where one exists.

    Args:
        x: Input, [rows, input features].
        weight: Weight, [output features, input features].
        bias: Bias, [output features].
        activation: Name of the activation function.
        gated: Whether the rows of `weight` alternate between gates and values. The result is then
            `activation(gate) * value`.
    """
    if x.is_cuda:
        return add_bias_and_activate(linear(x, weight), bias, activation, gated)
    if isinstance(weight, Tensor) and weight.is_mkldnn and activation == "gelu" and not gated:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "none")
    return apply_activation(linear(x, weight, bias), activation, gated)


def add_bias_and_activate(
    x: Tensor, bias: Tensor | None, activation: Activation, gated: bool
) -> Tensor:
    """Add `bias` to the GEMM output `x` and apply `activation`, in one GPU kernel."""
    if activation == "gelu" and not gated:
        from megatron_ext.ops.cuda.gelu import BiasGelu

        with torch.cuda.device_of(x):
            return BiasGelu.apply(x, bias)
    return apply_activation(x, activation, gated, bias)


@compile_on_gpu
def apply_activation(
    x: Tensor, activation: Activation, gated: bool, bias: Tensor | None = None
) -> Tensor:
    """Return `activation(x + bias)`. See `apply_linear_with_activation` for `gated`."""
    x = x if bias is None else x + bias
    if gated:
        gate, value = _split_pairs(x) if x.is_cuda else _SplitPairs.apply(x)
        return apply_activation(gate, activation, False) * value
    if activation == "relu":
        return F.relu(x)
    if activation == "silu":
        return F.silu(x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def _split_pairs(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the even columns as a contiguous copy, for vectorized kernels, and the odd columns."""
    gate, value = x.unflatten(1, (-1, 2)).unbind(2)
    return gate.contiguous(), value


class _SplitPairs(torch.autograd.Function):
    """`_split_pairs`, whose backward pass is three times as fast on a CPU as autograd's `stack`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return _split_pairs(x)

    @staticmethod
    def backward(ctx: Any, grad_gate: Tensor, grad_value: Tensor) -> Tensor:
        grad = grad_gate.new_empty(*grad_gate.shape, 2)
        grad[..., 0] = grad_gate
        grad[..., 1] = grad_value
        return grad.flatten(1)
