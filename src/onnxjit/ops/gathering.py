"""Operators that read or find elements at places that come from data."""

from onnxjit.errors import ModelError
from onnxjit.ir import dims, symbolic
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.dtypes import BOOL, INT64, OBJECT
from onnxjit.ir.elementwise import cast, equal, full, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import (
    along,
    checked_indices,
    gather,
    take,
    to_dim,
    true_positions,
)
from onnxjit.ir.primitives import Reindex
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, known, require, static_int
from onnxjit.ir.views import (
    as_size,
    narrow,
    positions,
    replaced,
    require_countable,
    reshape,
    select,
    stack,
    unsqueeze,
    with_shape,
    wrap_axis,
)
from onnxjit.ops.arguments import one_of
from onnxjit.ops.registry import op

_FIX_INDICES = "give the indices the shape that the operator's specification asks for."


@op("Gather")
def gather_(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = wrap_axis(axis, x.rank)
    places = checked_indices(indices, x.shape[axis])
    if places.size == 1 and (single := symbolic.elements(places)) is not None:
        # The check has put the place in range, so a plain view is safe.
        return reshape(select(x, axis, single.item()), replaced(x.shape, axis, *places.shape))
    return take(x, places, axis)


def element_places(x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """The checked places in `x` that GatherElements and ScatterElements mean."""
    axis = wrap_axis(axis, x.rank)
    pairs = (pair for a, pair in enumerate(zip(indices.shape, x.shape)) if a != axis)
    problem = "indices of shape {} do not fit inside data of shape {}."
    for fits in (int(indices.rank == x.rank), *(dims.at_most(*pair) for pair in pairs)):
        require(fits, problem, indices.shape, x.shape, fix=_FIX_INDICES)
    return along(checked_indices(indices, x.shape[axis]), axis)


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return gather(x, element_places(x, indices, axis))


def slice_places(x: Tensor, indices: Tensor, batch_rank: int = 0) -> tuple[list[Tensor], Shape]:
    """The checked places in `x` that GatherND and ScatterND mean, and the shape that they span."""
    depth = static_int(indices.shape[-1], "the length of an index")
    if not 0 <= batch_rank < indices.rank or batch_rank + depth > x.rank:
        problem = f"{indices} cannot index {x} after {batch_rank} batch axes."
        raise ModelError(problem, _FIX_INDICES)
    batched = (*x.shape[:batch_rank], *indices.shape[batch_rank:-1], depth)
    indices = with_shape(indices, batched, "the indices")
    trailing = x.shape[batch_rank + depth :]
    shape = (*batched[:-1], *trailing)
    places = [positions(shape, axis) for axis in range(batch_rank)]
    for part in range(depth):
        index = checked_indices(select(indices, -1, part), x.shape[batch_rank + part])
        places.append(reshape(index, index.shape + (1,) * len(trailing)))
    return places + [positions(shape, axis) for axis in range(-len(trailing), 0)], shape


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    places, shape = slice_places(x, indices, batch_dims)
    return with_shape(gather(x, places), shape, "the result")


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    places = _non_zero_places(x)
    if x.rank == 0:
        return full([0, places.size], 0, INT64)
    rows = []
    for size in reversed(x.shape[1:]):
        outer = places / size
        rows.append(places - outer * size)
        places = outer
    return stack([places, *reversed(rows)], 0)


def _non_zero_places(x: Tensor) -> Tensor:
    if x.dtype == OBJECT:
        x = ~equal(x, constant("", OBJECT))
    # Exporters spell arange as the NonZero of a tensor of ones, whose count needs no data.
    if isinstance(x.node.primitive, Reindex):
        sources = map(known, x.node.inputs)
        if all(source is not None and source.all() for source in sources):
            return positions([x.size], 0)
    return true_positions(reshape(cast(x, BOOL), [x.size]))


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = reshape(x, [x.size]), 0
    size = x.shape[wrap_axis(axis, x.rank)]
    mask = reshape(cast(condition, BOOL), [condition.size])
    return take(x, true_positions(narrow(mask, 0, 0, dims.smaller(mask.size, size))), axis)


@op("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = as_size(to_dim(cast(depth, INT64)), "the depth")
    values = with_shape(values, [2], "the pair of values")
    indices = unsqueeze(cast(indices, INT64), axis)
    shape = replaced(indices.shape, axis, count)
    require_countable(shape)
    classes = positions(shape, axis)
    hot = equal(where(indices < 0, indices + count, indices), classes)
    return where(hot, select(values, 0, 1), select(values, 0, 0))


def require_within(x: Tensor, low: Dim, high: Dim, what: str) -> None:
    """Fails unless every element of an int64 tensor lies from `low` to `high`, inclusive."""
    problem, fix = f"{what} must lie from {{}} to {{}}", f"feed {what} in that range."
    for combiner in ("min", "max"):
        extreme = to_dim(reduce(combiner, x))
        fits = dims.at_most(low, extreme) if combiner == "min" else dims.at_most(extreme, high)
        require(fits, f"{problem}, but one is {{}}.", low, high, extreme, fix=fix)


@op("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    one_of("(batch_axis, time_axis)", (batch_axis, time_axis), ((1, 0), (0, 1)))
    lengths = with_shape(cast(lengths, INT64), [x.shape[batch_axis]], "sequence_lens")
    require_within(lengths, 0, x.shape[time_axis], "sequence lengths")
    places = [positions(x.shape, axis) for axis in range(x.rank)]
    ends, time = reshape(lengths, places[batch_axis].shape), places[time_axis]
    places[time_axis] = where(time < ends, ends - 1 - time, time)
    return gather(x, places)
