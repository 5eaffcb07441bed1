"""Operators that extend a tensor, repeat it, or blank out a part of it."""

from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims, views
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import OBJECT, DType
from onnxjit.ir.elementwise import where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dim, to_dims
from onnxjit.ir.primitives import TOO_LARGE
from onnxjit.ir.trace import as_symbol, assume, constant, require
from onnxjit.ops.arguments import one_of, sizes, static_ints
from onnxjit.ops.registry import op


def blank(dtype: DType) -> Tensor:
    return constant("", OBJECT) if dtype == OBJECT else constant(np.zeros((), dtype))


@op("Pad")
def pad(
    x: Tensor,
    given_pads: Tensor | None,
    given_value: Tensor | None,
    given_axes: Tensor | None,
    *,
    mode: str = "constant",
    pads: Sequence[int] | None = None,
    value: float | None = None,
) -> Tensor:
    one_of("mode", mode, ("constant", "edge", "reflect", "wrap"))
    chosen = static_ints(given_axes, None, "the axes")
    axes = views.wrap_axes(range(x.rank) if chosen is None else chosen, x.rank)
    amounts = sizes(given_pads, pads, "pads")
    if len(amounts) != 2 * len(axes):
        problem = f"it has {len(amounts)} pads, but needs {2 * len(axes)}."
        raise ModelError(problem, "give all the amounts before the axes, then all those after.")
    for amount in (n for n in amounts if isinstance(n, int) or dims.is_from_data(n)):
        # Two such amounts can cancel, so the size of the result would not show them.
        near = dims.within(amount, -dims.MOST_ELEMENTS, dims.MOST_ELEMENTS)
        require(near, "its pads {} reach beyond any memory.", tuple(amounts), fix=TOO_LARGE.fix)
    widths = dict(zip(axes, zip(amounts, amounts[len(axes) :])))
    if mode != "constant":
        for axis, (before, after) in widths.items():
            x = _pad_from_itself(x, axis, before, after, mode)
        return x
    if given_value is not None and given_value.size != 0:
        if given_value.dtype != x.dtype:
            problem = f"it cannot pad {x.dtype.name} with {given_value.dtype.name}."
            raise ModelError(problem, "Cast the value to the type of the data.")
        fill = views.reshape(given_value, ())
    else:
        fill = blank(x.dtype) if value is None else constant(value, x.dtype)
    return views.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.rank)], fill)


def _pad_from_itself(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """Negative amounts crop first, and what they remove is not there to be copied."""
    start = dims.larger(-before, 0)
    size = views.as_size(x.shape[axis] - start - dims.larger(-after, 0), "a cropped size")
    before, after = dims.larger(before, 0), dims.larger(after, 0)
    views.require_countable(views.replaced(x.shape, axis, before + size + after))
    if not isinstance(start, int):
        # Run-time amounts would make every later index a tangle of clamps.
        start, size, before, after = map(as_symbol, (start, size, before, after))
    reach = dims.larger(before, after)
    if reach == 0:
        return views.narrow(x, axis, start, size)
    shape = views.replaced(x.shape, axis, before + size + after)
    possible = dims.either(dims.below(0, size), dims.same(dims.product(shape), 0))
    problem = f"mode {mode!r} has nothing to copy from along axis {axis} of {{}}."
    require(possible, problem, x.shape, fix="feed at least one element along that axis.")
    last = size - 1

    def source(place: Dim) -> Dim:
        if mode == "edge":
            return dims.clamp(place, 0, last)
        if mode == "wrap":
            return place % dims.grouped(size)
        # One reflection nearly always suffices, and needs no division.
        once = assume(dims.at_most(reach, last))
        place = dims.larger(place, -place) if once else place % dims.larger(2 * last, 1)
        return dims.smaller(place, 2 * last - place)

    return views.reindex(
        x, shape, lambda *at: views.replaced(at, axis, start + source(at[axis] - before))
    )


@op("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = [views.as_size(count, "a number of repeats") for count in to_dims(repeats)]
    if len(counts) != x.rank:
        problem = f"it has {len(counts)} repeats for an input of rank {x.rank}."
        raise ModelError(problem, "give one number of repeats for each axis.")
    pairs = list(zip(counts, x.shape))
    shape = [size for pair in pairs for size in pair]
    views.require_countable(shape)
    copies = views.reindex(x, shape, lambda *at: at[1::2])
    return views.reshape(copies, [count * size for count, size in pairs])


@op("Trilu")
def triangle(x: Tensor, k: Tensor | None, *, upper: int = 1) -> Tensor:
    offset = 0 if k is None else dims.clamp(to_dim(k), -dims.LARGEST, dims.LARGEST)
    edge = views.positions(x.shape, -2) + offset
    columns = views.positions(x.shape, -1)
    return where(columns >= edge if upper else columns <= edge, x, blank(x.dtype))
