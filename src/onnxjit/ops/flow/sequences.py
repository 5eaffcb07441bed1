"""Sequences of tensors. Only those of unknown length go through host steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxjit.errors import OnnxJitError, SequenceError
from onnxjit.ir import dims, trace, views
from onnxjit.ir.control import host
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BOOL, FLOAT32, INT64, Array, DType
from onnxjit.ir.elementwise import cast, full, minimum
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import holds, to_dim, to_dims
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, from_dims
from onnxjit.ops.arguments import dtype_of
from onnxjit.ops.flow.boxes import (
    TensorSequence,
    appended,
    boxed,
    length,
    make_box,
    measure,
    outlines,
    shared_outline,
)
from onnxjit.ops.flow.repeat import repeat
from onnxjit.ops.registry import op
from onnxjit.ops.values import Body, Boxed, Outline, TensorList, Value

MOST_TRACED_PARTS = 256
"""A split into more parts than this is boxed, since each traced part takes time to compile."""

_RANKS_BY_LIKELIHOOD = (1, 2, 3, 4, 0, *range(5, 65))
_FIX_PARTS = (
    "give the sequence at least one tensor, and shapes that differ only on the joined axis."
)


def _require(condition: Dim, problem: str, *values: Dim | dims.Shape, fix: str) -> None:
    trace.require(condition, problem, *values, fix=fix, error=SequenceError)


def _check_type(x: Tensor, dtype: DType) -> None:
    if x.dtype != dtype:
        problem = f"a tensor of {x.dtype.name} does not match a sequence of {dtype.name}."
        raise SequenceError(problem, f"Cast the tensor to {dtype.name}.")


def _place(sequence: TensorSequence, position: Tensor | None, *, or_end: bool = False) -> Dim:
    """A checked position from 0. It defaults to the last that is allowed."""
    count = length(sequence)
    last = count if or_end else count - 1
    if position is not None:
        problem = "its position has shape {}, not one element."
        _require(dims.same(position.size, 1), problem, position.shape, fix="give a scalar.")
    at = last if position is None else to_dim(position)
    problem = "position {} is out of bounds for a sequence of {}: the valid range is [{}, {}]."
    fix = "use a position in that range. SequenceLength tells how long the sequence is."
    _require(dims.within(at, -count, last + 1), problem, at, count, -count, last, fix=fix)
    return at + dims.below(at, 0) * count


def _read(
    function: Callable[..., Array], inputs: list[Tensor], dtype: DType, of: Outline
) -> Tensor:
    """The array that `function` returns. If its rank is unknown, each rank is a variant."""
    if of is None:
        actual = measure(lambda *arrays: function(*arrays).ndim, *inputs)
        of = (None,) * next(r for r in _RANKS_BY_LIKELIHOOD if trace.decide(dims.same(actual, r)))
    return host(function, inputs, (dtype, of))[0]


@op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> TensorList:
    return TensorList(dtype_of(dtype), ())


@op("SequenceConstruct")
def sequence_construct(first: Tensor, *others: Tensor) -> TensorList:
    for x in others:
        _check_type(x, first.dtype)
    return TensorList(first.dtype, (first, *others))


@op("SequenceLength", host=True)
def sequence_length(sequence: TensorSequence) -> Tensor:
    return from_dims([length(sequence)], ())


@op("SequenceAt", host=True)
def sequence_at(sequence: TensorSequence, position: Tensor) -> Tensor:
    at, outline = _place(sequence, position), shared_outline(outlines(sequence))
    place = from_dims([at], ())
    if isinstance(sequence, Boxed):
        inputs = [place, sequence.handle]
        return _read(lambda i, handle: handle.item()[i], inputs, sequence.dtype, outline)
    if isinstance(at, int):
        return sequence.items[at]
    if outline is not None and None not in outline:
        return views.select(views.stack(sequence.items, 0), 0, at)
    return _read(lambda i, *xs: xs[i].copy(), [place, *sequence.items], sequence.dtype, outline)


@op("SequenceInsert", host=True)
def sequence_insert(sequence: TensorSequence, x: Tensor, position: Tensor | None) -> TensorSequence:
    _check_type(x, sequence.dtype)
    # Slicing clamps, so appending to a box need not ask for its length.
    at = dims.LARGEST if position is None else _place(sequence, position, or_end=True)
    if isinstance(sequence, TensorList) and isinstance(at, int):
        return TensorList(x.dtype, (*sequence.items[:at], x, *sequence.items[at:]))

    def insert(handle: Array, i: Any, item: Array) -> Sequence[Array]:
        if i >= len(handle.item()):
            return appended(handle.item(), item.copy())
        return [*handle.item()[:i], item.copy(), *handle.item()[i:]]

    outline = shared_outline([*outlines(sequence), x.shape])
    return make_box(insert, [boxed(sequence).handle, from_dims([at], ()), x], x.dtype, outline)


@op("SequenceErase", host=True)
def sequence_erase(sequence: TensorSequence, position: Tensor | None) -> TensorSequence:
    at = _place(sequence, position)
    if isinstance(sequence, TensorList) and isinstance(at, int):
        return TensorList(sequence.dtype, sequence.items[:at] + sequence.items[at + 1 :])

    def erase(handle: Array, i: Any) -> list[Array]:
        return [*handle.item()[:i], *handle.item()[i + 1 :]]

    whole = boxed(sequence)
    return make_box(erase, [whole.handle, from_dims([at], ())], whole.dtype, whole.outline)


def _axis(axis: int, rank: int) -> int:
    problem = f"axis {axis} is out of bounds for rank {rank}."
    _require(int(-rank <= axis < rank), problem, fix=f"use an axis from {-rank} to {rank - 1}.")
    return axis % rank


@op("SplitToSequence", host=True)
def split_to_sequence(
    x: Tensor, split: Tensor | None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = _axis(axis, x.rank)
    if split is None:
        sizes = full([x.shape[axis]], 1, INT64)
    else:
        sizes = cast(split, INT64) if split.rank else _chunks(x.shape[axis], to_dim(split))
    dropped = (axis,) if split is None and not keepdims else ()
    if isinstance(sizes.size, int) and sizes.size <= MOST_TRACED_PARTS:
        parts = views.split(x, axis, to_dims(sizes), SequenceError)
        return TensorList(x.dtype, tuple(views.squeeze(part, *dropped) for part in parts))
    if split is not None and split.rank:
        _require(holds(sizes >= 0), "a size is negative.", fix="give sizes from 0.")
        views.split(x, axis, [to_dim(reduce("add", sizes))], SequenceError)

    def cut(whole: Array, counts: Array) -> list[Array]:
        return [
            part.squeeze(dropped) for part in np.split(whole.copy(), counts.cumsum(), axis)[:-1]
        ]

    middle = () if dropped else (1 if split is None else None,)
    return make_box(cut, [x, sizes], x.dtype, (*x.shape[:axis], *middle, *x.shape[axis + 1 :]))


def _chunks(extent: Dim, chunk: Dim) -> Tensor:
    """Sizes of `chunk` each, and then what is left of `extent`."""
    _require(dims.below(0, chunk), "the chunk size is {}.", chunk, fix="use a size from 1.")
    chunk = dims.larger(chunk, 1)
    return minimum(views.iota([dims.ceil_div(extent, chunk)], lambda i: extent - i * chunk), chunk)


@op("ConcatFromSequence", host=True)
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    if isinstance(sequence, Boxed):
        return _concat_boxed(sequence, axis, new_axis)
    _require(int(bool(sequence.items)), "the sequence is empty.", fix=_FIX_PARTS)
    first = sequence.items[0]
    axis = _axis(axis, first.rank + new_axis)
    for x in sequence.items:
        kept = (a for a in range(x.rank) if new_axis or a != axis)
        fits = (
            (dims.same(x.shape[a], first.shape[a]) for a in kept) if x.rank == first.rank else [0]
        )
        for fit in fits:
            _require(fit, "it cannot join {} and {}.", first.shape, x.shape, fix=_FIX_PARTS)
    return (views.stack if new_axis else views.concat)(sequence.items, axis)


def _concat_boxed(sequence: Boxed, axis: int, new_axis: int) -> Tensor:
    def join(handle: Array) -> Array:
        if not (parts := list(handle.item())):
            raise SequenceError("the sequence is empty.", _FIX_PARTS)
        try:
            return np.stack(parts, axis) if new_axis else np.concatenate(parts, axis)
        except ValueError:
            shapes = " and ".join({str(list(part.shape)): 0 for part in parts})
            raise SequenceError(f"it cannot join {shapes} on axis {axis}.", _FIX_PARTS) from None

    if (outline := sequence.outline) is not None:
        at = _axis(axis, len(outline) + new_axis)
        outline = (*outline[:at], None, *outline[at + 1 - new_axis :])
    return _read(join, [sequence.handle], sequence.dtype, outline)


@op("SequenceMap", host=True)
def sequence_map(
    first: TensorSequence, *others: Tensor | TensorSequence, body: Body
) -> list[Value]:
    count = length(first)
    for size in (length(x) for x in others if not isinstance(x, Tensor)):
        problem, fix = "its sequences have {} and {} tensors.", "feed sequences of one length."
        _require(dims.same(count, size), problem, count, size, fix=fix)

    def results_at(trip: Dim) -> list[Tensor]:
        at = from_dims([trip], ())
        items = (x if isinstance(x, Tensor) else sequence_at(x, at) for x in (first, *others))
        return [y for y in body(*items) if isinstance(y, Tensor)]

    if isinstance(count, int) and count:
        columns = zip(*map(results_at, range(count)))
        return [sequence_construct(*column) for column in columns]

    def step(trip: Dim, lists: Sequence[Any]) -> list[Value]:
        pairs = zip(lists, results_at(trip), strict=True)
        return [constant(True, BOOL), *(sequence_insert(done, y, None) for done, y in pairs)]

    try:
        with trace.subgraph():
            dtypes = [y.dtype for y in results_at(trace.new_symbol())]
    except OnnxJitError:
        dtypes = [info.dtype or FLOAT32 for info in body.output_types]
    return repeat(count, [TensorList(dtype, ()) for dtype in dtypes], step, ())[0]
