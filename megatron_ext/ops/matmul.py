"""Matrix multiplication, dispatched to the fastest available library."""

import functools
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.ops.accumulation import AccumulatingLinear, can_accumulate_gradient
from megatron_ext.ops.device import PREFERS_ONEDNN
from megatron_ext.ops.int8 import Int8Weight

_MIN_ONEDNN_MULTIPLICATIONS = 2**22  # below this, oneDNN's call overhead dominates
_MIN_UPCAST_ROWS = 8  # below this, converting the weight takes longer than a 16-bit GEMM


_prepacked_weights: ContextVar[dict[int, Tensor] | None] = ContextVar(
    "prepacked_weights", default=None
)


def prepack_weight(weight_OI: Tensor, row_count: int | None = None) -> Tensor:
    """Convert a frozen weight to oneDNN's blocked layout, which saves a reorder in every call.

    Args:
        weight_OI: The weight. It is returned unchanged where oneDNN is not selected.
        row_count: The expected number of input rows, as a hint for the layout.

    Returns:
        A weight that only this package's linear functions can use.
    """
    if _should_use_onednn(weight_OI, _MIN_ONEDNN_MULTIPLICATIONS):
        return torch.ops.mkldnn._reorder_linear_weight(weight_OI, row_count)
    return weight_OI


def is_prepacked(weight: Tensor | Int8Weight) -> bool:
    """Return whether `weight` has a format that only this package's linear functions can use."""
    return isinstance(weight, Int8Weight) or weight.is_mkldnn


@contextmanager
def use_prepacked_weights(weights: list[Tensor]) -> Iterator[None]:
    """Make `linear` use prepacked copies of `weights` within the context.

    The original tensors are unchanged, for models that also use them in other operations.
    """
    copies = {weight.data_ptr(): prepack_weight(weight) for weight in weights}
    token = _prepacked_weights.set(
        {address: copy for address, copy in copies.items() if copy.is_mkldnn}
    )
    try:
        yield
    finally:
        _prepacked_weights.reset(token)


def linear(x_TI: Tensor, weight_OI: Tensor | Int8Weight, bias_O: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with oneDNN or fused gradient accumulation, where either applies."""
    if isinstance(weight_OI, Int8Weight):
        return weight_OI.apply_linear(x_TI, bias_O)
    if not weight_OI.is_mkldnn and (prepacked_weights := _prepacked_weights.get()):
        weight_OI = prepacked_weights.get(weight_OI.data_ptr(), weight_OI)
    if weight_OI.is_mkldnn:
        return _run_onednn_linear(x_TI.contiguous(), weight_OI, bias_O)
    if x_TI.ndim == 2 and _should_use_onednn(x_TI, x_TI.numel() * len(weight_OI)):
        return _OneDnnLinear.apply(x_TI, weight_OI, bias_O)
    # Training always upcasts, or fp16 overflow would depend on the micro-batch's row count.
    should_upcast = torch.is_grad_enabled() or len(x_TI) >= _MIN_UPCAST_ROWS
    if x_TI.ndim == 2 and should_upcast and get_gemm_dtype(x_TI) != x_TI.dtype:
        return _UpcastLinear.apply(x_TI, weight_OI, bias_O)
    if can_accumulate_gradient(x_TI, weight_OI):
        return AccumulatingLinear.apply(x_TI, weight_OI, bias_O, None, None)
    return F.linear(x_TI, weight_OI, bias_O)


def get_gemm_dtype(operand: Tensor) -> torch.dtype:
    """Return the dtype in which to multiply `operand`: its own, or fp32 if that is much faster."""
    is_emulated = operand.is_cpu and operand.dtype in _list_emulated_dtypes()
    return torch.float32 if is_emulated else operand.dtype


@functools.cache
def _list_emulated_dtypes() -> tuple[torch.dtype, ...]:
    """Return the dtypes for which torch's x86 GEMM is a generic loop, tens of times slower."""
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return ()
    is_supported = {
        torch.bfloat16: torch.ops.mkldnn._is_mkldnn_bf16_supported(),
        torch.float16: torch.ops.mkldnn._is_mkldnn_fp16_supported(),
    }
    return tuple(dtype for dtype in is_supported if not is_supported[dtype])


def pad_rows(tensor: Tensor) -> Tensor:
    """Append zero rows to a CUDA tensor, up to a multiple of 64, for aligned GEMM kernels."""
    padding_count = -len(tensor) % 64 if tensor.is_cuda else 0
    return (
        F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, padding_count)) if padding_count else tensor
    )


def _should_use_onednn(operand: Tensor, multiplication_count: int) -> bool:
    return (
        PREFERS_ONEDNN
        and operand.is_cpu
        and type(operand) is Tensor  # not a fake tensor
        and operand.dtype == torch.float32
        and multiplication_count >= _MIN_ONEDNN_MULTIPLICATIONS
    )


def _run_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        # oneDNN needs a contiguous or transposed weight; other strides select a slow kernel.
        x_TI = x_TI.contiguous()
        weight_OI = weight_OI.contiguous()
        ctx.save_for_backward(x_TI, weight_OI)
        return _run_onednn_linear(x_TI, weight_OI, bias_O)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor | None, ...]:
        x_TI, weight_OI = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad_TO = grad_TO.contiguous()
        grad_x = _run_onednn_linear(grad_TO, weight_OI.t()) if needs_x else None
        # torch transposes slowly, so transpose the output gradient only if it is narrower than the
        # input.
        if needs_weight and grad_TO.shape[1] >= x_TI.shape[1]:
            grad_weight, grad_bias = torch.ops.aten.mkldnn_linear_backward_weights(
                grad_TO.to_mkldnn(), x_TI.to_mkldnn(), weight_OI, needs_bias
            )
            return grad_x, grad_weight, grad_bias if needs_bias else None
        grad_weight = _run_onednn_linear(grad_TO.t(), x_TI.t()) if needs_weight else None
        return grad_x, grad_weight, grad_TO.sum(0) if needs_bias else None


class _UpcastLinear(torch.autograd.Function):
    """A 16-bit linear layer on fp32 GEMMs. It saves the 16-bit operands, not their copies."""

    @staticmethod
    def forward(ctx: Any, x_TI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        ctx.save_for_backward(x_TI, weight_OI)
        bias_O = None if bias_O is None else bias_O.float()
        return linear(x_TI.float(), weight_OI.float(), bias_O).to(x_TI.dtype)

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor | None, ...]:
        x_TI, weight_OI = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad_TO = grad_TO.float()
        # Autograd casts each gradient to its input's gradient dtype.
        return (
            grad_TO @ weight_OI.float() if needs_x else None,
            grad_TO.t() @ x_TI.float() if needs_weight else None,
            grad_TO.sum(0) if needs_bias else None,
        )
