"""Linear layer whose backward GEMM accumulates the weight gradient into an fp32 buffer."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.ops.device import PREFERS_ONEDNN


class Collectives(Protocol):
    """The collectives of a tensor-parallel group. `TensorGroup` implements this protocol.

    `gather_input` and `reduce_output` are conjugate: each is the backward pass of the other.
    """

    def gather_input(self, x: Tensor) -> Tensor: ...

    def reduce_output(self, partial_sum: Tensor) -> Tensor: ...

    def reduce_with_overlap(
        self, partial_sum: Tensor, compute: Callable[[], Any]
    ) -> tuple[Tensor, Any]: ...


def get_gradient_buffer(parameter: Tensor | None) -> Tensor | None:
    """Return the preallocated fp32 `.grad` of `parameter`, or None if it has none."""
    if parameter is None or not (parameter.is_leaf and parameter.requires_grad):
        return None
    buffer = parameter.grad
    return buffer if buffer is not None and buffer.dtype == torch.float32 else None


def can_accumulate_gradient(x: Tensor, weight: Tensor) -> bool:
    """Return whether `AccumulatingLinear` supports the input `x` and `weight`."""
    return (
        # oneDNN's GEMM cannot accumulate, and CPUs have no 16-bit GEMM with an fp32 output.
        (x.is_cuda or (x.dtype == torch.float32 and not PREFERS_ONEDNN))
        and x.ndim == 2
        and torch.is_grad_enabled()
        and isinstance(weight, Tensor)  # not an `Int8Weight`
        and get_gradient_buffer(weight) is not None
    )


def is_accumulating_backward() -> bool:
    """Return whether `backward()` is running. Under `autograd.grad`, no `.grad` may change."""
    return torch.autograd._is_checkpoint_valid()


def accumulate_weight_gradient(weight_OI: Tensor, grad_TO: Tensor, x_TI: Tensor) -> Tensor | None:
    """Compute a linear layer's weight gradient, and add it to the weight's buffer if possible.

    Args:
        weight_OI: The layer's weight.
        grad_TO: The gradient of the layer's output.
        x_TI: The layer's input.

    Returns:
        The gradient for autograd to handle, or None if it was accumulated or is not required.
    """
    buffer = get_gradient_buffer(weight_OI)
    if buffer is None or not is_accumulating_backward():
        return grad_TO.t() @ x_TI if weight_OI.requires_grad else None
    if x_TI.dtype == torch.float32:
        torch.addmm(buffer, grad_TO.t(), x_TI, out=buffer)  # FLOP counters miss `addmm_`
    else:
        torch.addmm(buffer, grad_TO.t(), x_TI, torch.float32, out=buffer)
    return None


class AccumulatingLinear(torch.autograd.Function):
    """Linear layer with gradient accumulation fused into the weight gradient's GEMM.

    The layer is column-parallel with `input_group`, and row-parallel with `output_group`.
    Reductions run in place. The input gradient's reduction overlaps the weight gradient's GEMM.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x_TI: Tensor,
        weight_OI: Tensor,
        bias_O: Tensor | None,
        input_group: Collectives | None,
        output_group: Collectives | None,
    ) -> Tensor:
        x_TI = input_group.gather_input(x_TI) if input_group else x_TI
        ctx.save_for_backward(x_TI)
        # Bypass `save_for_backward`: activation recomputation would return a detached tensor, which
        # has no `.grad`.
        ctx.weight = weight_OI
        ctx.groups = input_group, output_group
        output_TO = F.linear(x_TI, weight_OI, bias_O)
        return output_group.reduce_output(output_TO) if output_group else output_TO

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor | None, ...]:
        (x_TI,) = ctx.saved_tensors
        input_group, output_group = ctx.groups
        needs_x, _, needs_bias, *_ = ctx.needs_input_grad
        grad_TO = output_group.gather_input(grad_TO) if output_group else grad_TO

        def compute_parameter_gradients() -> tuple[Tensor | None, Tensor | None]:
            grad_bias = grad_TO.sum(0, dtype=torch.float32) if needs_bias else None
            return accumulate_weight_gradient(ctx.weight, grad_TO, x_TI), grad_bias

        grad_x = grad_TO @ ctx.weight if needs_x else None
        if input_group and grad_x is not None:
            grad_x, grads = input_group.reduce_with_overlap(grad_x, compute_parameter_gradients)
        else:
            grads = compute_parameter_gradients()
        return grad_x, *grads, None, None
