"""The QLinear family: each dequantises, applies a standard operator, and quantises again."""

from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir import composites
from onnxjit.ir.dtypes import DType
from onnxjit.ir.elementwise import where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.views import concat, move_axis, reshape
from onnxjit.ops.activations import leaky_relu, softmax
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.convolution import Ints
from onnxjit.ops.pooling import average_pool, global_average_pool
from onnxjit.ops.quantisation.linear import dequantize, encode
from onnxjit.ops.registry import op

ZeroPoint = Tensor | None


def _real(x: Tensor, scale: Tensor, zero: ZeroPoint) -> Tensor:
    return dequantize(x, reshape(scale, ()), None if zero is None else reshape(zero, ()))


def _coded(y: Tensor, scale: Tensor, zero: ZeroPoint, dtype: DType) -> Tensor:
    return encode(y / reshape(scale, ()), None if zero is None else reshape(zero, ()), dtype)


@op("QLinearAdd", domain=MICROSOFT)
def add(
    a: Tensor,
    a_scale: Tensor,
    a_zero: ZeroPoint,
    b: Tensor,
    b_scale: Tensor,
    b_zero: ZeroPoint,
    y_scale: Tensor,
    y_zero: ZeroPoint,
) -> Tensor:
    return _coded(_real(a, a_scale, a_zero) + _real(b, b_scale, b_zero), y_scale, y_zero, a.dtype)


@op("QLinearMul", domain=MICROSOFT)
def multiply(
    a: Tensor,
    a_scale: Tensor,
    a_zero: ZeroPoint,
    b: Tensor,
    b_scale: Tensor,
    b_zero: ZeroPoint,
    y_scale: Tensor,
    y_zero: ZeroPoint,
) -> Tensor:
    return _coded(_real(a, a_scale, a_zero) * _real(b, b_scale, b_zero), y_scale, y_zero, a.dtype)


@op("QLinearWhere", domain=MICROSOFT)
def choose(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: ZeroPoint,
    b: Tensor,
    b_scale: Tensor,
    b_zero: ZeroPoint,
    y_scale: Tensor,
    y_zero: ZeroPoint,
) -> Tensor:
    y = where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _coded(y, y_scale, y_zero, a.dtype)


@op("QLinearConcat", domain=MICROSOFT)
def join(y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        problem = f"it has {len(inputs)} inputs after the first two, which is no multiple of 3."
        raise ModelError(problem, "give each part with its scale and its zero point.")
    parts = map(_real, inputs[0::3], inputs[1::3], inputs[2::3])
    return concat([_coded(part, y_scale, y_zero, y_zero.dtype) for part in parts], axis)


@op("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: ZeroPoint, y_scale: Tensor, y_zero: ZeroPoint
) -> Tensor:
    return _coded(composites.sigmoid(_real(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


@op("QLinearLeakyRelu", domain=MICROSOFT)
def quantized_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: ZeroPoint,
    y_scale: Tensor,
    y_zero: ZeroPoint,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _coded(leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), y_scale, y_zero, x.dtype)


@op("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: ZeroPoint,
    y_scale: Tensor,
    y_zero: ZeroPoint,
    *,
    axis: int = -1,
    opset_: int,
) -> Tensor:
    """The attribute `opset` says which version of Softmax is meant."""
    y = softmax(_real(x, x_scale, x_zero), axis=axis, opset=opset_)
    return _coded(y, y_scale, y_zero, x.dtype)


@op("QLinearAveragePool", domain=MICROSOFT)
def quantized_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: ZeroPoint,
    y_scale: Tensor,
    y_zero: ZeroPoint,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    channels = -1 if channels_last else 1
    y = average_pool(
        move_axis(_real(x, x_scale, x_zero), channels, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _coded(move_axis(y, 1, channels), y_scale, y_zero, x.dtype)


@op("QLinearGlobalAveragePool", domain=MICROSOFT)
def quantized_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: ZeroPoint,
    y_scale: Tensor,
    y_zero: ZeroPoint,
    *,
    channels_last: int = 0,
) -> Tensor:
    channels = -1 if channels_last else 1
    y = global_average_pool(move_axis(_real(x, x_scale, x_zero), channels, 1))
    return _coded(move_axis(y, 1, channels), y_scale, y_zero, x.dtype)
