"""Matrix products and convolutions of 8-bit integers, summed exactly in int32."""

from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dtypes import FLOAT32, INT32, is_float
from onnxjit.ir.elementwise import cast, full
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import matmul, reduce
from onnxjit.ir.views import expand, reindex, replaced, reshape, squeeze, unsqueeze
from onnxjit.ir.windows import convolve, plan_windows, spatial
from onnxjit.ir.zero_points import without_zero_points
from onnxjit.ops.convolution import Ints, shaped_kernel
from onnxjit.ops.quantisation.linear import dequantize, encode
from onnxjit.ops.registry import op


def _per_row(parameter: Tensor) -> Tensor:
    """A left operand's scale or zero point, where a vector has a value for each row."""
    return unsqueeze(parameter, -1) if parameter.rank == 1 and parameter.size != 1 else parameter


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)`. Zero points are scalars, or per row of a and column of b."""
    if a.rank == 1:
        product = integer_matmul(unsqueeze(a, 0), b, a_zero, b_zero)
        return squeeze(product, -1 if b.rank == 1 else -2)
    if b.rank == 1:
        return squeeze(integer_matmul(a, unsqueeze(b, -1), a_zero, b_zero), -1)
    return without_zero_points(
        matmul(a, b, INT32),
        b.shape[-2],
        (None if a_zero is None else _per_row(a_zero), b_zero),
        (lambda: reduce("add", cast(a, INT32), -1), lambda: reduce("add", cast(b, INT32), -2)),
    )


def scaled_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
) -> Tensor:
    """The float32 product of two quantised matrices."""
    if is_float(a.dtype) or is_float(b.dtype):
        left = dequantize(a, _per_row(a_scale), None if a_zero is None else _per_row(a_zero))
        return matmul(left, dequantize(b, b_scale, b_zero))
    sums = cast(integer_matmul(a, b, a_zero, b_zero), FLOAT32)
    return sums * (widen(_per_row(a_scale)) * widen(b_scale))


@op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    return integer_matmul(a, b, a_zero, b_zero)


@op("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    ratio = widen(b_scale) / widen(y_scale)
    steps = scaled_matmul(a, a_scale, a_zero, b, ratio, b_zero)
    return encode(steps, _per_row(y_zero), y_zero.dtype)


def _per_filter(parameter: Tensor, weights: Tensor) -> Tensor:
    """One value, or one for each filter, shaped to broadcast with a convolution's result."""
    if parameter.size == 1:
        return reshape(parameter, ())
    filters = weights.shape[0]
    return reshape(expand(parameter, [filters]), [filters, *[1] * (weights.rank - 2)])


@op("ConvInteger")
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None,
    weights_zero: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    weights, sizes = shaped_kernel(weights, kernel_shape)
    windows = plan_windows(spatial(x), sizes, strides, dilations, pads, auto_pad)
    x_zero = None if x_zero is None else reshape(x_zero, ())
    # Padding stands for a real 0, whose code is the zero point.
    fill = 0 if x_zero is None else x_zero
    raw = convolve(x, weights, windows, group, INT32, fill)

    def patch_sums() -> Tensor:
        ones = full([group, *weights.shape[1:]], 1, weights.dtype)
        sums, share = convolve(x, ones, windows, group, INT32, fill), raw.shape[1] // group
        return reindex(sums, raw.shape, lambda *at: replaced(at, 1, at[1] // share))

    def filter_sums() -> Tensor:
        sums = reduce("add", cast(weights, INT32), range(1, weights.rank), keep=False)
        return _per_filter(sums, weights)

    zero_points = x_zero, None if weights_zero is None else _per_filter(weights_zero, weights)
    depth = dims.product(weights.shape[1:])
    return without_zero_points(raw, depth, zero_points, (patch_sums, filter_sums))


@op("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weights_scale: Tensor,
    weights_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    sums = conv_integer(
        x,
        weights,
        x_zero,
        weights_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        sums += _per_filter(bias, weights)
    ratio = reshape(x_scale, ()) * _per_filter(weights_scale, weights) / reshape(y_scale, ())
    return encode(cast(sums, FLOAT32) * ratio, reshape(y_zero, ()), y_zero.dtype)
