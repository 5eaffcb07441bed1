"""Reading and writing at indices that come from data, and using data as sizes."""

from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir import dims, symbolic
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import BOOL, FLOAT64, INT32, INT64, UINT32, UINT64, Array, is_float
from onnxjit.ir.elementwise import align, bitcast, cast, clip, equal, floor, full, is_nan, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import reduce, scan
from onnxjit.ir.trace import bind, constant, emit, known, require, state, warn
from onnxjit.ir.views import expand, narrow, positions, reshape, select, wrap_axis

MOST_SIZES = 4096
"""The most numbers that one tensor may give as sizes, as for the parts of a Split."""

_FURTHEST = dims.LARGEST // 2 - 1


def to_dims(x: Tensor, low: int = -dims.LARGEST, high: int = dims.LARGEST) -> Shape:
    """The elements of a small tensor, in row-major order, for use as sizes or conditions.

    Those that depend on data become new symbols, which are clamped to lie within the bounds.
    """
    if isinstance(x.size, int) and x.size > MOST_SIZES:
        problem = f"it takes {x.size:,} sizes from one tensor, and the limit is {MOST_SIZES:,}."
        raise UnsupportedError(problem, "check which input of the node gives its sizes.")
    if is_float(x.dtype):
        warn(f"it uses {x.dtype.name} values as sizes.")
        problem = "its sizes are not whole numbers."
        require(holds(equal(x, floor(x))), problem, fix="round them, and Cast them to int64.")
    if x.dtype == BOOL:
        low, high = 0, 1
    elif (source := x.node).primitive == p.Concat(0) and x.rank == 1:
        return tuple(dim for part in source.inputs for dim in to_dims(part, low, high))
    x = cast(x, INT64)
    if (elements := symbolic.elements(x)) is not None:
        return tuple(elements.flat)
    if (value := known(x)) is not None:
        return tuple(value.ravel().tolist())
    bound, sure = bind(x, low, high), symbolic.some_elements(x).flat
    return tuple(symbol if size is None else size for symbol, size in zip(bound, sure))


def to_dim(x: Tensor, low: int = -dims.LARGEST, high: int = dims.LARGEST) -> Dim:
    """As `to_dims`, for a tensor of one element."""
    return to_dims(reshape(x, ()), low, high)[0]


def holds(mask: Tensor) -> Dim:
    """The condition that every element of `mask` is true, for `require`."""
    return to_dim(reduce("min", mask))


