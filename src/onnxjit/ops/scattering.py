"""Operators that write elements at places that come from data."""

from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dtypes import BOOL, FLOAT64, INT64, OBJECT, UINT64, is_float
from onnxjit.ir.elementwise import apply, cast, full
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import gather, scatter
from onnxjit.ir.primitives import Combiner
from onnxjit.ir.trace import require
from onnxjit.ir.views import positions, replaced, reshape, with_shape, wrap_axis
from onnxjit.ops.arguments import one_of
from onnxjit.ops.arithmetic import floored_remainder
from onnxjit.ops.gathering import element_places, require_within, slice_places
from onnxjit.ops.registry import op

_ON_NUMBERS: dict[str, Combiner] = {"add": "add", "mul": "mul", "max": "max", "min": "min"}
_ON_BOOLEANS: dict[str, Combiner] = {**_ON_NUMBERS, "add": "max", "mul": "min"}


@op("Scatter")
@op("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    updates = with_shape(updates, indices.shape, "the updates")
    return _write(x, element_places(x, indices, axis), updates, reduction)


@op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    places, shape = slice_places(x, indices)
    return _write(x, places, with_shape(updates, shape, "the updates"), reduction)


def _write(x: Tensor, places: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    one_of("reduction", reduction, ("none", *_ON_NUMBERS, "mean"))
    if reduction == "none":
        return scatter(x, places, updates)
    if x.dtype == OBJECT or (x.dtype == BOOL and reduction == "mean"):
        problem = f"the reduction {reduction!r} is not defined on {x}."
        raise ModelError(problem, "use the reduction 'none', or Cast the data to numbers.")
    if reduction == "mean":
        return cast(_mean(x, places, updates), x.dtype)
    return scatter(
        x, places, updates, (_ON_BOOLEANS if x.dtype == BOOL else _ON_NUMBERS)[reduction]
    )


def _mean(x: Tensor, places: Sequence[Tensor], updates: Tensor) -> Tensor:
    """Each element's mean with the updates that land on it. Integers round down."""
    wide = FLOAT64 if is_float(x.dtype) else UINT64 if x.dtype == UINT64 else INT64
    x, updates = cast(x, wide), cast(updates, wide)
    counts = scatter(full(x.shape, 1, wide), places, full(updates.shape, 1, wide), "add")
    if is_float(wide):
        return scatter(x, places, updates, "add") / counts
    # Quotients and remainders are summed apart, since a plain sum could overflow.
    shares = gather(counts, places)
    whole = scatter(x / counts, places, updates / shares, "add")
    rest = scatter(apply("rem", x, counts), places, apply("rem", updates, shares), "add")
    return whole + (rest - floored_remainder(rest, counts)) / counts


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    one_of("mode", mode, ("linear", "circular"))
    axis = wrap_axis(axis, cache.rank)
    if axis == 0:
        raise ModelError("its axis is 0, which is the batch.", "name the sequence axis.")
    room, length = cache.shape[axis], update.shape[axis]
    update = with_shape(update, replaced(cache.shape, axis, length), "the update")
    problem = "it cannot write {} positions into a cache of {}."
    require(dims.at_most(length, room), problem, length, room, fix="feed a longer cache.")
    places = [positions(update.shape, a) for a in range(update.rank)]
    if starts is not None:
        starts = with_shape(cast(starts, INT64), cache.shape[:1], "write_indices")
        places[axis] += reshape(starts, places[0].shape)
        if mode == "linear":
            require_within(starts, 0, room - length, "write indices")
        else:
            places[axis] = floored_remainder(places[axis], full((), room, INT64))
    return scatter(cache, places, update)
