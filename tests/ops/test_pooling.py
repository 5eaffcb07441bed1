"""Pooling over windows and whole images, and unpooling."""

import numpy as np
import pytest
from harness import normal
from tables import ints, node, table

from onnxjit.errors import ModelError, RunError

X = normal(2, 3, 9, 8)
UNEVEN = {"kernel_shape": [3, 4], "strides": [2, 3], "pads": [2, 0, 1, 1]}
CEILING = {**UNEVEN, "ceil_mode": 1, "opset": 19}
SAME = {"kernel_shape": [4, 3], "strides": [3, 2]}


@table(
    "case",
    {
        "max before ceil_mode": node("MaxPool", X, **UNEVEN, opset=7),
        "max, rounding up": node("MaxPool", X, **CEILING),
        "max, same lower": node("MaxPool", X, **SAME, auto_pad="SAME_LOWER"),
        "dilated indices": node("MaxPool", X, **CEILING, dilations=[2, 1], outputs=2),
        "indices by column": node("MaxPool", X, **UNEVEN, storage_order=1, outputs=2, opset=8),
        "average before ceil_mode": node("AveragePool", X, **UNEVEN, count_include_pad=1, opset=7),
        "average, rounding up": node("AveragePool", X, **CEILING),
        "average with pads, rounding up": node("AveragePool", X, **CEILING, count_include_pad=1),
        "dilated average": node("AveragePool", X, **CEILING, dilations=[2, 1]),
        "average, same upper": node("AveragePool", X, **SAME, auto_pad="SAME_UPPER"),
        "average with same pads": node(
            "AveragePool", X, **SAME, auto_pad="SAME_LOWER", count_include_pad=1, opset=19
        ),
        "cube norm": node("LpPool", X, **CEILING, p=3),
        "global max": node("GlobalMaxPool", X),
        "global average": node("GlobalAveragePool", X),
        "global norm": node("GlobalLpPool", X, p=1),
    },
)
def test_one_session_serves_all_image_sizes(case):
    sizes = (1, 17, 6, 37), (1, 1, 4, 4), (3, 2, 10, 5), (0, 3, 7, 6)
    case.check(*([normal(*shape)] for shape in sizes))


@table(
    "case",
    {
        "negative bytes beside padding": node("MaxPool", np.int8(-abs(X) * 30 - 1), **UNEVEN),
        "the first of equal bytes": node("MaxPool", np.uint8(X > 1), **UNEVEN, outputs=2),
        "float64": node("MaxPool", np.float64(X) / 3, **UNEVEN),
        "three axes": node(
            "MaxPool", normal(1, 2, 4, 5, 3), kernel_shape=[2, 3, 2], storage_order=1, outputs=2
        ),
        "unpooling": node(
            "MaxUnpool",
            normal(1, 2, 2),
            ints(0, 3, 6, 9).reshape(1, 2, 2),
            kernel_shape=[3],
            strides=[2],
        ),
    },
)
def test_agrees_with_onnxruntime(case):
    case.check(rtol=0, atol=0)


def test_a_float16_average_does_not_overflow():
    x = np.full((1, 1, 6), 60000, np.float16)
    node("AveragePool", x, kernel_shape=[4]).check(expected=[x[..., :3]], rtol=0)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@table(
    "kernel, error, message",
    {
        "negative": ([-1, 2], RunError, "needs sizes from 1"),
        "too large": ([12, 2], RunError, "smaller than the kernel"),
        "rank": ([2], ModelError, "has 1 spatial axes, but its input has 2"),
    },
)
def test_refuses_a_kernel(op_type, kernel, error, message):
    node(op_type, X, kernel_shape=kernel).refused(error, message)


def test_refuses_to_unpool_outside_the_output():
    case = node("MaxUnpool", normal(1, 1, 2), ints(0, 3)[None, None], kernel_shape=[2])
    case.refused(RunError, "index 3 is out of bounds for an axis of size 3")
