"""Rules that put matrix products and convolutions on unsigned bytes times signed ones.

That is the form that x86's VNNI has an instruction for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from onnxjit.ir.elementwise import bitcast, cast
from onnxjit.ir.graph import Node, Tensor
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, emit, known, varies
from onnxjit.ir.views import reindex, reshape
from onnxjit.ir.zero_points import without_zero_points
from onnxjit.kernels.values import broadcast, source_index
from onnxjit.passes.algebra import operands, stored, unviewed

_BYTES = (INT8, UINT8)

_DEEPEST = (2**31 - 1) // 255**2
"""With more terms than this, a sum that floats can hold might overflow int32."""

_FEWEST_COLUMNS = 4
"""With fewer, as in a depthwise convolution, a contraction does not run as a matrix product."""


@dataclass(frozen=True)
class _Codes:
    """An operand that is `codes - zero_point`. The zero point is the same along the summed axes."""

    codes: Tensor
    zero_point: Tensor

    def as_type(self, dtype: DType) -> "_Codes":
        if self.codes.dtype == dtype:
            return self

        def shifted(x: Tensor) -> Tensor:
            return bitcast(bitcast(x, UINT8) ^ 128, dtype)

        # Beneath the views, each byte is shifted once, by the kernel that makes it.
        base, views = _peeled(self.codes)
        shift = 128 if dtype == UINT8 else -128
        return _Codes(_viewed(shifted(base), views, shifted), self.zero_point + shift)


def contract_before_dequantising(node: Node) -> Tensor | None:
    """A product of dequantised bytes is an exact sum in int32, scaled afterwards.

    This must come before constant folding, which decodes small weights.
    """
    if not isinstance(kind := node.primitive, p.Contract) or node.outputs[0].dtype != FLOAT32:
        return None
    first, second = (_dequantised(x, kind.axes) for x in node.inputs)
    if first is None or second is None:
        return None
    if not varies(first[0].codes):
        first, second = second, first
    (a, a_scale), (b, b_scale) = first, second
    depth = _depth(a.codes, b.codes, kind.axes)
    if depth is None or dims.bounds(depth)[1] > _DEEPEST:
        return None
    return cast(_byte_product(node, kind.axes, a, b, depth), FLOAT32) * (a_scale * b_scale)


def match_signedness(activations: DType, node: Node) -> Tensor | None:
    """Shifts activations to this type and constant weights to int8. The sums stay the same."""
    if not isinstance(kind := node.primitive, p.Contract) or node.outputs[0].dtype != INT32:
        return None
    a, b = node.inputs if stored(node.inputs[0]) is None else node.inputs[::-1]
    if stored(b) is None or a.dtype not in _BYTES or b.dtype not in _BYTES:
        return None
    if (a.dtype, b.dtype) == (activations, INT8) or (depth := _depth(a, b, kind.axes)) is None:
        return None
    zero = constant(0, INT32)
    return _byte_product(node, kind.axes, _Codes(a, zero), _Codes(b, zero), depth, activations)


def _depth(a: Tensor, b: Tensor, axes: tuple[int, ...]) -> Dim | None:
    """The number of terms in each sum, if this is a matrix product with columns from `b`."""
    columns = dims.product(own for other, own in zip(a.shape, b.shape) if other == 1)
    if dims.typical(columns) < _FEWEST_COLUMNS or any(a.shape[i] != b.shape[i] for i in axes):
        return None
    return dims.product(a.shape[axis] for axis in axes)


def _byte_product(
    node: Node, axes: tuple[int, ...], a: _Codes, b: _Codes, depth: Dim, activations: DType = UINT8
) -> Tensor:
    def sums(x: _Codes) -> Tensor:
        return reduce("add", cast(x.codes, INT32), axes)

    a, b = a.as_type(activations), b.as_type(INT8)
    raw = emit(node.primitive, [a.codes, b.codes], INT32, node.outputs[0].shape)
    zero_points = a.zero_point, b.zero_point
    return without_zero_points(raw, depth, zero_points, (partial(sums, a), partial(sums, b)))


def _dequantised(x: Tensor, axes: tuple[int, ...]) -> tuple[_Codes, Tensor] | None:
    """The codes and the scale, if `x` is a view of `(codes - zero_point) * scale`."""
    base, views = _peeled(x)
    if not (factors := operands(base, "mul")):
        return None
    centred, scale = factors
    wide, zero = operands(centred, "sub") or (centred, None)
    codes, *_ = operands(wide, "cast") or (wide,)
    if codes.dtype not in _BYTES or codes.shape != base.shape or x.dtype != FLOAT32:
        return None
    if zero is None:
        zero = constant(np.zeros([1] * base.rank, FLOAT32))
    fills = [stored(fill) for view in views for fill in view.inputs[1:]]
    if any(fill is None or fill != 0 for fill in fills) or not _is_code(zero, codes.dtype):
        return None
    if fills and (zero.size != 1 or scale.size != 1):
        return None
    zero_point, factor = (_parameter(y, x, views) for y in (zero, scale))
    if any(y.shape[axis] != 1 for y in (zero_point, factor) for axis in axes):
        return None
    # Padding is a real 0, whose code is the zero point.
    viewed = _viewed(codes, views, lambda _: cast(reshape(zero, ()), codes.dtype))
    return _Codes(viewed, cast(zero_point, INT32)), factor


def _is_code(x: Tensor, dtype: DType) -> bool:
    """Whether `dtype` holds each of these floats exactly."""
    if any(source.dtype == dtype for source in operands(unviewed(x), "cast")):
        return True
    values, limits = known(x), np.iinfo(dtype)
    return values is not None and bool(np.isin(values, range(limits.min, limits.max + 1)).all())


def _peeled(x: Tensor) -> tuple[Tensor, list[Node]]:
    """The tensor that `x` is a view of, and the views, from the outermost."""
    views = []
    while isinstance(x.node.primitive, p.Reshape | p.Reindex):
        views.append(x.node)
        x = x.node.inputs[0]
    return x, views


def _viewed(x: Tensor, views: list[Node], fill: Callable[[Tensor], Tensor]) -> Tensor:
    """The same views of another tensor. `fill` gives the new padding in place of the old."""
    for view in reversed(views):
        inputs = [x, *map(fill, view.inputs[1:])]
        x = emit(view.primitive, inputs, x.dtype, view.outputs[0].shape)
    return x


def _parameter(values: Tensor, operand: Tensor, views: list[Node]) -> Tensor:
    """A scale or zero point from beneath `views`, with size 1 wherever it does not change."""
    if values.size == 1:
        return reshape(values, [1] * operand.rank)

    def source(*at: Dim) -> Shape:
        for view in views:
            at = source_index(view, at)
        return broadcast(values, at)

    axes = p.axes_of(operand.shape)
    moving = dims.symbols_in(source(*axes))
    return reindex(values, [n if i in moving else 1 for i, n in zip(axes, operand.shape)], source)
