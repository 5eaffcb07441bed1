"""Reductions, running totals, rankings and losses."""

import numpy as np
import pytest
from harness import normal
from tables import Fixed, floats, ints, node, table

from onnxjit.errors import RunError

X = normal(2, 3, 4)
LABELS = np.array([[0, 2, -100, 1], [1, 1, 0, -100]])


@pytest.mark.parametrize(
    "name", ["Sum", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"]
)
def test_one_session_reduces_all_sizes(name):
    case = node(f"Reduce{name}", X, Fixed([-1, 0]), keepdims=0)
    case.check([normal(1, 1, 1)], [normal(0, 2, 3)], [normal(3, 2, 37)])


@table(
    "case",
    {
        "integer mean": node("ReduceMean", np.int32([[1, 2], [-3, -4]]), axes=[1], opset=11),
        "integer norm": node("ReduceL2", ints(3, 4, 1)),
        "booleans": node("ReduceMin", X > -1, Fixed([1]), opset=20),
        "a scalar": node("ReduceSum", np.float32(3)),
        "last of equals": node("ArgMin", ints(1, 0, 4, 0), select_last_index=1, keepdims=0),
        "exclusive from the back": node("CumSum", X, Fixed(1), exclusive=1, reverse=1),
        "k as an attribute": node("TopK", X, k=2, axis=1, outputs=2, opset=9),
        "ties keep their order": node(
            "TopK", ints(2, 1, 2, 1, 0), Fixed([3]), largest=0, outputs=2
        ),
        "weighted loss": node(
            "SoftmaxCrossEntropyLoss", X, LABELS, floats(1, 2, 3), ignore_index=-100, outputs=2
        ),
        "loss of each": node(
            "NegativeLogLikelihoodLoss", X, LABELS, ignore_index=-100, reduction="none"
        ),
    },
)
def test_agrees_with_onnxruntime(case):
    case.check()


@table(
    "case, expected",
    {
        "axes attribute at a late opset": (node("ReduceSum", X, axes=[1]), X.sum(1, keepdims=True)),
        "no axes still squares": (node("ReduceSumSquare", X, noop_with_empty_axes=1), X * X),
        "half floats add up widely": (
            node("ReduceL2", np.float16([3000, 4000])),
            np.float16([5000]),
        ),
        "NaN wins": (node("ReduceMax", floats(1, np.nan, 2)), floats(np.nan)),
        "infinite peaks": (
            node(
                "ReduceLogSumExp",
                floats([np.inf, 1], [-np.inf, -np.inf], [900, 900]),
                Fixed([1]),
                keepdims=0,
            ),
            floats(np.inf, -np.inf, 900 + np.log(2)),
        ),
        "prefixes before a late peak": (
            node("LogCumSumExp", floats(-900, -900, 900), opset=29),
            floats(-900, -900 + np.log(2), 900),
        ),
        "exclusive product": (
            node("CumProd", ints(2, 0, 5), Fixed(0), exclusive=1, opset=26),
            ints(1, 2, 0),
        ),
    },
)
def test_edge_values(case, expected):
    case.check(expected=[expected])


def test_k_may_change_between_runs():
    node("TopK", X, ints(1), outputs=2).check([X, ints(4)], [normal(1, 2, 50), ints(7)])


@table(
    "case, message",
    {
        "too many": (node("TopK", X, ints(5), outputs=2), "first 5 of 4"),
        "empty axis": (node("ArgMax", normal(0, 2)), r"axis 0 of \[0, 2\] is empty"),
        "label": (
            node("NegativeLogLikelihoodLoss", normal(1, 3), ints(3)),
            "index 3 is out of bounds",
        ),
    },
)
def test_refusals(case, message):
    case.refused(RunError, message)