def checked_indices(indices: Tensor, size: Dim) -> Tensor:
    """Int64 positions from 0. Negative indices count from the end, and any out of range fails."""
    if is_float(indices.dtype):
        warn(f"it uses {indices.dtype.name} values as indices.")
    indices = cast(indices, INT64)
    lowest, highest = _known_range(indices)
    if dims.at_most(0, lowest) * dims.below(highest, dims.grouped(size)) == 1 or indices.size == 0:
        return indices
    # Ranks 0, -1, 1, -2, ... in that order, so that one reduction finds the furthest index.
    near = clip(indices, -_FURTHEST, _FURTHEST)
    worst = to_dim(reduce("max", where(near < 0, -2 * near - 1, 2 * near)), low=-1)
    problem = "index {} is out of bounds for an axis of size {}."
    fix = "keep indices within the axis. For token ids, use the model's own tokenizer and length."
    furthest = dims.choose(worst % 2, -(worst // 2) - 1, worst // 2)
    require(dims.below(worst, 2 * size), problem, furthest, size, fix=fix)
    return indices if dims.at_most(0, lowest) == 1 else where(indices < 0, indices + size, indices)


def _known_range(x: Tensor, depth: int = 2) -> tuple[Dim, Dim]:
    """Bounds on the elements of an integer tensor, where its making shows them."""
    while isinstance(x.node.primitive, p.Reshape | p.Reindex) and len(x.node.inputs) == 1:
        x = x.node.inputs[0]
    match x.node.primitive:
        case p.Constant(array) if array.size:
            return int(array.min()), int(array.max())
        case p.Sizes((value,)):
            return value, value
        case p.Map("min" | "max" as function) if depth:
            pick = dims.smaller if function == "min" else dims.larger
            lows, highs = zip(*(_known_range(y, depth - 1) for y in x.node.inputs))
            return pick(*lows), pick(*highs)
        case p.Iota(value):
            ends: list[dict[Symbol, Dim]] = [{}, {}]
            for axis, size in zip(p.axes_of(x.shape), x.shape):
                if not isinstance(step := dims.stride(value, axis), int):
                    break
                ends[step < 0][axis], ends[step >= 0][axis] = 0, dims.grouped(size) - 1
            else:
                return dims.substitute(value, ends[0]), dims.substitute(value, ends[1])
    return -dims.LARGEST, dims.LARGEST


def gather(x: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`x[indices]`, with one integer tensor for each axis. They broadcast, and are clamped."""
    if not indices:
        return x
    aligned, shape = align([cast(index, INT64) for index in indices])
    _require_places(x, shape, "read")
    return emit(p.Gather(), [x, *aligned], x.dtype, shape)


def _require_places(x: Tensor, visits: Shape, verb: str) -> None:
    """Clamping keeps any index within `x`, unless an axis is empty and so has no place for it."""
    filled = dims.product(dims.below(0, size) for size in x.shape if size not in visits)
    possible = dims.either(filled, dims.same(dims.product(visits), 0)) if filled != 1 else 1
    problem, fix = f"it has nothing to {verb} in {{}}.", "feed at least one element."
    # This may be the body of a loop over that empty axis, which no run will reach.
    state(p.Check(possible, problem, (x.shape,), fix))


def take(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """NumPy's take, with clamped indices."""
    axis = wrap_axis(axis, x.rank)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    single = symbolic.elements(indices) if indices.size == 1 else None
    if single is not None and dims.within(single.item(), 0, x.shape[axis]) == 1:
        return reshape(select(x, axis, single.item()), shape)
    front = [positions(shape, a) for a in range(axis)]
    back = [positions(shape, a) for a in range(axis + indices.rank, len(shape))]
    return gather(x, [*front, reshape(indices, indices.shape + (1,) * len(after)), *back])


def along(indices: Tensor, axis: int) -> list[Tensor]:
    """Indices for `gather` or `scatter` that move along `axis` only, as in take_along_axis."""
    axis = wrap_axis(axis, indices.rank)
    return [indices if a == axis else positions(indices.shape, a) for a in range(indices.rank)]


def scatter(
    x: Tensor, indices: Sequence[Tensor], updates: Tensor, combiner: p.Combiner | None = None
) -> Tensor:
    """A copy of x with `x[indices] = updates`, or joined with them. Indices are clamped."""
    if x.dtype != updates.dtype:
        problem = f"it cannot write {updates.dtype.name} into {x.dtype.name}."
        raise ModelError(problem, "Cast the updates to the type of the data.")
    (updates, *places), shape = align([updates, *(cast(index, INT64) for index in indices)])
    _require_places(x, shape, "update")
    return emit(p.Scatter(combiner), [x, expand(updates, shape), *places], x.dtype, x.shape)


def true_positions(mask: Tensor) -> Tensor:
    """Where a boolean vector is true, in order. The length of the result depends on the data."""
    if (value := known(mask)) is not None:
        return constant(np.flatnonzero(value), INT64)
    flags = cast(mask, INT64)
    count = to_dim(reduce("add", flags), low=0)
    # False elements all land in one spare place, which is then cut off.
    places = where(mask, scan("add", flags, 0) - 1, count)
    spread = scatter(full([count + 1], 0, INT64), [places], positions(mask.shape, 0))
    return narrow(spread, 0, 0, count)


def _ranked(x: Tensor, nan: int) -> Tensor:
    """Unsigned integers in the same order as these floats, which are quicker to compare."""
    signed, unsigned = (INT64, UINT64) if x.dtype == FLOAT64 else (INT32, UINT32)
    top = 8 * signed.itemsize - 1
    bits = bitcast(x + 0, signed)  # The sum makes -0 equal to 0.
    return bitcast(where(is_nan(x), nan, bits ^ (bits >> top | -(1 << top))), unsigned)


def descend(x: Tensor, roots: Array, columns: Array, thresholds: Array, children: Array) -> Tensor:
    """Walks decision trees, as `primitives.Descend` defines. The caller validates the tables."""
    needed = int(columns.max(initial=0)) + 1
    problem = f"its trees read {needed} features, but its input has shape {{}}."
    require(dims.at_most(needed, x.shape[1]), problem, x.shape, fix="feed all the features.")
    limits = known(_ranked(constant(thresholds, x.dtype), nan=-1))
    tables = (
        constant(roots, INT32),
        constant(columns, INT32),
        constant(limits),
        constant(children, INT32),
    )
    operands = [_ranked(x, nan=0), *tables]
    return emit(p.Descend(), operands, INT32, (x.shape[0], len(roots)))
