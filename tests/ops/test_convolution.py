"""Convolutions, plain, transposed and deformable, and Col2Im."""

import numpy as np
import pytest
from harness import normal
from tables import Fixed, ints, node, table

from onnxjit.errors import ModelError, RunError

X, W = normal(2, 4, 9, 8), normal(6, 4, 3, 2)
OTHER_IMAGES = [normal(1, 4, 7, 21)], [normal(3, 4, 5, 5)], [normal(0, 4, 6, 7)]


def conv(*kernel, op_type="Conv", x=X, **attributes):
    return node(op_type, x, Fixed(normal(*kernel)), **attributes)


def transposed(*kernel, **attributes):
    return conv(*kernel, op_type="ConvTranspose", **attributes)


@table(
    "case",
    {
        "uneven pads": conv(5, 4, 3, 2, pads=[2, 0, 1, 3], strides=[2, 3], opset=7),
        "pads wider than the kernel": conv(5, 4, 1, 1, pads=[2, 1, 0, 3], strides=[2, 1]),
        "same upper": conv(5, 4, 4, 3, auto_pad="SAME_UPPER", strides=[2, 3]),
        "same lower": conv(5, 4, 2, 4, auto_pad="SAME_LOWER", strides=[3, 1]),
        "valid": conv(5, 4, 3, 3, auto_pad="VALID", strides=[2, 2]),
        "dilated groups": conv(6, 2, 3, 2, group=2, dilations=[2, 3], pads=[1, 0, 0, 2]),
        "depthwise": conv(4, 1, 3, 5, group=4, strides=[2, 1], pads=[0, 2, 1, 2]),
        "depthwise, two filters each": conv(8, 1, 3, 3, group=4, auto_pad="SAME_UPPER"),
        "fed weights and bias": node("Conv", X, W, normal(6), pads=[1, 1, 1, 0]),
        "transposed, with output padding": transposed(
            4, 3, 3, 3, strides=[2, 3], pads=[1, 0, 0, 2], output_padding=[1, 2]
        ),
        "transposed, with gaps": transposed(4, 3, 2, 1, strides=[3, 2], opset=7),
        "transposed, dilated": transposed(
            4, 3, 3, 4, strides=[4, 3], dilations=[2, 2], pads=[3, 1, 0, 2]
        ),
        "transposed groups": transposed(4, 3, 4, 4, group=2, strides=[2, 2], pads=[1] * 4),
        "transposed depthwise": transposed(4, 1, 3, 2, group=4, strides=[2, 2]),
        "transposed, same upper": transposed(4, 2, 3, 4, strides=[2, 3], auto_pad="SAME_UPPER"),
        "transposed, same lower": transposed(4, 2, 3, 4, strides=[2, 3], auto_pad="SAME_LOWER"),
    },
)
def test_one_session_serves_all_image_sizes(case):
    case.check(*OTHER_IMAGES)


@table(
    "case",
    {
        "one axis": conv(3, 2, 5, x=normal(2, 2, 37), strides=[3], pads=[4, 1]),
        "three axes": conv(3, 2, 2, 3, 2, x=normal(1, 2, 4, 5, 6), pads=[1, 0, 1, 0, 2, 0]),
        "an output shape": transposed(4, 2, 3, 3, strides=[2, 2], output_shape=[18, 14]),
        "an output shape past the last input": transposed(
            4, 2, 3, 3, strides=[3, 2], output_shape=[29, 18]
        ),
        "transposed on three axes": node(
            "ConvTranspose",
            normal(1, 2, 3, 2, 4),
            normal(2, 3, 2, 3, 1),
            normal(3),
            strides=[2] * 3,
        ),
        "columns with uneven steps": node(
            "Col2Im",
            normal(2, 12, 12),
            ints(7, 8),
            ints(2, 3),
            strides=[2, 2],
            dilations=[3, 2],
            pads=[1, 0, 2, 1],
        ),
        "deformable groups": node(
            "DeformConv",
            X,
            Fixed(normal(6, 2, 3, 2)),
            normal(2, 24, 4, 7) * 3,
            normal(6),
            normal(2, 12, 4, 7),
            group=2,
            offset_group=2,
            strides=[2, 1],
            dilations=[1, 2],
            pads=[1, 0, 0, 1],
            opset=19,
        ),
    },
)
def test_agrees_with_onnxruntime(case):
    case.check()


@pytest.mark.parametrize("dtype, tolerance", [(np.float64, 1e-12), (np.float16, 1e-3)])
def test_other_floats_keep_their_precision(dtype, tolerance):
    x, taps = normal(41, dtype=dtype), normal(5, dtype=dtype)
    operands = x[None, None], Fixed(taps[None, None])
    for op_type, function in ("Conv", np.correlate), ("ConvTranspose", np.convolve):
        y = function(x.astype(float), taps.astype(float)).astype(dtype)
        node(op_type, *operands).check(expected=[y[None, None]], rtol=tolerance, atol=1e-12)


def test_same_padding_covers_a_dilated_kernel():
    x, taps = normal(11), normal(4)
    spread = np.insert(taps, [1, 1, 2, 2, 3, 3], 0)
    case = node("Conv", x[None, None], taps[None, None], dilations=[3], auto_pad="SAME_LOWER")
    case.check(expected=[np.correlate(np.pad(x, (5, 4)), spread)[None, None]])


def test_an_image_of_only_padding_gives_the_bias():
    bias = normal(6)
    case = node("Conv", normal(1, 4, 0, 2), Fixed(W), Fixed(bias), pads=[2, 0, 2, 0])
    case.check(expected=[np.broadcast_to(bias[:, None, None], (1, 6, 2, 1))])


@table(
    "case, error, message",
    {
        "channels": (conv(6, 3, 3, 3), RunError, "has 4 channels"),
        "groups": (conv(5, 2, 3, 3, group=2), RunError, "5 filters in 2 groups"),
        "no groups": (conv(6, 4, 3, 3, group=0), RunError, "in 0 groups"),
        "bias": (node("Conv", X, Fixed(W), normal(5)), RunError, "there are 6 channels"),
        "small input": (conv(1, 4, 12, 3), RunError, "smaller than the kernel"),
        "empty kernel": (conv(1, 4, 0, 3), RunError, "needs sizes from 1"),
        "kernel_shape": (conv(1, 4, 3, 3, kernel_shape=[5, 5]), RunError, "the kernel has shape"),
        "negative pads": (conv(1, 4, 3, 3, pads=[0, -1, 0, 0]), ModelError, "4 values from 0"),
        "huge dilation": (conv(1, 4, 5, 1, dilations=[2**62, 1]), ModelError, "2 values from 1"),
        "transposed rank": (transposed(4, 1, 3), ModelError, "has 1 spatial axes"),
        "transposed, empty kernel": (transposed(4, 1, 0, 3), RunError, "needs sizes from 1"),
        "output_shape": (transposed(4, 1, 3, 3, output_shape=[1, 9, 9]), ModelError, "needs 2"),
        "too much cut off": (transposed(4, 1, 1, 1, pads=[5] * 4), RunError, "would be -1"),
        "a count of blocks that wraps to 0": (
            node("Col2Im", normal(1, 1, 0), ints(2, 2), ints(1, 1), pads=[2**31 - 1] * 4),
            RunError,
            "blocks, which is too many",
        ),
        "blocks": (node("Col2Im", normal(1, 4, 5), ints(3, 3), ints(2, 2)), RunError, "but needs"),
    },
)
def test_refuses(case, error, message):
    case.refused(error, message)
