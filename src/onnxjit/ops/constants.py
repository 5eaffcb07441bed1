"""Operators that make a tensor out of attributes and sizes."""

from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dtypes import FLOAT32, FLOAT64, INT64, OBJECT, UINT64, Array, is_float, widened
from onnxjit.ir.elementwise import apply, cast, clip, equal, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import holds, to_dim, to_dims
from onnxjit.ir.trace import assume, constant, named, require
from onnxjit.ir.views import as_size, expand, iota, positions, require_countable, reshape
from onnxjit.ops.arguments import dtype_of, matrix_shape
from onnxjit.ops.casting import convert
from onnxjit.ops.registry import op


@op("Constant")
def constant_(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Tensor:
    forms = (
        (None, (value, sparse_value)),
        (FLOAT32, (value_float, value_floats)),
        (INT64, (value_int, value_ints)),
        (OBJECT, (value_string, value_strings)),
    )
    given = [constant(form, dtype) for dtype, pair in forms for form in pair if form is not None]
    if len(given) != 1:
        raise ModelError(f"it has {len(given)} values, but needs one.", "export the model again.")
    return given[0]


@op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    element = constant(0, FLOAT32) if value is None else constant(value.reshape(()))
    sizes = [as_size(size, "a size") for size in to_dims(shape)]
    require_countable(sizes)
    return expand(element, sizes)


@op("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    scalars = [reshape(x, ()) for x in (start, limit, delta)]
    require(holds(~equal(scalars[2], 0)), "its step is 0.", fix="use a step that is not 0.")
    if floats := [x.dtype for x in scalars if is_float(x.dtype)]:
        dtype = floats[0]
        stash = dtype if widened(dtype) == dtype else dtype_of(stash_type)
        return cast(_float_range(*(cast(x, stash) for x in scalars)), dtype)
    first, last, step = bounds = [to_dim(x) for x in scalars]
    unclamped = (dims.within(n, 1 - dims.LARGEST, dims.LARGEST) for n in bounds)
    if any(map(dims.is_from_data, bounds)) and not assume(dims.product(unclamped)):
        return cast(_wide_range(*(cast(x, INT64) for x in scalars)), start.dtype)
    length = dims.choose(dims.below(step, 0), first - last, last - first)
    count = named(dims.larger(dims.ceil_div(length, dims.larger(step, -step)), 0))
    require_countable([count])
    return cast(iota([count], lambda i: first + i * step), start.dtype)


def _wide_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """For numbers too large to be sizes. Their differences wrap round, but fit in a uint64."""
    low, high = where(delta < 0, limit, start), where(delta < 0, start, limit)
    length, stride = cast(high - low, UINT64), cast(where(delta < 0, -delta, delta), UINT64)
    steps = where(low < high, apply("div", length - 1, stride) + 1, 0)
    count = to_dim(cast(clip(steps, 0, dims.LARGEST), INT64), low=0)
    return start + positions([count], 0) * delta


def _float_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    steps = apply("ceil", cast(limit - start, FLOAT64) / cast(delta, FLOAT64))
    fix = "give it a finite start, limit and step."
    require(holds(steps < dims.LARGEST), "its length is not a finite number.", fix=fix)
    count = to_dim(cast(clip(steps, 0, dims.LARGEST), INT64), low=0)
    return start + cast(positions([count], 0), start.dtype) * delta


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    shape = matrix_shape(x, "the input")
    diagonal = equal(positions(shape, 0) + k, positions(shape, 1))
    return convert(diagonal, x.dtype if dtype is None else dtype_of(dtype))
