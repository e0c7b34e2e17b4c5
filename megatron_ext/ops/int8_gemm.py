"""Prepacked GEMMs of uint8 inputs and int8 weights, with per-channel scales and fp32 output.

Shapes: T tokens, I input features, O output features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_EXPECTED_ROW_COUNT = 1024  # oneDNN selects a weight layout for it
# oneDNN's arguments for an input scale and zero point, and for an output without a post-op.
_UNSCALED_INPUT = (1.0, 0)
_FLOAT_OUTPUT: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
_POINTWISE_GEOMETRY = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation and groups


class MatmulGemm:
    """oneDNN's matmul, which has VNNI and AMX kernels."""

    def __init__(self, weight_OI: Tensor, scales_O: Tensor) -> None:
        input_shape = [_EXPECTED_ROW_COUNT, weight_OI.shape[1]]
        prepacked = torch.ops.onednn.qlinear_prepack(weight_OI, input_shape)
        self._weight = prepacked, scales_O, torch.zeros(len(scales_O), dtype=torch.int64)

    def __call__(self, x_TI: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise(
            x_TI, *_UNSCALED_INPUT, *self._weight, None, *_FLOAT_OUTPUT
        )


class ConvolutionGemm:
    """oneDNN's 1 x 1 convolution. With AVX2, its matmul packs the weight again in every call."""

    def __init__(self, weight_OI: Tensor, scales_O: Tensor) -> None:
        input_shape = [1, weight_OI.shape[1], _EXPECTED_ROW_COUNT, 1]
        prepacked = torch.ops.onednn.qconv_prepack(
            weight_OI[:, :, None, None],
            scales_O,
            *_UNSCALED_INPUT,
            *_POINTWISE_GEOMETRY,
            input_shape,
        )
        self._weight = prepacked, scales_O, torch.zeros(len(scales_O), dtype=torch.int64)

    def __call__(self, x_TI: Tensor) -> Tensor:
        # In channels-last format, an image that is one pixel wide has the layout of a matrix.
        image = x_TI.view(1, len(x_TI), 1, -1).permute(0, 3, 1, 2)
        output = torch.ops.onednn.qconv_pointwise(
            image, *_UNSCALED_INPUT, *self._weight, None, *_POINTWISE_GEOMETRY, *_FLOAT_OUTPUT
        )
        return output.permute(0, 2, 3, 1).view(len(x_TI), -1)


class FloatGemm:
    """The same integer products in floating point, for CPUs without the other kernels."""

    def __init__(self, weight_OI: Tensor, scales_O: Tensor) -> None:
        self._weight_OI = weight_OI
        self._scales_O = scales_O

    def __call__(self, x_TI: Tensor) -> Tensor:
        # Unlike fp32, fp64 holds every sum exactly, so the summation order has no effect.
        return F.linear(x_TI.double(), self._weight_OI.double()).float().mul_(self._scales_O)


def select_gemm_class() -> type[MatmulGemm | ConvolutionGemm | FloatGemm]:
    """Return the fastest implementation for this CPU."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in ("AVX2", "AVX512") or not torch.backends.mkldnn.is_available():
        return FloatGemm
    return MatmulGemm if capability == "AVX512" else ConvolutionGemm
