"""The tree ensembles: reads their attributes, and finishes their scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import BOOL, FLOAT32, INT64, Array
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import constant
from onnxjit.ops.ml.common import (
    FIX_CONVERT,
    TRANSFORMS,
    both_chances,
    check_choice,
    classify,
    label_of,
    ml_op,
    one_given,
    table,
    transformed,
)
from onnxjit.ops.ml.forest import Forest, Mode, check_range
from onnxjit.ops.ml.votes import AGGREGATES, Votes, tally

Ints = Sequence[int]
Floats = Sequence[float]


def _numbers(listed: Floats, as_tensor: Array | None) -> Array:
    return np.array(listed, FLOAT32) if as_tensor is None else as_tensor.ravel()


class _Numbering:
    """Finds a node's position in the attributes from its tree's id and its own."""

    def __init__(self, trees: Ints, nodes: Ints) -> None:
        self.trees, self.nodes = (
            np.array(trees, INT64),
            table("ids", nodes, len(trees), dtype=INT64),
        )
        check_range("an id", np.append(self.trees, self.nodes), 2**31)
        self._keys, self._places = np.unique(self.trees << 32 | self.nodes, return_index=True)
        if len(self._keys) < len(nodes) or not nodes:
            raise ModelError("it has no nodes, or a tree has two nodes with one id.", FIX_CONVERT)

    def find(self, trees: Ints | Array, nodes: Ints | Array) -> Array:
        trees, nodes = np.broadcast_arrays(np.asarray(trees, INT64), np.asarray(nodes, INT64))
        at = np.searchsorted(self._keys, trees << 32 | nodes).clip(max=len(self._keys) - 1)
        found: Array = self._places[at]
        if (lost := (self.trees[found] != trees) | (self.nodes[found] != nodes)).any():
            problem = (
                f"it refers to node {nodes[lost][0]} of tree {trees[lost][0]}, which is absent."
            )
            raise ModelError(problem, FIX_CONVERT)
        return found

    def forest(
        self, modes: Sequence[str], columns: Ints, thresholds: Array, missing: Ints, *links: Ints
    ) -> Forest:
        """Each tree's root is the first of its nodes."""
        codes = {mode.name: mode.value for mode in Mode if mode != Mode.BRANCH_MEMBER}
        for name in set(modes):
            check_choice("a node's mode", name, codes)
        count = len(self.nodes)
        kinds = table("nodes_modes", [codes[name] for name in modes], count, dtype=INT64)
        ids = np.stack([table("a list of links", side, count, dtype=INT64) for side in links], 1)
        places, is_split = np.zeros_like(ids), kinds != Mode.LEAF
        places[is_split] = self.find(self.trees[is_split, None], ids[is_split])
        roots = np.sort(np.unique(self.trees, return_index=True)[1])
        missing_is_true = np.array(missing, BOOL) if missing else np.zeros(count, BOOL)
        return Forest(roots, kinds, np.array(columns), thresholds, places, missing_is_true, {})


def _based(scores: Tensor, base: Array) -> Tensor:
    if len(base) not in (0, 1, scores.shape[1]):
        raise ModelError(f"it has {len(base)} base values for {scores}.", FIX_CONVERT)
    return scores + constant(base, scores.dtype) if len(base) else scores


@ml_op("TreeEnsembleRegressor")
def tree_regressor(
    x: Tensor,
    *,
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_modes: Sequence[str],
    nodes_featureids: Ints,
    nodes_falsenodeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    target_treeids: Ints,
    target_nodeids: Ints,
    target_ids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
) -> Tensor:
    """Hit rates are hints about speed, and change no result."""
    numbering = _Numbering(nodes_treeids, nodes_nodeids)
    thresholds = _numbers(nodes_values, nodes_values_as_tensor)
    routes = nodes_missing_value_tracks_true, nodes_falsenodeids, nodes_truenodeids
    forest = numbering.forest(nodes_modes, nodes_featureids, thresholds, *routes)
    leaves = numbering.find(target_treeids, target_nodeids)
    weights = _numbers(target_weights, target_weights_as_tensor)
    votes = Votes(leaves, np.array(target_ids, INT64), weights, n_targets or max(target_ids) + 1)
    scores = tally(x, forest, votes, aggregate_function)
    scores = _based(scores, _numbers(base_values, base_values_as_tensor))
    return cast(transformed(scores, post_transform), FLOAT32)


