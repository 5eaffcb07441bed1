"""Linear quantisation: `real = (code - zero_point) * scale`."""

import ml_dtypes

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dims import Shape
from onnxjit.ir.dtypes import FLOAT32, FLOAT64, INT8, UINT8, DType, is_float, is_narrow
from onnxjit.ir.elementwise import apply, cast, clip, equal, maximum, minimum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import reduce
from onnxjit.ir.views import expand, reindex, replaced, reshape, with_shape, wrap_axis
from onnxjit.ir.zero_points import unless_zero
from onnxjit.ops.arguments import dtype_of
from onnxjit.ops.casting import convert
from onnxjit.ops.registry import op


def dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """The float32 values of `codes`. The scale and the zero point broadcast."""
    values = convert(codes, FLOAT32)
    if (offset := unless_zero(zero_point)) is not None:
        values -= convert(offset, FLOAT32)
    return values * convert(scale, FLOAT32)


def encode(steps: Tensor, zero_point: Tensor | None, dtype: DType, saturate: bool = True) -> Tensor:
    """The codes nearest to `steps`, which are values already divided by their scale."""
    steps = widen(steps) if is_float(dtype) else apply("round", widen(steps))
    if (offset := unless_zero(zero_point)) is not None:
        steps += convert(offset, steps.dtype)
    if is_float(dtype):
        return convert(steps, dtype, saturate=saturate)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    codes = clip(steps, int(limits.min), int(limits.max))
    return convert(cast(codes, INT8) if is_narrow(dtype) else codes, dtype)


def over_blocks(parameter: Tensor, shape: Shape, axis: int, block_size: dims.Dim) -> Tensor:
    """A view of one value for each block along `axis` as one for each element of `shape`."""
    blocks = replaced(shape, axis, dims.ceil_div(shape[axis], block_size))
    parameter = with_shape(parameter, blocks, "a blocked scale or zero point")
    return reindex(parameter, shape, lambda *at: replaced(at, axis, at[axis] // block_size))


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the whole of `x`, an axis or blocks, shaped to broadcast."""
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}.", "use a positive size, or 0 for no blocks.")
    if parameter.size == 1 or (not block_size and not -x.rank <= axis < x.rank):
        return reshape(parameter, ())
    axis = wrap_axis(axis, x.rank)
    if block_size:
        return over_blocks(parameter, x.shape, axis, block_size)
    vector = expand(reshape(parameter, [parameter.size]), [x.shape[axis]])
    return reshape(vector, replaced([1] * x.rank, axis, x.shape[axis]))


@op("QuantizeLinear")
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8
    if zero_point is not None:
        if output_dtype and dtype != zero_point.dtype:
            problem = (
                f"output_dtype is {dtype.name}, but the zero point is {zero_point.dtype.name}."
            )
            raise ModelError(problem, "give both the same type.")
        dtype, zero_point = zero_point.dtype, _spread(zero_point, x, axis, block_size)
    division = dtype_of(precision) if precision else scale.dtype
    if is_narrow(division) or not is_float(division):
        division = FLOAT32 if is_float(division) else FLOAT64
    steps = cast(x, division) / _spread(convert(scale, division), x, axis, block_size)
    return encode(steps, zero_point, dtype, bool(saturate))


@op("DequantizeLinear")
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if (zero_point := unless_zero(zero_point)) is not None:
        zero_point = _spread(zero_point, x, axis, block_size)
    values = dequantize(x, _spread(scale, x, axis, block_size), zero_point)
    return values if is_narrow(dtype) else cast(values, dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = widen(x)
    low = minimum(reduce("min", x, keep=False), 0)
    high = maximum(reduce("max", x, keep=False), 0)
    scale = where(equal(low, high), 1.0, (high - low) / 255)
    zero_point = encode(-low / scale, None, UINT8)
    return encode(x / scale, zero_point, UINT8), scale, zero_point
