"""Rearrangements of a tensor's elements. They become index arithmetic, and move no data."""

import math
from collections.abc import Callable, Iterable, Sequence

from onnxjit.errors import ModelError, RunError, UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.dtypes import INT64
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import assume, constant, emit, named, require

MOST_AXES = 64
"""As in NumPy."""

_LONG_AXIS, _VERY_LONG_AXIS = 2**14, 2**21
"""A shape needs no check if it is countable even when each of the inputs' axes is this long."""

_FIX_SHAPES = "feed inputs whose sizes fit together as they did when the model was exported."


def wrap_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        problem = f"axis {axis} is out of range for rank {rank}."
        raise ModelError(problem, f"use an axis from {-rank} to {rank - 1}.")
    return axis % rank


def wrap_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    wrapped = tuple(wrap_axis(int(axis), rank) for axis in axes)
    if len(set(wrapped)) < len(wrapped):
        raise ModelError(f"axes {list(wrapped)} repeat.", "name each axis once.")
    return wrapped


def replaced(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    axis = wrap_axis(axis, len(shape))
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _indices(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else axis for axis, size in zip(p.axes_of(shape), shape))


def reindex(
    x: Tensor,
    shape: Sequence[Dim],
    source: Callable[..., Sequence[Dim]],
    fill: Tensor | None = None,
) -> Tensor:
    """`result[i, j, ...] = x[source(i, j, ...)]`.

    With a scalar `fill`, that is the value wherever the source lies outside x. Without one, the
    caller must have made sure that it never does: generated code reads there unchecked.
    """
    shape = tuple(shape)
    own = _indices(shape)
    indices = tuple(source(*own))
    assert len(indices) == x.rank
    if shape == x.shape and indices == own:
        return x
    valid: Dim = 1
    if fill is not None:
        inside = (dims.within(i, 0, dims.grouped(n)) for i, n in zip(indices, x.shape))
        valid = dims.product(inside)
    if fill is None or valid == 1:
        return emit(p.Reindex(indices), [x], x.dtype, shape)
    assert fill.type == (x.dtype, ())
    return emit(p.Reindex(indices, valid), [x, fill], x.dtype, shape)


def iota(shape: Sequence[Dim], value: Callable[..., Dim]) -> Tensor:
    """`result[i, j, ...] = value(i, j, ...)`, as int64."""
    return emit(p.Iota(value(*_indices(tuple(shape)))), [], INT64, tuple(shape))


def positions(shape: Sequence[Dim], axis: int) -> Tensor:
    """The indices along one axis of `shape`, with a size of 1 on the other axes."""
    axis = wrap_axis(axis, len(shape))
    return iota(replaced([1] * len(shape), axis, shape[axis]), lambda *at: at[axis])


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    fits = dims.same(x.size, dims.product(shape))
    require(fits, "it cannot reshape {} to {}.", x.shape, shape, fix=_FIX_SHAPES)
    return emit(p.Reshape(), [x], x.dtype, shape)


def with_shape(x: Tensor, shape: Sequence[Dim], what: str) -> Tensor:
    """`x`, whose sizes must be `shape`, with exactly those dims."""
    shape = tuple(shape)
    conditions = map(dims.same, x.shape, shape) if x.rank == len(shape) else [0]
    for condition in conditions:
        require(
            condition, f"{what} has shape {{}}, but needs {{}}.", x.shape, shape, fix=_FIX_SHAPES
        )
    return reindex(x, shape, lambda *at: at)


def unsqueeze(x: Tensor, *axes: int) -> Tensor:
    """Adds sizes of 1. `axes` are positions in the result."""
    rank = x.rank + len(axes)
    added, sizes = wrap_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Tensor, *axes: int) -> Tensor:
    dropped = wrap_axes(axes, x.rank)
    for axis in dropped:
        problem = f"it cannot squeeze axis {axis} of {{}}, which is not 1."
        require(dims.same(x.shape[axis], 1), problem, x.shape, fix=_FIX_SHAPES)
    x = reindex(x, [1 if a in dropped else n for a, n in enumerate(x.shape)], lambda *at: at)
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    order = wrap_axes(order, x.rank)
    if len(order) != x.rank:
        problem = f"the permutation {list(order)} does not fit rank {x.rank}."
        raise ModelError(problem, "name each axis once.")
    shape = [x.shape[axis] for axis in order]
    return reindex(x, shape, lambda *at: [at[order.index(axis)] for axis in range(x.rank)])


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(wrap_axis(target, x.rank), order.pop(wrap_axis(source, x.rank)))
    return transpose(x, order)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """NumPy's rule. Two unknown sizes are assumed to be equal, as they nearly always are."""
    result: Shape = tuple(shapes[0])
    for other in map(tuple, shapes[1:]):
        rank = max(len(result), len(other))
        pairs = zip(*((1,) * (rank - len(shape)) + shape for shape in (result, other)))
        result = tuple(_broadcast(a, b, result, other) for a, b in pairs)
    return result


def _broadcast(a: Dim, b: Dim, *shapes: Shape) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    simpler, other = sorted((a, b), key=lambda size: (not isinstance(size, int), len(str(size))))
    if assume(dims.same(a, b)):
        return simpler
    fits = dims.either(dims.same(a, b), dims.either(dims.same(a, 1), dims.same(b, 1)))
    require(fits, "it cannot broadcast {} with {}.", *shapes, fix=_FIX_SHAPES)
    if isinstance(simpler, int):
        return simpler
    return named(dims.smaller(dims.larger(simpler, other), simpler * other))


