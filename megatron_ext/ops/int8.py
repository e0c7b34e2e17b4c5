"""int8 linear layers for CPU inference: per-channel weights and per-token activations.

Every step is either exact integer arithmetic or applies to each row separately, so a row's result
does not depend on the other rows. No calibration data is needed.

Shapes: T tokens, I input features, O output features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.ops.int8_gemm import select_gemm_class

# The quantization kernel appends the fp32 scale and minimum to each row. The weight has as many
# zero columns, so that the GEMM reads the kernel's output without a copy.
_ROW_TRAILER_BYTES = 8
# A feature is rescaled if the norm of its weight column is below this fraction of the median.
_SMALL_COLUMN_RATIO = 0.5
# A row has outliers if its range exceeds this multiple of the RMS of its ordinary features.
_OUTLIER_RANGE_RATIO = 110
_MAGNITUDE_SAMPLE_SIZE = 64  # features in each of the two samples that estimate that RMS


class Int8Weight:
    """A quantized and prepacked weight, which `ops.matmul.linear` accepts in place of a tensor.

    Outliers are handled in two ways. A feature whose weight column is small is scaled down, and the
    column scaled up, as in SmoothQuant (Xiao et al. 2023). A token that still has outliers gets
    16 bits of precision, from a second GEMM on its quantization error.

    Args:
        weight_OI: The fp32 weight on the CPU. It is neither modified nor referenced afterwards.
    """

    def __init__(self, weight_OI: Tensor) -> None:
        self._input_scales_I = _compute_input_scales(weight_OI)
        if self._input_scales_I is not None:
            weight_OI = weight_OI / self._input_scales_I
        self._scales_O = _compute_weight_scales(weight_OI)
        integers_OI = (weight_OI / self._scales_O[:, None]).round_()
        self._row_sums_O = integers_OI.sum(1) * self._scales_O
        padded = F.pad(integers_OI.to(torch.int8), (0, _ROW_TRAILER_BYTES))
        self._run_gemm = select_gemm_class()(padded, self._scales_O)

    def apply_linear(self, x_TI: Tensor, bias_O: Tensor | None) -> Tensor:
        """Return `F.linear(x_TI, weight, bias_O)` in fp32, up to the quantization error."""
        if not len(x_TI):
            return x_TI.new_empty(0, len(self._scales_O))
        if self._input_scales_I is not None:
            x_TI = x_TI * self._input_scales_I
        rows, scales_T1, minimums_T1 = _quantize_rows(x_TI)
        output_TO = self._multiply(rows, scales_T1, minimums_T1, bias_O)
        indices = _find_outlier_rows(x_TI, scales_T1)
        if outlier_count := len(indices):
            errors = x_TI[indices] - minimums_T1[indices]
            errors -= rows[indices, :-_ROW_TRAILER_BYTES] * scales_T1[indices]
            # oneDNN compiles a kernel for each row count, so round the count up.
            multiple = max(8, 1 << outlier_count.bit_length() >> 2)
            errors = F.pad(errors, (0, 0, 0, -outlier_count % multiple))
            corrections = self._multiply(*_quantize_rows(errors), None)
            output_TO.index_add_(0, indices, corrections[:outlier_count])
        return output_TO

    def _multiply(
        self, rows: Tensor, scales_T1: Tensor, minimums_T1: Tensor, bias_O: Tensor | None
    ) -> Tensor:
        """Apply the layer to the input `rows * scales_T1 + minimums_T1`."""
        output_TO = self._run_gemm(rows)
        bias_O = torch.zeros_like(self._scales_O) if bias_O is None else bias_O
        torch.addcmul(bias_O, output_TO, scales_T1, out=output_TO)
        return output_TO.addcmul_(minimums_T1, self._row_sums_O)


def _compute_input_scales(weight_OI: Tensor) -> Tensor | None:
    """Return the factors that raise small weight columns to the median norm, or None if none is."""
    norms_I = weight_OI.square().sum(0).sqrt()
    ratios_I = norms_I / norms_I.median()
    is_small_I = ratios_I < _SMALL_COLUMN_RATIO
    return torch.where(is_small_I, ratios_I.clamp_min(1e-6), 1.0) if is_small_I.any() else None


def _compute_weight_scales(weight_OI: Tensor) -> Tensor:
    """Return the smallest scale of each output channel with which the GEMM cannot saturate.

    Without VNNI, x86 adds the products of two adjacent features in a saturating int16. With inputs
    up to 255, that sum is exact if both weights and their sum are at most 128 in magnitude. This
    keeps half a bit more than the usual 7-bit weights. All CPUs use it, so that they agree.
    """
    pair_sums = weight_OI[:, :-1:2] + weight_OI[:, 1::2]
    maximums_O = weight_OI.abs().amax(1)
    if pair_sums.numel():
        maximums_O = maximums_O.maximum(pair_sums.abs_().amax(1))
    return maximums_O.clamp_min(1e-30) / 127  # rounding adds at most 1 to a pair's sum


def _quantize_rows(x_TI: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize each row to uint8 over its own range, in one fused kernel.

    Returns:
        The [T, I + `_ROW_TRAILER_BYTES`] integers, the [T, 1] scales and the [T, 1] minimums.
    """
    rows = torch.ops.quantized.embedding_bag_byte_prepack(x_TI.contiguous())
    trailers = x_TI.new_empty(len(rows), 2)
    trailers.view(torch.uint8).copy_(rows[:, -_ROW_TRAILER_BYTES:])
    return rows, trailers[:, :1], trailers[:, 1:]


def _find_outlier_rows(x_TI: Tensor, scales_T1: Tensor) -> Tensor:
    """Return the indices of the rows whose quantization step is large for their typical value."""
    sample_size = max(1, min(_MAGNITUDE_SAMPLE_SIZE, x_TI.shape[1] // 2))
    samples = x_TI[:, : 2 * sample_size].unflatten(1, (-1, sample_size))
    # One of the samples may contain the outlier itself.
    norms_T = (samples * samples).sum(2).amin(1).sqrt()  # `vector_norm` is slow on short rows
    min_norms_T = scales_T1[:, 0] * (255 * sample_size**0.5 / _OUTLIER_RANGE_RATIO)
    return (norms_T < min_norms_T).nonzero()[:, 0]
