"""Arithmetic, logic and activations, at the edges of their domains."""

import numpy as np
import pytest
from harness import normal
from tables import Fixed, floats, ints, node, table

from onnxjit.errors import ModelError, ModelWarning, RunError

X = normal(3, 5)
SPECIAL = floats(-np.inf, -200, -1.5, -0.0, 0, 0.5, 2.5, 200, np.inf, np.nan)


@table(
    "case",
    {
        "clip by attributes": node("Clip", X, min=-0.5, max=0.25, opset=7),
        "clip from above only": node("Clip", X, None, np.float32(0.1)),
        "clip with crossed bounds": node("Clip", ints(-5, 0, 5), Fixed(3), Fixed(1)),
        "mean broadcasts": node("Mean", X, X, X, opset=8),
        "max broadcasts": node("Max", X, normal(5), normal(3, 1)),
        "truncated division": node("Div", ints(7, -7, 7, -7), ints(2, 2, -2, -2)),
        "floored remainder": node("Mod", ints(7, -7, 7, -7, 6), ints(2, 2, -2, -2, -3)),
        "unsigned remainder": node("Mod", np.uint8([200, 7]), np.uint8([9, 255])),
        "unsigned sign": node("Sign", np.uint8([0, 1, 255])),
        "round to even": node("Round", SPECIAL),
        "one infinity": node("IsInf", SPECIAL, detect_positive=0),
        "strings compare": node(
            "Equal", np.array(["a", "b"], object), Fixed("b", object), opset=19
        ),
        "slope per channel": node("PRelu", normal(2, 3, 4), normal(3, 1)),
        "flattened log-softmax": node("LogSoftmax", normal(2, 3, 4), opset=11),
        "flattened hardmax": node("Hardmax", normal(2, 3, 4), opset=11),
        "shrink": node("Shrink", X, bias=0.25, lambd=0.75, opset=9),
        "old selu": node("Selu", X, opset=7),
        "dropout at inference": node("Dropout", X, ratio=0.9, opset=7),
    },
)
def test_agrees_with_onnxruntime(case):
    case.check()


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 11])
def test_constant_powers(exponent):
    x = floats(-2.5, 0, 0.3, 1, 9, np.nan)
    with np.errstate(all="ignore"):
        expected = x[None] ** np.float32(exponent)
    node("Pow", x, Fixed([[exponent]], np.float32)).check(expected=[expected])


BIG = 2**53 + 1


@table(
    "case, expected",
    {
        "exact beyond float64": (
            node("Pow", ints(3, -7, BIG), ints(39, 21, 1)),
            ints(3**39, -(7**21), BIG),
        ),
        "exact constant power": (node("Pow", ints(3), Fixed(39.0)), ints(3**39)),
        "huge exponents": (
            node("Pow", ints(-1, -1, 0, 1), ints(64, BIG, 64, BIG)),
            ints(1, -1, 0, 1),
        ),
        "negative exponents": (
            node("Pow", ints(2, 1, -1, -1), ints(-1, -5, -3, -2)),
            ints(0, 1, -1, 1),
        ),
        "integer root": (node("Pow", np.int32([16, 17]), floats(0.5)), np.int32([4, 4])),
        "integer exponent": (node("Pow", floats(-2, 4), np.uint8([3, 0])), floats(-8, 1)),
        "exact int64 division": (node("Div", ints(BIG * 3), ints(3)), ints(BIG)),
        "nothing divided by zero": (node("Div", ints(), ints(0)), ints()),
        "shifts out of range": (
            node("BitShift", np.int8([-8, 8, -8]), np.int8([9, 8, -1]), direction="RIGHT"),
            np.int8([-1, 0, -1]),
        ),
        "softplus": (
            node("Softplus", floats(-np.inf, -30, 200, np.inf)),
            floats(0, np.exp(-30), 200, np.inf),
        ),
        "sigmoid": (node("Sigmoid", floats(-np.inf, 0, 200, np.nan)), floats(0, 0.5, 1, np.nan)),
        "elu near zero": (node("Elu", floats(-1e-10, 200)), floats(-1e-10, 200)),
        "sign of NaN": (node("Sign", floats(np.nan, -np.inf)), floats(np.nan, -1)),
        "clip keeps NaN": (
            node("Clip", floats(np.nan, 3), np.float32(0), np.float32(1)),
            floats(np.nan, 1),
        ),
        "half mean": (node("Mean", *[np.float16([60000])] * 2), np.float16([60000])),
        "masked log-softmax": (
            node("LogSoftmax", floats(0, -np.inf, 0)),
            floats(-np.log(2), -np.inf, -np.log(2)),
        ),
    },
)
def test_edge_values(case, expected):
    case.check(expected=[expected], atol=0)


def test_sizes_of_one_broadcast_after_equal_sizes_ran():
    node("Sub", X, X).check([normal(3, 1), normal(1, 5)], [normal(0, 5), normal(1, 1)])


def test_an_integer_beside_a_float_takes_its_type():
    with pytest.warns(ModelWarning, match="int64 and float32"):
        node("Div", ints(1, 3), floats(2, 0)).check(expected=[floats(0.5, np.inf)])


@table(
    "case, error, message",
    {
        "division by zero": (node("Div", ints(1, 2), ints(1, 0)), RunError, "by zero"),
        "remainder of zero": (node("Mod", np.uint8([1]), np.uint8([0])), RunError, "by zero"),
        "shapes": (node("Add", X, normal(4)), RunError, r"cannot broadcast \[3, 5\] with \[4\]"),
        "types": (node("Add", X, X.astype(float)), ModelError, "float32 and float64"),
        "direction": (node("BitShift", ints(1), ints(1), direction="UP"), ModelError, "'LEFT'"),
    },
)
def test_refusals(case, error, message):
    case.refused(error, message)
