"""Unique. Numbers are sorted, so that equal ones form runs. A host step numbers anything else."""

import numpy as np

from onnxjit.ir.control import host
from onnxjit.ir.dtypes import BOOL, INT64, OBJECT, Array, widened
from onnxjit.ir.elementwise import cast, equal, full, is_nan, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import scatter, take, true_positions
from onnxjit.ir.reductions import argsort, scan
from onnxjit.ir.views import move_axis, positions, reshape
from onnxjit.ops.casting import as_number
from onnxjit.ops.registry import op


@op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    if axis is None:
        x, axis = reshape(x, [x.size]), 0
    keys = move_axis(x, axis, 0)
    if keys.rank > 1 or x.dtype == OBJECT:
        (keys,) = host(_ranks, [keys], (INT64, keys.shape[:1]))
    keys = cast(keys, INT64) if keys.dtype == BOOL else as_number(keys)

    order, at = argsort(keys, 0), positions(keys.shape, 0)
    ordered = take(keys, order)
    before = take(ordered, at - 1)
    begins = equal(at, 0) | ~(equal(ordered, before) | is_nan(before))
    starts = true_positions(begins)
    each = positions(starts.shape, 0)
    counts = where(each + 1 < starts.size, take(starts, each + 1), keys.size) - starts
    firsts, groups = take(order, starts), _undone(order, scan("add", cast(begins, INT64), 0) - 1)
    if not sorted:
        by_arrival = argsort(firsts, 0)
        firsts, counts = take(firsts, by_arrival), take(counts, by_arrival)
        groups = take(_undone(by_arrival, each), groups)
    return [take(x, firsts, axis), firsts, groups, counts]


def _undone(order: Tensor, values: Tensor) -> Tensor:
    """`values`, back in the places that sorting took them from."""
    return scatter(full(order.shape, 0, INT64), [order], values)


def _ranks(slices: Array) -> Array:
    """Integers that sort as the slices do. NumPy cannot compare rows of strings or of NaN."""
    if not slices.size:
        return np.zeros(len(slices), INT64)
    ranks = np.unique(slices.astype(widened(slices.dtype)), return_inverse=True)[1]
    if slices.ndim > 1:
        ranks = np.unique(ranks.reshape(slices.shape), return_inverse=True, axis=0)[1]
    return ranks.ravel()
