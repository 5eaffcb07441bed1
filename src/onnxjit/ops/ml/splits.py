"""Rewrites every kind of split, exactly, as `column > threshold`, under which NaN is false."""

from dataclasses import dataclass

import numpy as np

from onnxjit.ir import dims
from onnxjit.ir.dtypes import INT64, Array, DType, is_float
from onnxjit.ir.elementwise import cast, equal, is_nan
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import take
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, require
from onnxjit.ir.views import concat, unsqueeze
from onnxjit.ops.ml.forest import Forest, Mode


@dataclass(frozen=True)
class Splits:
    """For each node, a column of `features`, a threshold, and where to go below it and above it."""

    features: Tensor
    columns: Array
    thresholds: Array
    links: Array


def canonical_splits(x: Tensor, forest: Forest, dtype: DType) -> Splits:
    """`dtype` is the float type to compare in. Columns are derived only where a split needs one."""
    modes, is_split = forest.modes, forest.modes != Mode.LEAF
    needed = int(forest.columns[is_split].max(initial=0)) + 1
    problem = f"its trees read {needed} features, but its input has shape {{}}."
    require(dims.at_most(needed, x.shape[1]), problem, x.shape, fix="feed all the features.")

    # Where NaN must pass a comparison, compare -x instead: then it is the other side that is above.
    true_above = np.isin(modes, (Mode.BRANCH_GT, Mode.BRANCH_GTE))
    negated = (true_above == forest.missing_is_true) & is_float(x.dtype)
    inclusive = np.isin(modes, (Mode.BRANCH_GTE, Mode.BRANCH_LT)) != negated
    bounds = np.where(negated, -forest.thresholds, forest.thresholds)
    true_above ^= negated
    thresholds = _strict(bounds, inclusive, dtype)

    # No threshold lies below -inf. Every number passes there, and none passes a NaN.
    ordered, always = modes <= Mode.BRANCH_GT, inclusive & (bounds == -np.inf)
    by_set = is_split & (~ordered | always | np.isnan(bounds))
    true_outside = np.where(ordered, always & true_above, modes == Mode.BRANCH_NEQ)
    nan_inside = (forest.missing_is_true | (modes == Mode.BRANCH_NEQ)) != true_outside
    true_above[by_set], thresholds[by_set] = ~true_outside[by_set], 0.5
    thresholds[~is_split] = np.inf

    x, compared = cast(x, dtype), is_split & ~by_set
    columns = np.where(compared, forest.columns, 0)
    parts, width = [x], 0
    if negated[compared].any() or by_set.any():
        signed = 2 * columns[compared] + negated[compared]
        used, columns[compared] = np.unique(signed, return_inverse=True)
        parts = [take(x, constant(used // 2), 1) * constant(1 - 2 * (used % 2), dtype)]
        width = len(used)
    if by_set.any():
        tests, which = _set_tests(x, forest, np.flatnonzero(by_set), nan_inside)
        parts.append(tests)
        columns[by_set] = width + which
    links = np.where(true_above[:, None], forest.links, forest.links[:, ::-1])
    return Splits(concat(parts, 1), columns, thresholds, links)


def _strict(bounds: Array, inclusive: Array, dtype: DType) -> Array:
    """The greatest value of `dtype` that fails `> bound`, or `>= bound` where that is inclusive."""
    with np.errstate(over="ignore", under="ignore"):
        near = bounds.astype(dtype)
        passes = np.where(inclusive, near >= bounds, near > bounds)
        return np.where(passes, np.nextafter(near, dtype.type(-np.inf)), near)


def _set_tests(x: Tensor, forest: Forest, nodes: Array, nan_inside: Array) -> tuple[Tensor, Array]:
    """A column of 0 and 1 for each distinct test of membership, and which is each node's."""
    tests = np.full((len(nodes), 2 + max([1, *map(len, forest.members.values())])), np.nan)
    tests[:, 0], tests[:, 1] = forest.columns[nodes], nan_inside[nodes]
    single = np.isin(forest.modes[nodes], (Mode.BRANCH_EQ, Mode.BRANCH_NEQ))
    tests[single, 2] = forest.thresholds[nodes[single]]
    for node, members in forest.members.items():
        tests[np.searchsorted(nodes, node), 2 : 2 + len(members)] = np.sort(members)
    distinct, which = np.unique(tests.view(INT64), axis=0, return_inverse=True)
    tests = distinct.view(tests.dtype)
    with np.errstate(over="ignore"):
        members = tests[:, 2:].astype(x.dtype)
    # NaN pads the sets, and stands for members that x's type cannot hold: nothing equals it.
    members[members != tests[:, 2:]] = np.nan
    values = take(x, constant(tests[:, 0], INT64), 1)
    inside = reduce("max", equal(unsqueeze(values, 1), constant(members.T.copy())), 1, keep=False)
    if tests[:, 1].any():
        inside |= is_nan(values) & constant(tests[:, 1] > 0)
    return cast(inside, x.dtype), which.ravel()
