"""Scaled dot-product attention over `[batch, heads, length, width]`, for all that have it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import softmax, widen
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import DType
from onnxjit.ir.elementwise import as_tensor, cast, equal, exp, maximum, sqrt, tanh, where
from onnxjit.ir.graph import Operand, Tensor
from onnxjit.ir.reductions import matmul, reduce
from onnxjit.ir.trace import require
from onnxjit.ir.views import (
    concat,
    expand,
    move_axis,
    positions,
    reshape,
    unsqueeze,
    with_shape,
)


def need_rank(x: Tensor, what: str, *ranks: int) -> None:
    if x.rank not in ranks:
        problem = f"{what} has rank {x.rank}, but needs rank {' or '.join(map(str, ranks))}."
        raise ModelError(problem, "check the node against the operator's specification.")


def split_heads(x: Tensor, heads: Dim) -> Tensor:
    """`[batch, length, heads * width]` as `[batch, heads, length, width]`."""
    need_rank(x, "an input", 3)
    batch, length, hidden = x.shape
    problem, fix = (
        "it cannot split {} features into {} heads.",
        "set a head count that divides them.",
    )
    require(dims.divides(heads, hidden), problem, hidden, heads, fix=fix)
    return move_axis(reshape(x, [batch, length, heads, hidden // heads]), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return reshape(move_axis(x, 1, 2), [batch, length, heads * width])


def extend(past: Tensor | None, new: Tensor) -> Tensor:
    """A cache of keys or values, with the new ones after it."""
    return new if past is None else concat([past, new], -2)


def band(
    length: Dim, total: Dim, offset: Operand, before: int | None, after: int | None
) -> Tensor | None:
    """Which of `total` keys each query sees, when query i stands at key `offset + i`.

    `before` and `after` say how far it sees to each side, and None is no limit.
    """
    if before is None and after is None:
        return None
    own, keys = positions([length, total], 0) + offset, positions([length, total], 1)
    return both(
        None if before is None else keys >= own - before,
        None if after is None else keys <= own + after,
    )


def both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """What two optional boolean masks both allow."""
    return b if a is None else a if b is None else a & b


@dataclass(frozen=True)
class Attended:
    """The output, then the `[batch, heads, length, keys]` scores at each step on the way to it."""

    output: Tensor
    scaled: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softcap: float = 0,
    bias: Tensor | None = None,
    visible: Tensor | None = None,
    sink: Tensor | None = None,
    zero_blind_rows: bool = False,
    precision: DType | None = None,
    edit_scores: Callable[[Tensor], Tensor] | None = None,
    edit_weights: Callable[[Tensor], Tensor] | None = None,
) -> Attended:
    """Attention in which consecutive query heads may share one head of keys and values.

    `bias`, the boolean `visible` and `sink` broadcast to the scores. A sink is the score of an
    extra key whose value is 0. With `zero_blind_rows`, a query that sees no key gives 0, not NaN.
    The edits come just before and after the softmax, and like it work in `precision`.
    """
    batch, heads, length, width = query.shape
    _, shared, total, _ = key.shape
    problem = "its {} query heads cannot share {} key heads evenly."
    fix = "give it at least one key head, and a multiple of that many query heads."
    require(dims.divides(shared, heads), problem, heads, shared, fix=fix)
    key = with_shape(key, [batch, shared, total, width], "the key")
    value = with_shape(value, [batch, shared, total, value.shape[-1]], "the value")

    def grouped(x: Tensor, last: Dim = total) -> Tensor:
        own = (1,) * (4 - x.rank) + x.shape
        x = expand(x, [1 if n == 1 else m for n, m in zip(own, (batch, heads, length, last))])
        groups = (1, 1) if x.shape[1] == 1 else (shared, heads // shared)
        return reshape(x, [x.shape[0], *groups, *x.shape[2:]])

    def ungrouped(x: Tensor) -> Tensor:
        return reshape(x, [batch, heads, *x.shape[3:]])

    def edited(x: Tensor, edit: Callable[[Tensor], Tensor] | None) -> Tensor:
        return x if edit is None else grouped(edit(ungrouped(x)))

    products = matmul(grouped(widen(query), width), unsqueeze(move_axis(widen(key), 2, 3), 2))
    dtype = products.dtype
    scaled = products * (1 / sqrt(as_tensor(width, dtype)) if scale is None else scale)
    masked = capped = tanh(scaled * (1 / softcap)) * softcap if softcap > 0 else scaled
    if bias is not None:
        masked += (bias := grouped(cast(bias, dtype)))
    if visible is not None:
        masked = where(visible := grouped(visible), masked, -math.inf)
    scores = edited(cast(masked, precision or dtype), edit_scores)
    weights = softmax(scores, -1) if sink is None else _softmax_with_sink(scores, grouped(sink))
    weights = cast(edited(weights, edit_weights), dtype)
    output = matmul(weights, unsqueeze(cast(value, dtype), 2))
    if zero_blind_rows:
        # Deciding on the masks alone, and afterwards, keeps the steps between the products plain.
        seen = both(visible, None if bias is None else ~equal(bias, -math.inf))
        if seen is not None:
            sighted = reduce("max", seen, -1)
            output, weights = where(sighted, output, 0), where(sighted, weights, 0)
    steps = output, scaled, capped, masked, weights
    return Attended(*(cast(ungrouped(x), query.dtype) for x in steps))


def _softmax_with_sink(scores: Tensor, sink: Tensor) -> Tensor:
    sink = cast(sink, scores.dtype)
    peak = maximum(reduce("fmax", scores, -1), sink)
    weights = exp(scores - peak)
    return weights * (1 / (reduce("add", weights, -1) + exp(sink - peak)))