def expand(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Broadcasts `x` to exactly `shape`."""
    shape = tuple(shape)
    problem = "it cannot broadcast {} to {}."
    require(int(x.rank <= len(shape)), problem, x.shape, shape, fix=_FIX_SHAPES)
    steps: list[Dim] = []
    for own, size in zip(x.shape, shape[len(shape) - x.rank :]):
        if own == 1 or assume(dims.same(own, size)):
            steps.append(int(own != 1))
        else:
            fits = dims.either(dims.same(own, size), dims.same(own, 1))
            require(fits, problem, x.shape, shape, fix=_FIX_SHAPES)
            steps.append(dims.below(1, own))
    return reindex(x, shape, lambda *at: [i * s for i, s in zip(at[len(shape) - x.rank :], steps)])


def narrow(x: Tensor, axis: int, start: Dim, count: Dim, step: Dim = 1) -> Tensor:
    """`count` slices along `axis`, from `start`. The caller makes sure that they exist."""
    if x.node.primitive == p.Concat(wrap_axis(axis, x.rank)) and step == 1:
        first = start
        for part in x.node.inputs:
            if dims.at_most(0, first) * dims.at_most(first + count, part.shape[axis]) == 1:
                return narrow(part, axis, first, count)
            first -= part.shape[axis]
    shape = replaced(x.shape, axis, count)
    return reindex(x, shape, lambda *at: replaced(at, axis, start + at[axis] * step))


def select(x: Tensor, axis: int, position: Dim) -> Tensor:
    """One slice along `axis`, without that axis. The caller makes sure that it exists."""
    return squeeze(narrow(x, axis, position, 1), axis)


def split(
    x: Tensor, axis: int, sizes: Sequence[Dim], error: type[RunError] = RunError
) -> list[Tensor]:
    axis, sizes = wrap_axis(axis, x.rank), tuple(sizes)
    problem = f"the sizes {{}} sum to {{}} but axis {axis} has extent {{}}."
    fix = "give sizes that are not negative and sum to the extent of the axis."
    whole = dims.total(sizes)
    for condition in (dims.same(whole, x.shape[axis]), *(dims.at_most(0, n) for n in sizes)):
        require(condition, problem, sizes, whole, x.shape[axis], fix=fix, error=error)
    parts, start = [], dims.total(())
    for size in sizes:
        parts.append(narrow(x, axis, start, dims.larger(size, 0)))
        start += size
    return parts


def flip(x: Tensor, axis: int) -> Tensor:
    size = x.shape[wrap_axis(axis, x.rank)]
    return narrow(x, axis, size - 1, size, -1)


def as_size(size: Dim, what: str) -> Dim:
    """A computed size, checked not to be negative."""
    require(dims.at_most(0, size), f"{what} would be {{}}.", size, fix=_FIX_SHAPES)
    return named(size)


def require_rank(rank: int) -> None:
    if rank > MOST_AXES:
        problem = f"it has a value of rank {rank}, and the limit is {MOST_AXES}."
        raise UnsupportedError(problem, "merge some of the axes.")


def require_countable(shape: Sequence[Dim], *, merged: bool = False) -> None:
    """Fails if sizes have a product that would overflow in generated code.

    Allocating would notice that too, unless they are `merged` into one size.
    """
    require_rank(len(shape))
    longest = dict.fromkeys(dims.symbols_in(shape), _VERY_LONG_AXIS if merged else _LONG_AXIS)
    most = math.prod(max(dims.evaluate(size, longest), 1) for size in shape)
    if most <= dims.MOST_ELEMENTS and not any(map(dims.is_from_data, shape)):
        return
    count: Dim = 1
    for size in shape:
        fits = dims.at_most(size, dims.MOST_ELEMENTS // count)
        require(fits, p.TOO_LARGE.problem, tuple(shape), fix=p.TOO_LARGE.fix)
        count *= dims.grouped(dims.larger(size, 1))


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], fill: Tensor | float = 0) -> Tensor:
    """Adds `fill` before and after each of the last axes. Negative widths crop."""
    widths = [(0, 0)] * (x.rank - len(widths)) + list(widths)
    shape = [as_size(a + n + b, "a padded size") for n, (a, b) in zip(x.shape, widths, strict=True)]
    require_countable(shape)
    value = fill if isinstance(fill, Tensor) else constant(fill, x.dtype)
    return reindex(x, shape, lambda *at: [i - a for i, (a, _) in zip(at, widths)], value)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = wrap_axis(axis, first.rank)
    if any((x.dtype, x.rank) != (first.dtype, first.rank) for x in parts):
        problem = f"it cannot join {', '.join(map(str, parts))}."
        raise ModelError(problem, "give all the parts one type and one rank.")
    parts = [x for x in parts if x.shape[axis] != 0] or [first]
    shape = parts[0].shape
    parts = [with_shape(x, replaced(shape, axis, x.shape[axis]), "a part") for x in parts]
    if len(parts) == 1:
        return parts[0]
    length = dims.total(x.shape[axis] for x in parts)
    return emit(p.Concat(axis), parts, first.dtype, replaced(shape, axis, length))


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(x, axis) for x in parts], axis)
