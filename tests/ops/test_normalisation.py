"""Normalisations."""

import numpy as np
import pytest
from harness import normal
from tables import Fixed, node, table

from onnxjit.errors import ModelError, RunError

X = normal(2, 6, 5, 3)
SCALE, BIAS, MEAN = (Fixed(normal(6, seed=seed)) for seed in range(3))
VARIANCE = Fixed(abs(normal(6, seed=3)))


def standardised(x, axes):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(
        x.var(axes, keepdims=True) + np.float32(1e-5)
    )


@table(
    "case",
    {
        "batch": node("BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE, epsilon=0.1, opset=7),
        "batch, training": node(
            "BatchNormalization", X, SCALE, BIAS, MEAN, VARIANCE, training_mode=1, outputs=3
        ),
        "instance": node("InstanceNormalization", X, SCALE, BIAS, opset=7),
        "group": node("GroupNormalization", X, SCALE, BIAS, num_groups=2, opset=21),
        "unit length": node("LpNormalization", X, axis=1),
        "mean and variance": node("MeanVarianceNormalization", X, axes=[1, 3]),
        "local response": node("LRN", X, size=5, alpha=0.5),
        "local response, wide": node("LRN", X, size=9, alpha=0.5, beta=0.6, bias=2.0),
    },
)
def test_one_session_serves_all_image_sizes(case):
    case.check([normal(1, 6, 7, 37)], [normal(3, 6, 4, 1)])


@table(
    "case",
    {
        "statistics for each position": node(
            "BatchNormalization", X, *abs(normal(4, 6, 5, 3)), spatial=0, opset=7
        ),
        "a matrix": node("BatchNormalization", normal(5, 6), SCALE, BIAS, MEAN, VARIANCE),
        "layer statistics": node("LayerNormalization", X, normal(5, 3), axis=2, outputs=3),
        "root mean square": node("RMSNormalization", X, normal(6, 5, 3), axis=-3, opset=23),
        "a row of zeros": node("LpNormalization", np.float32([[0, 0], [1, -3]]), p=1),
    },
)
def test_agrees_with_onnxruntime(case):
    case.check()


@pytest.mark.parametrize(
    "dtype, offset, tolerance", [(np.float16, 300, 1e-3), (np.float64, 1e6, 1e-8)]
)
def test_a_large_mean_costs_no_precision(dtype, offset, tolerance):
    case = node("LayerNormalization", normal(3, 67, dtype=dtype) + offset, Fixed([1] * 67, dtype))
    case.check(
        [np.empty((0, 67), dtype)],
        expected=lambda x0: [standardised(x0, -1).astype(dtype)],
        rtol=tolerance,
        atol=tolerance,
    )


def test_each_group_has_one_scale_before_opset_21():
    scale, bias = normal(2, 3)
    y = standardised(X.reshape(2, 3, -1), -1) * scale[:, None] + bias[:, None]
    case = node("GroupNormalization", X, scale, bias, num_groups=3, opset=18)
    case.check(expected=[np.float32(y).reshape(X.shape)])


def test_an_even_local_response_reaches_further_up():
    squares = np.stack([(X[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(6)], 1)
    node("LRN", X, size=4, alpha=2.0).check(expected=[X / (1 + squares / 2) ** 0.75])


@table(
    "case, error, message",
    {
        "channels": (node("InstanceNormalization", X, normal(5), BIAS), RunError, "6 channels"),
        "groups": (
            node("GroupNormalization", X, SCALE, BIAS, num_groups=4, opset=21),
            RunError,
            "6 channels do not divide into 4 groups",
        ),
        "scale": (node("LayerNormalization", X, normal(4)), RunError, "cannot broadcast"),
        "size": (node("LRN", X, size=0), ModelError, "size is 0"),
    },
)
def test_refuses(case, error, message):
    case.refused(error, message)
