"""Reductions, running totals and rankings along axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.control import loop
from onnxjit.ir.dims import Symbol
from onnxjit.ir.dtypes import FLOAT64
from onnxjit.ir.elementwise import apply, cast, equal, exp, full, log, maximum, minimum, sqrt, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import along, gather
from onnxjit.ir.primitives import Combiner, neutral
from onnxjit.ir.reductions import arg_extreme, argsort, mean, reduce, scan
from onnxjit.ir.trace import constant, require, static
from onnxjit.ir.views import flip, move_axis, reindex, replaced, select, squeeze, wrap_axis
from onnxjit.ops.arguments import sizes, static_ints
from onnxjit.ops.arithmetic import as_float
from onnxjit.ops.registry import op

Reduction = Callable[[Tensor, Sequence[int]], Tensor]
"""Joins the elements along some axes, which it keeps. The result may have a wider type."""


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    x = as_float(x)
    peak = reduce("fmax", x, axes)
    # Subtracting an infinite peak would make NaN out of a result that is just that infinity.
    shift = where(equal(abs(peak), math.inf), 0, peak)
    return log(reduce("add", exp(x - shift), axes)) + shift


def _sum_of_squares(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduce("add", x * x, axes)


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": partial(reduce, "add"),
    "ReduceProd": partial(reduce, "mul"),
    "ReduceMax": partial(reduce, "max"),
    "ReduceMin": partial(reduce, "min"),
    "ReduceMean": mean,
    "ReduceL1": lambda x, axes: reduce("add", abs(x), axes),
    "ReduceL2": lambda x, axes: sqrt(_sum_of_squares(as_float(x), axes)),
    "ReduceSumSquare": lambda x, axes: _sum_of_squares(widen(x), axes),
    "ReduceLogSum": lambda x, axes: log(reduce("add", as_float(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


def _reduce_operator(reduction: Reduction) -> Callable[..., Tensor]:
    def operator(
        x: Tensor,
        given: Tensor | None,
        *,
        axes: Sequence[int] | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        default = range(0 if noop_with_empty_axes else x.rank)
        chosen = static_ints(given, axes, "the axes") or default
        result = cast(reduction(x, chosen), x.dtype)
        return result if keepdims else squeeze(result, *chosen)

    return operator


for _name, _reduction in _REDUCTIONS.items():
    op(_name)(_reduce_operator(_reduction))


def _arg_operator(combiner: Combiner) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        places = arg_extreme(combiner, x, axis, last=bool(select_last_index))
        possible = dims.either(dims.below(0, x.shape[axis]), dims.same(places.size, 0))
        problem = f"axis {axis} of {{}} is empty, so it has no {combiner}."
        require(possible, problem, x.shape, fix="feed at least one element along that axis.")
        return places if keepdims else squeeze(places, axis)

    return operator


op("ArgMax")(_arg_operator("max"))
op("ArgMin")(_arg_operator("min"))


def _running_operator(combiner: Combiner) -> Callable[..., Tensor]:
    def operator(x: Tensor, given: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        axis = wrap_axis(int(static(given, "the axis").item()), x.rank)
        if reverse:
            x = flip(x, axis)
        if exclusive:
            first = constant(neutral(combiner, x.dtype), x.dtype)
            x = reindex(x, x.shape, lambda *at: replaced(at, axis, at[axis] - 1), first)
        running = scan(combiner, x, axis)
        return flip(running, axis) if reverse else running

    return operator


op("CumSum")(_running_operator("add"))
op("CumProd")(_running_operator("mul"))


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    high, low = maximum(a, b), minimum(a, b)
    return where(equal(abs(high), math.inf), high, high + apply("log1p", exp(low - high)))


@op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    # No one shift suits all prefixes: the early ones would underflow beside a late peak.
    rows = move_axis(x, axis, 0)

    def step(trip: Symbol, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        total = _log_add_exp(states[0], cast(select(rows, 0, trip), FLOAT64))
        return [total], [cast(total, x.dtype)]

    _, (totals,) = loop(rows.shape[0], [full(rows.shape[1:], -math.inf, FLOAT64)], step)
    return move_axis(totals, 0, axis)


@op("TopK")
def top_k(
    x: Tensor,
    given: Tensor | None,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Tensor, Tensor]:
    """The results are always sorted, which is one of the orders that `sorted=0` allows."""
    (count,) = sizes(given, None if k is None else [k], "k")
    places = argsort(x, axis, count, descending=bool(largest))
    return gather(x, along(places, axis)), places
