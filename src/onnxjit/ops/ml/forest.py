"""Decision trees as plain arrays, and their layout as the tables of `primitives.Descend`."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import INT64, Array
from onnxjit.ops.ml.common import FIX_CONVERT


class Mode(IntEnum):
    """A node's test, numbered as in TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass(frozen=True)
class Forest:
    """Each array but `roots` has an entry for each node. Nodes may have several parents.

    `links` has two columns: where to go when a node's test is false, and when it is true.
    `members` has the set of each BRANCH_MEMBER node.
    """

    roots: Array
    modes: Array
    columns: Array
    thresholds: Array
    links: Array
    missing_is_true: Array
    members: dict[int, Array]

    def __post_init__(self) -> None:
        fields = (self.modes, self.columns, self.thresholds, self.links, self.missing_is_true)
        if len(set(map(len, fields))) > 1 or not len(self.roots):
            raise ModelError(
                "it has no trees, or its lists of nodes differ in length.", FIX_CONVERT
            )
        splits = self.modes != Mode.LEAF
        check_range("a link to a node", np.append(self.roots, self.links[splits]), len(splits))
        check_range("a feature's number", self.columns[splits], 2**31)


def check_range(what: str, values: Array, stop: int) -> None:
    if len(outside := values[(values < 0) | (values >= stop)]):
        raise ModelError(f"{what} is {outside[0]}, outside 0 to {stop - 1}.", FIX_CONVERT)


@dataclass(frozen=True)
class Layout:
    """Each tree's root, and then each of its splits' two children, in breadth-first order.

    `nodes`, `trees` and `children` have an entry for each of these slots. A node with several
    parents takes several slots, which share one pair of children, so no subtree is copied.
    """

    roots: Array
    nodes: Array
    trees: Array
    children: Array


def lay_out(forest: Forest, links: Array) -> Layout:
    """`links` are the forest's, with each pair in the order that its slots are to have."""
    is_split, count = forest.modes != Mode.LEAF, len(links)
    depths = _depths(links, is_split)
    splits = _reachable_splits(forest.roots, links, is_split)
    splits = splits[np.lexsort((depths[splits % count], splits // count))]
    owners, every_tree = splits // count, np.arange(len(forest.roots))
    pairs = 2 * np.arange(len(splits)) + owners + 1
    roots = 2 * np.searchsorted(owners, every_tree) + every_tree
    nodes = np.empty(2 * len(splits) + len(roots), INT64)
    nodes[roots] = forest.roots
    nodes[pairs], nodes[pairs + 1] = links[splits % count].T
    trees = np.repeat(every_tree, np.diff(roots, append=len(nodes)))
    children, by_key = np.arange(len(nodes)), np.argsort(splits)
    keys = (trees * count + nodes)[is_split[nodes]]
    children[is_split[nodes]] = pairs[by_key[np.searchsorted(splits[by_key], keys)]]
    return Layout(roots, nodes, trees, children)


def _depths(links: Array, is_split: Array) -> Array:
    """The length of the longest path to each node."""
    waiting = np.bincount(links[is_split].ravel(), minlength=len(links))
    depths, level, depth = np.zeros(len(links), INT64), np.flatnonzero(waiting == 0), 0
    while len(level):
        depths[level], depth = depth, depth + 1
        reached, arrivals = np.unique(links[level[is_split[level]]], return_counts=True)
        waiting[reached] -= arrivals
        level = reached[waiting[reached] == 0]
    if waiting.any():
        raise ModelError("the links of a tree form a loop.", FIX_CONVERT)
    return depths


def _reachable_splits(roots: Array, links: Array, is_split: Array) -> Array:
    """Each tree's splits as `tree * nodes + node`, once each, in breadth-first order."""
    count, levels = len(links), [np.empty(0, INT64)]
    level = np.arange(len(roots)) * count + roots
    while len(level := _distinct(level[is_split[level % count]])):
        levels.append(level)
        level = ((level - level % count)[:, None] + links[level % count]).ravel()
    return _distinct(np.concatenate(levels))


def _distinct(values: Array) -> Array:
    firsts: Array = np.sort(np.unique(values, return_index=True)[1])
    return values[firsts]
