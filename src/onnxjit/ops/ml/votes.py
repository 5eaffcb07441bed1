"""Walks a forest, and joins the votes of the leaves that each row reaches."""

from dataclasses import dataclass

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims, scalars
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, is_float
from onnxjit.ir.elementwise import equal, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import descend, take
from onnxjit.ir.primitives import Combiner, neutral
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import bind, constant, current, from_dims, named
from onnxjit.ir.views import narrow, pad, reindex, reshape
from onnxjit.ops.ml.common import FIX_CONVERT, as_rows, check_choice
from onnxjit.ops.ml.forest import Forest, Layout, check_range, lay_out
from onnxjit.ops.ml.splits import canonical_splits

_WIDEST_PADDED = 32

AGGREGATES: dict[str, Combiner] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
"""In the order in which TreeEnsemble numbers them."""


@dataclass(frozen=True)
class Votes:
    """Each vote is a leaf's weight for one of `target_count` targets."""

    leaves: Array
    targets: Array
    weights: Array
    target_count: int

    def __post_init__(self) -> None:
        if not len(self.leaves) == len(self.targets) == len(self.weights):
            raise ModelError("its lists of leaf weights differ in length.", FIX_CONVERT)
        check_range("a leaf's class or target", self.targets, self.target_count)


def tally(x: Tensor, forest: Forest, votes: Votes, aggregate: str = "SUM") -> Tensor:
    """`[rows, targets]`. A target that gets no vote is 0."""
    check_choice("aggregate_function", aggregate, AGGREGATES)
    combiner = AGGREGATES[aggregate]
    wide = FLOAT64 in (x.dtype, x.dtype if is_float(x.dtype) else forest.thresholds.dtype)
    splits = canonical_splits(as_rows(x), forest, FLOAT64 if wide else FLOAT32)
    layout = lay_out(forest, splits.links)
    tables = splits.columns[layout.nodes], splits.thresholds[layout.nodes], layout.children
    reached = descend(splits.features, layout.roots, *tables)
    ballots = _ballots(reached, layout, votes, len(forest.modes), combiner, wide)
    total = reduce(combiner, ballots, 1, keep=False)
    if combiner != "add":
        return where(equal(total, neutral(combiner, total.dtype)), 0, total)
    return total / len(forest.roots) if aggregate == "AVERAGE" else total


def _ballots(
    reached: Tensor, layout: Layout, votes: Votes, node_count: int, combiner: Combiner, wide: bool
) -> Tensor:
    """`[rows, n, targets]`: the weights to join along the middle axis."""
    dtype = FLOAT64 if wide else np.promote_types(votes.weights.dtype, FLOAT32)
    blank, targets = neutral(combiner, dtype), _target_of_each_tree(layout, votes, node_count)
    join = scalars.FUNCTIONS[combiner].at  # type: ignore[attr-defined]
    if targets is None:
        weights: Array = np.full((node_count, votes.target_count), blank, dtype)
        join(weights, (votes.leaves, votes.targets), votes.weights.astype(dtype))
        if combiner != "add":
            return take(constant(weights[layout.nodes]), reached)
        # Leaves of one class share a row, which makes the table small enough for the cache.
        table, rows = np.unique(
            np.pad(weights[layout.nodes], [(0, 1), (0, 0)]), axis=0, return_inverse=True
        )
        numbers = constant(rows, np.min_scalar_type(len(table)))
        picked = take(numbers, _in_stretches(reached, len(layout.nodes)))
        # With a power of two of columns, one pass over the trees sums a whole row.
        count = votes.target_count
        spare = (1 << (count - 1).bit_length()) - count if count < _WIDEST_PADDED else 0
        table = np.pad(table, [(0, 0), (0, spare)])
        return narrow(reduce("add", take(constant(table), picked), 2, keep=False), 2, 0, count)
    weights = np.full(node_count, blank, dtype)
    join(weights, votes.leaves, votes.weights.astype(dtype))
    picked = take(constant(weights[layout.nodes]), reached)
    rounds = _rounds(targets, votes.target_count)
    if np.array_equal(rounds.ravel(), np.arange(len(targets))):
        return reshape(picked, (picked.shape[0], *rounds.shape))
    return take(pad(picked, [(0, 1)], blank), constant(rounds), 1)


def _in_stretches(reached: Tensor, blank: int) -> Tensor:
    """`[rows, stretches, trees]`, padded with `blank`: the trees to sum first, each on their own.

    When classes tie, rounding picks the label. onnxruntime sums a stretch of trees on each thread,
    except for a few rows or a small forest, so doing the same gives the same labels.
    """
    rows, trees = reached.shape
    threads = dims.smaller(current().threads, trees)
    shared = dims.either(
        dims.below(50, rows) * dims.below(threads, trees),
        dims.same(rows, 1) * dims.below(80, trees),
    )
    # As one symbol, the condition keeps the index arithmetic short.
    shared = shared if threads == 1 else bind(from_dims([shared]), 0, 1)[0]
    count = dims.choose(shared, threads, 1)
    least, extra = dims.choose(shared, trees // threads, trees), shared * (trees % threads)

    def source(row: Dim, stretch: Dim, tree: Dim) -> tuple[Dim, Dim]:
        real = 1 if extra == 0 else dims.below(tree, least + dims.below(stretch, extra))
        return row, dims.choose(real, stretch * least + dims.smaller(stretch, extra) + tree, -1)

    shape = rows, named(count), named(least + dims.below(0, extra))
    return reindex(reached, shape, source, None if extra == 0 else constant(blank, reached.dtype))


def _target_of_each_tree(layout: Layout, votes: Votes, node_count: int) -> Array | None:
    """None unless each tree votes for a single target, as in boosting."""
    lowest, highest = np.full(node_count, votes.target_count), np.zeros(node_count, INT64)
    np.minimum.at(lowest, votes.leaves, votes.targets)
    np.maximum.at(highest, votes.leaves, votes.targets)
    targets: Array = np.maximum.reduceat(highest[layout.nodes], layout.roots)
    mixed = np.minimum.reduceat(lowest[layout.nodes], layout.roots) < targets
    return None if mixed.any() else targets


def _rounds(targets: Array, target_count: int) -> Array:
    """A column of trees for each target, padded with the number after the last tree's."""
    order = np.argsort(targets, stable=True)
    ranks = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    rounds = np.full((ranks.max() + 1, target_count), len(order), INT64)
    rounds[ranks, targets[order]] = order
    return rounds
