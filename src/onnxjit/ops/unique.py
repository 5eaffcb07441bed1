"""Unique, as a host step."""

import numpy as np

from onnxjit.ir.control import host
from onnxjit.ir.dtypes import INT64, Array, widened
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import take
from onnxjit.ir.views import move_axis, reshape
from onnxjit.ops.registry import op


@op("Unique", host=True)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    if axis is None:
        x, axis = reshape(x, [x.size]), 0
    slices = move_axis(x, axis, 0)

    def group(items: Array) -> tuple[Array, Array, Array]:
        keys = items.astype(widened(items.dtype)) if items.ndim == 1 else _keys(items)
        firsts, groups, counts = np.unique(keys, True, True, True, 0 if keys.ndim > 1 else None)[1:]
        order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
        return firsts[order], np.argsort(order)[groups.ravel()], counts[order]

    each_group = INT64, [None]
    firsts, groups, counts = host(
        group, [slices], each_group, (INT64, slices.shape[:1]), each_group
    )
    return [take(x, firsts, axis), firsts, groups, counts]


def _keys(items: Array) -> Array:
    """Integers that sort as the elements do. NumPy cannot compare rows of strings or of NaN."""
    ranks = np.unique(items.astype(widened(items.dtype)), return_inverse=True)[1]
    return ranks.reshape(items.shape) if items.size else np.zeros(len(items), INT64)
