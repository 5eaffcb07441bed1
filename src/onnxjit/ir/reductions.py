"""Operations that combine the elements along axes."""

from collections.abc import Iterable

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BOOL, INT32, INT64, OBJECT, DType, is_float, is_narrow, widened
from onnxjit.ir.elementwise import align, cast, equal, is_nan, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import emit, require
from onnxjit.ir.views import (
    expand,
    move_axis,
    positions,
    replaced,
    reshape,
    squeeze,
    unsqueeze,
    with_shape,
    wrap_axes,
)

Axes = int | Iterable[int] | None


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(x.rank))
    return tuple(sorted(wrap_axes([axes] if isinstance(axes, int) else axes, x.rank)))


def _need_numbers(x: Tensor, *, or_booleans: bool = False) -> None:
    if is_narrow(x.dtype) or x.dtype == OBJECT or (x.dtype == BOOL and not or_booleans):
        problem = f"it is not defined on {x.dtype.name}."
        raise ModelError(problem, "Cast the input to a type that the operator allows.")


def reduce(combiner: p.Combiner, x: Tensor, axes: Axes = None, *, keep: bool = True) -> Tensor:
    """Joins the elements along `axes`, or along all. With `keep`, they stay as sizes of 1."""
    _need_numbers(x, or_booleans=combiner in ("max", "min"))
    chosen = _axes(x, axes)
    if long := tuple(axis for axis in chosen if x.shape[axis] != 1):
        shape = tuple(1 if axis in long else size for axis, size in enumerate(x.shape))
        if combiner == "add" and (one := _uniform_integer(x)) is not None:
            x = expand(one * dims.product(x.shape[axis] for axis in long), shape)
        else:
            x = emit(p.Reduce(combiner, long), [x], x.dtype, shape)
    return x if keep else squeeze(x, *chosen)


def _uniform_integer(x: Tensor) -> Tensor | None:
    """The scalar that `x` repeats, if it is a constant. A mask of ones then sums to a size."""
    while x.dtype in (INT32, INT64):
        match x.node.primitive:
            case p.Constant(array) if array.size == 1:
                return reshape(x, ())
            case p.Reshape() | p.Reindex(valid=1):
                x = x.node.inputs[0]
            case p.Map("cast") if (one := _uniform_integer(x.node.inputs[0])) is not None:
                return cast(one, x.dtype)
            case _:
                break
    return None


def mean(x: Tensor, axes: Axes = None, *, keep: bool = True) -> Tensor:
    chosen = _axes(x, axes)
    total = reduce("add", cast(x, widened(x.dtype)), chosen, keep=keep)
    return cast(total / dims.product(x.shape[axis] for axis in chosen), x.dtype)


def arg_extreme(combiner: p.Combiner, x: Tensor, axis: int, *, last: bool = False) -> Tensor:
    """Where the "max" or "min" along `axis` is, with that axis kept. NaN wins, as in NumPy."""
    found = equal(x, reduce(combiner, x, axis))
    if is_float(x.dtype):
        found |= is_nan(x)
    places = where(found, positions(x.shape, axis), -1 if last else dims.LARGEST)
    return reduce("max" if last else "min", places, axis)


def scan(combiner: p.Combiner, x: Tensor, axis: int) -> Tensor:
    """Running results along `axis`, each including its own element."""
    _need_numbers(x)
    x = move_axis(x, axis, -1)
    return move_axis(emit(p.Scan(combiner), [x], x.dtype, x.shape), -1, axis)


def argsort(x: Tensor, axis: int, count: Dim | None = None, *, descending: bool = False) -> Tensor:
    """The positions of the first `count` elements along `axis`, in stable sorted order."""
    _need_numbers(x)
    x = move_axis(x, axis, -1)
    size = x.shape[-1]
    count = size if count is None else count
    problem = "it cannot take the first {} of {} elements."
    fits = dims.at_most(0, count) * dims.at_most(count, size)
    require(fits, problem, count, size, fix="ask for no more than there are.")
    shape = replaced(x.shape, -1, dims.larger(count, 0))
    return move_axis(emit(p.Sort(descending), [x], INT64, shape), -1, axis)


def contract(a: Tensor, b: Tensor, axes: Axes, dtype: DType | None = None) -> Tensor:
    """The sum of `a * b` along `axes`, which are dropped. Both are first converted to `dtype`.

    When neither is a constant, the result's fastest axis should be one that only `b` has.
    """
    _need_numbers(a)
    if dtype is None and a.dtype != b.dtype:
        problem = f"its operands are {a.dtype.name} and {b.dtype.name}, not one type."
        raise ModelError(problem, "Cast one of them.")
    (a, b), shape = align([a, b])
    summed = _axes(a, axes)
    shape = tuple(1 if axis in summed else size for axis, size in enumerate(shape))
    result = emit(p.Contract(summed), [a, b], a.dtype if dtype is None else dtype, shape)
    return squeeze(result, *summed)


def matmul(a: Tensor, b: Tensor, dtype: DType | None = None) -> Tensor:
    """NumPy's matmul."""
    if 0 in (a.rank, b.rank):
        raise ModelError(f"it cannot multiply {a} by {b}.", "use Mul for scalars.")
    axis = max(b.rank - 2, 0)
    problem = "it cannot multiply {} by {}: the inner sizes differ."
    fix = "feed inputs with the sizes that the model was exported for."
    require(dims.same(a.shape[-1], b.shape[axis]), problem, a.shape, b.shape, fix=fix)
    depth = b.shape[axis] if isinstance(b.shape[axis], int) else a.shape[-1]
    a = with_shape(a, replaced(a.shape, -1, depth), "the left operand")
    b = with_shape(b, replaced(b.shape, axis, depth), "the right operand")
    if b.rank == 1:
        return contract(a, b, -1, dtype)
    return contract(unsqueeze(a, -1), b if a.rank == 1 else unsqueeze(b, -3), -2, dtype)