@ml_op("TreeEnsembleClassifier")
def tree_classifier(
    x: Tensor,
    *,
    nodes_treeids: Ints,
    nodes_nodeids: Ints,
    nodes_modes: Sequence[str],
    nodes_featureids: Ints,
    nodes_falsenodeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    class_treeids: Ints,
    class_nodeids: Ints,
    class_ids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = one_given("labels", strings=classlabels_strings, ints=classlabels_int64s)
    numbering = _Numbering(nodes_treeids, nodes_nodeids)
    thresholds = _numbers(nodes_values, nodes_values_as_tensor)
    routes = nodes_missing_value_tracks_true, nodes_falsenodeids, nodes_truenodeids
    forest = numbering.forest(nodes_modes, nodes_featureids, thresholds, *routes)
    leaves = numbering.find(class_treeids, class_nodeids)
    weights = _numbers(class_weights, class_weights_as_tensor)
    votes = Votes(leaves, np.array(class_ids, INT64), weights, len(labels))
    base = _numbers(base_values, base_values_as_tensor)
    if len(labels) != 2 or any(class_ids) or len(base) == 2:
        return classify(_based(tally(x, forest, votes), base), labels, post_transform)
    # For two classes converters write only the second one's score, under the first one's id.
    score = _based(tally(x, forest, replace(votes, target_count=1)), base)
    if post_transform in ("NONE", "PROBIT") and weights.min() >= 0:
        chances = transformed(both_chances(score), post_transform)
        return label_of(score > 0.5, labels), cast(chances, FLOAT32)
    return classify(score, labels, post_transform)


@ml_op("TreeEnsemble")
def tree_ensemble(
    x: Tensor,
    *,
    tree_roots: Ints,
    nodes_modes: Array,
    nodes_featureids: Ints,
    nodes_splits: Array,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Array | None = None,
    membership_values: Array | None = None,
    leaf_targetids: Ints,
    leaf_weights: Array,
    n_targets: int | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    """Splits and leaves are numbered apart. Here the leaves follow the splits."""
    check_choice("aggregate_function", aggregate_function, range(len(AGGREGATES)))
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    modes, splits, leaves = nodes_modes.ravel(), nodes_modes.size, len(leaf_targetids)
    ids = np.array([nodes_falsenodeids, nodes_truenodeids], INT64).T
    to_leaf = np.array([nodes_falseleafs, nodes_trueleafs], BOOL).T
    check_range("a node's mode", modes, Mode.LEAF)
    check_range("a link to a node", np.append(tree_roots, ids[~to_leaf]), splits)
    check_range("a link to a leaf", ids[to_leaf], leaves)

    def with_leaves(values: Array) -> Array:
        return np.concatenate([values, np.zeros((leaves, *values.shape[1:]), values.dtype)])

    forest = Forest(
        np.array(tree_roots, INT64),
        np.append(modes, np.full(leaves, Mode.LEAF)),
        with_leaves(np.array(nodes_featureids, INT64)),
        with_leaves(nodes_splits.ravel()),
        with_leaves(ids + splits * to_leaf),
        with_leaves(np.array(nodes_missing_value_tracks_true or [0] * splits, BOOL)),
        _member_sets(np.flatnonzero(modes == Mode.BRANCH_MEMBER), membership_values),
    )
    targets = np.array(leaf_targetids, INT64)
    count = n_targets or max(leaf_targetids) + 1
    votes = Votes(splits + np.arange(leaves), targets, leaf_weights.ravel(), count)
    scores = tally(x, forest, votes, list(AGGREGATES)[aggregate_function])
    return cast(transformed(scores, TRANSFORMS[post_transform]), x.dtype)


def _member_sets(nodes: Array, delimited: Array | None) -> dict[int, Array]:
    values = np.empty(0) if delimited is None else delimited.ravel()
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = sets if len(sets[-1]) else sets[:-1]
    if len(sets) != len(nodes):
        problem = f"it has {len(sets)} sets for {len(nodes)} BRANCH_MEMBER nodes."
        raise ModelError(problem, FIX_CONVERT)
    return {node: members[~np.isnan(members)] for node, members in zip(nodes.tolist(), sets)}
