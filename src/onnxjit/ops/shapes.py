"""Operators that read shapes, or rearrange a tensor by them."""

from collections.abc import Sequence
from itertools import pairwise

from onnxjit.errors import ModelError
from onnxjit.ir import dims, views
from onnxjit.ir.dims import Dim
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dims
from onnxjit.ir.trace import assume, decide, from_dims, named, require
from onnxjit.ops.arguments import sizes, static_ints
from onnxjit.ops.registry import op
from onnxjit.ops.values import Value

_ENDLESS = 2**29
"""Exporters write "to the end" as some huge number, not always the largest."""


@op("Identity")
def identity(x: Value) -> Value:
    return x


@op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_dims(x.shape[start:end])


@op("Size")
def size_of(x: Tensor) -> Tensor:
    return from_dims([x.size], ())


@op("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    asked = to_dims(shape)
    views.require_rank(len(asked))
    views.require_countable(x.shape, merged=True)
    problem, fix = "it cannot reshape {} to {}.", "feed inputs whose sizes fit the new shape."
    target = list(asked)
    for axis, (size, own) in enumerate(zip(asked, x.shape)):
        # A 0 copies the input's size. That changes nothing if the size would be 0 anyway.
        harmless = dims.either(1 - dims.same(size, 0), dims.same(own, 0))
        if not allowzero and size != own and not (_is_size(size) and assume(harmless)):
            target[axis] = dims.choose(dims.same(size, 0), own, size)
    inferred = [0 if _is_size(size) else dims.same(size, -1) for size in target]
    sound = dims.product(dims.at_most(-1, size) for size in asked)
    require(sound * dims.at_most(dims.total(inferred), 1), problem, x.shape, asked, fix=fix)
    views.require_countable(target)
    given = [named(dims.choose(free, 1, size)) for free, size in zip(inferred, target)]
    if any(free != 0 for free in inferred):
        rest = dims.product(given)
        missing = 0 if rest == 0 else dims.exact_quotient(x.size, rest)
        missing = x.size // rest if missing is None else missing
        given = [named(dims.choose(free, missing, size)) for free, size in zip(inferred, given)]
    require(dims.same(dims.product(given), x.size), problem, x.shape, asked, fix=fix)
    return views.reshape(x, given)


def _is_size(value: Dim) -> bool:
    """Whether `value` was worked out from sizes, rather than being a 0 or -1 with a meaning."""
    if isinstance(value, int):
        return value > 0
    return all(s.low >= 0 for s in value.symbols) and assume(dims.at_most(0, value))


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else views.wrap_axis(axis, x.rank)
    views.require_countable(x.shape, merged=True)
    return views.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@op("Squeeze")
def squeeze(x: Tensor, given: Tensor | None, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = static_ints(given, axes, "the axes")
    if not chosen:
        chosen = [a for a, size in enumerate(x.shape) if decide(dims.same(size, 1), guess=False)]
    return views.squeeze(x, *chosen)


@op("Unsqueeze")
def unsqueeze(x: Tensor, given: Tensor | None, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = static_ints(given, axes, "the axes")
    if chosen is None:
        raise ModelError("it lacks the axes.", "export the model again.")
    return views.unsqueeze(x, *chosen)


@op("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return views.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@op("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    target = [views.as_size(size, "a size") for size in to_dims(shape)]
    views.require_countable(target)
    return views.expand(x, views.broadcast_shapes(x.shape, target))


@op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return views.concat(parts, axis)


@op("Split")
def split(
    x: Tensor,
    given: Tensor | None,
    *,
    axis: int = 0,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Tensor]:
    if given is not None or split:
        return views.split(x, axis, sizes(given, split, "the sizes"))
    extent = x.shape[views.wrap_axis(axis, x.rank)]
    if num_outputs is None:
        return views.split(x, axis, [extent // output_count] * output_count)
    if num_outputs != output_count:
        problem = f"num_outputs is {num_outputs}, but it has {output_count} outputs."
        raise ModelError(problem, "make the two agree.")
    chunk = dims.ceil_div(extent, num_outputs)
    ends = [0, *(dims.smaller(chunk * part, extent) for part in range(1, num_outputs)), extent]
    return views.split(x, axis, [end - start for start, end in pairwise(ends)])


@op("Slice")
def slice_(
    x: Tensor,
    given_starts: Tensor | None,
    given_ends: Tensor | None,
    given_axes: Tensor | None,
    given_steps: Tensor | None,
    *,
    starts: Sequence[int] | None = None,
    ends: Sequence[int] | None = None,
    axes: Sequence[int] | None = None,
) -> Tensor:
    firsts, lasts = sizes(given_starts, starts, "starts"), sizes(given_ends, ends, "ends")
    chosen = views.wrap_axes(
        static_ints(given_axes, axes, "the axes") or range(len(firsts)), x.rank
    )
    steps = [1] * len(firsts) if given_steps is None else to_dims(given_steps)
    for axis, start, end, step in zip(chosen, firsts, lasts, steps, strict=True):
        require(1 - dims.same(step, 0), "a step is 0.", fix="use steps that are not 0.")
        size, back = x.shape[axis], dims.below(step, 0)
        if step == 1 and (inside := _usually_inside(start, end, size)):
            x = views.narrow(x, axis, inside[0], named(inside[1] - inside[0]))
            continue
        step = dims.clamp(step, -dims.LARGEST, dims.LARGEST)
        start = dims.clamp(_from_front(start, size), 0, size - back)
        end = dims.clamp(_from_front(end, size), -back, size - back)
        length = dims.choose(back, start - end, end - start)
        count = dims.larger(dims.ceil_div(length, dims.larger(step, -step)), 0)
        x = views.narrow(x, axis, start, named(count), step)
    return x


def _usually_inside(start: Dim, end: Dim, size: Dim) -> tuple[Dim, Dim] | None:
    """Bounds without their clamps, which would hide that later sizes are equal.

    Those that a model works out from its own sizes are nearly always within the axis.
    """
    places, conditions = [], []
    for position in (start, end):
        if isinstance(position, int):
            if 1 < abs(position) < _ENDLESS and not isinstance(size, int):
                return None
            places.append(_from_front(position, size))
        elif dims.is_from_data(position):
            return None
        else:
            from_end = position.high <= 0
            places.append(position + size if from_end else position)
            conditions.append(dims.below(position, 0) if from_end else dims.at_most(0, position))
    first, last = places
    conditions += [dims.at_most(a, b) for a, b in pairwise((0, first, last, size))]
    return (first, last) if 0 not in conditions and all(map(assume, conditions)) else None


def _from_front(position: Dim, size: Dim) -> Dim:
    reach = abs(position) if isinstance(position, int) else 0
    if reach >= dims.LARGEST or (reach >= _ENDLESS and assume(dims.below(size, _ENDLESS))):
        return dims.choose(dims.below(position, 0), -1, size)
    return dims.choose(dims.below(position, 0), position + size, position)
