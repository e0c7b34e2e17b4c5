"""Fused bias and GELU: one kernel for the forward pass, and one for both gradients."""

# mypy: disable-error-code="no-untyped-def"
import torch
import triton
import triton.language as tl

_TILE_ROWS = 2
_TILE_WIDTH = 1024
_MAX_ROW_GROUPS = 512  # each row group yields one partial sum of the bias gradient


class BiasGelu(torch.autograd.Function):
    """Computes `gelu(x + bias)` for `x` of shape [rows, columns]. `bias` may be None."""

    @staticmethod
    def forward(ctx, x, bias):
        output = torch.empty_like(x)
        row_count, column_count = x.shape
        grid = (triton.cdiv(column_count, _TILE_WIDTH) * triton.cdiv(row_count, _TILE_ROWS),)
        _compute_bias_gelu[grid](x, bias, output, row_count, column_count, _TILE_ROWS, _TILE_WIDTH)
        ctx.save_for_backward(x, bias)
        return output

    @staticmethod
    def backward(ctx, grad):
        x, bias = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        row_count, column_count = x.shape
        step_count = max(4, triton.cdiv(row_count, _TILE_ROWS * _MAX_ROW_GROUPS))
        row_group_count = triton.cdiv(row_count, _TILE_ROWS * step_count)
        partial_bias_grads = x.new_empty(row_group_count, column_count, dtype=torch.float32)
        grid = (triton.cdiv(column_count, _TILE_WIDTH) * row_group_count,)
        _compute_bias_gelu_gradients[grid](
            x,
            bias,
            grad.contiguous(),
            grad_x,
            partial_bias_grads,
            row_count,
            step_count,
            column_count,
            _TILE_ROWS,
            _TILE_WIDTH,
        )
        return grad_x, None if bias is None else partial_bias_grads.sum(0)


@triton.jit
def _compute_normal_cdf_and_pdf(x):
    """Return the normal CDF and PDF. Abramowitz and Stegun 26.2.17 has an error below 1e-7."""
    pdf = tl.exp2(x * x * -0.7213475204444817) * 0.3989422804014327
    t = tl.math.rsqrt(1 + 0.2316419 * tl.abs(x))
    t *= t  # a reciprocal, in fewer instructions than a division
    tail = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530
    tail *= t * pdf
    return tl.where(x < 0, tail, 1 - tail), pdf


@triton.jit
def _locate_tile(Bias, COLUMN_COUNT: tl.constexpr, TILE_WIDTH: tl.constexpr):
    """Return this program's row group index, its column indices, and their bias."""
    column_tile_count: tl.constexpr = (COLUMN_COUNT + TILE_WIDTH - 1) // TILE_WIDTH
    first_column = tl.program_id(0) % column_tile_count * TILE_WIDTH
    columns = (first_column + tl.arange(0, TILE_WIDTH))[None, :]
    bias = 0.0
    if Bias is not None:
        bias = tl.load(Bias + columns, columns < COLUMN_COUNT, 0.0).to(tl.float32)
    return (tl.program_id(0) // column_tile_count).to(tl.int64), columns, bias


@triton.jit(do_not_specialize=["row_count"])
def _compute_bias_gelu(
    X,
    Bias,
    Output,
    row_count,
    COLUMN_COUNT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
):
    row_group, columns, bias = _locate_tile(Bias, COLUMN_COUNT, TILE_WIDTH)
    rows = (row_group * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    offsets = rows * COLUMN_COUNT + columns
    in_bounds = (rows < row_count) & (columns < COLUMN_COUNT)
    x = tl.load(X + offsets, in_bounds).to(tl.float32) + bias
    tl.store(Output + offsets, x * _compute_normal_cdf_and_pdf(x)[0], in_bounds)


@triton.jit(do_not_specialize=["row_count", "step_count"])
def _compute_bias_gelu_gradients(
    X, Bias, Grad, GradX, PartialBiasGrads, row_count, step_count,
    COLUMN_COUNT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    row_group, columns, bias = _locate_tile(Bias, COLUMN_COUNT, TILE_WIDTH)
    grad_bias = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    for step in range(step_count):
        rows = ((row_group * step_count + step) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
        offsets = rows * COLUMN_COUNT + columns
        in_bounds = (rows < row_count) & (columns < COLUMN_COUNT)
        x = tl.load(X + offsets, in_bounds, 0.0).to(tl.float32) + bias
        cdf, pdf = _compute_normal_cdf_and_pdf(x)
        grad = tl.load(Grad + offsets, in_bounds, 0.0).to(tl.float32) * (cdf + x * pdf)
        tl.store(GradX + offsets, grad, in_bounds)
        grad_bias += grad
    tl.store(
        PartialBiasGrads + row_group * COLUMN_COUNT + columns,
        tl.sum(grad_bias, 0, keep_dims=True),
        columns < COLUMN_COUNT,
    )
