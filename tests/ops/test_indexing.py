"""Operators that read, write, pad or make tensors by position."""

import numpy as np
import pytest
from harness import check, normal, one_node
from tables import Fixed, floats, ints, node, table

from onnxjit.errors import ModelError, RunError

X = normal(3, 4)
WORDS = np.array([["b", ""], ["a", "c"], ["b", ""]], object)
TOP = np.iinfo(np.int64).max


@table(
    "case, later",
    {
        "last row": (node("Gather", X, Fixed(-1)), [[normal(1, 2)]]),
        "rows": (node("Gather", X, np.int32([[0, -3]])), [[X, np.zeros((0, 2), np.int32)]]),
        "strings": (node("Gather", WORDS, ints(1, 1), axis=1), []),
        "fewer elements": (node("GatherElements", X, ints([3, -1], [0, 2]), axis=1), []),
        "batched slices": (
            node("GatherND", normal(2, 3, 4), ints([[2]], [[-1]]), batch_dims=1),
            [],
        ),
        "non-zero": (node("NonZero", X > 0), [[X > 9], [normal(0, 2) > 0], [normal(9, 31) > 0]]),
        "short condition": (
            node("Compress", X, np.array([False, True]), axis=1),
            [[X, [False] * 4]],
        ),
        "one-hot": (
            node("OneHot", ints(0, -1, 7), np.int64(3), floats(2, 5), axis=0),
            [[ints(4), 6]],
        ),
        "reversal": (node("ReverseSequence", X, ints(3, 0, 1, 2)), [[normal(1, 1), ints(1)]]),
        "repeated places": (
            node("ScatterElements", X, ints([1, 1, -3]), normal(1, 3), axis=1, reduction="add"),
            [],
        ),
        "slices": (
            node("ScatterND", X, ints([-1], [0]), normal(2, 4)),
            [[X, np.zeros((0, 1), int), normal(0, 4)]],
        ),
        "flags": (node("ScatterND", X > 0, ints([1], [1]), normal(2, 4) > 0, reduction="add"), []),
        "unique rows": (
            node("Unique", ints([2, 1], [0, 5], [2, 1]), axis=0, sorted=0, outputs=4),
            [],
        ),
        "unique in order of arrival": (
            node("Unique", ints(5, -2, 5, 9, -2, 5), sorted=0, outputs=4),
            [[ints(7)], [ints()], [np.random.default_rng(0).integers(0, 90, 700)]],
        ),
        "unique floats": (
            node("Unique", floats(2, -np.inf, 2, 0.5, np.inf), outputs=4),
            [[normal(300).round(1) + 0]],
        ),
        "unique strings": (node("Unique", WORDS, outputs=4), [[WORDS[:0]]]),
        "tile": (node("Tile", X, ints(2, 3)), [[X, ints(0, 1)], [normal(1, 2), ints(1, 1)]]),
        "triangle": (node("Trilu", X, np.int64(-1), upper=0), [[normal(5, 2), TOP // 2]]),
        "eye": (node("EyeLike", X, k=-1, dtype=6), [[normal(5, 1)]]),
        "pad by attributes": (
            node("Pad", X, pads=[1, -1, 0, 2], value=7.0, opset=7),
            [[normal(0, 1)]],
        ),
        "pad one axis": (
            node("Pad", X, ints(1, 2), np.float32(5), Fixed([-1])),
            [[X, ints(-2, 0)]],
        ),
        "integer range": (
            node("Range", *np.int32([9, 0, -4])),
            [np.int32([0, 0, 1]), np.int32([-3, 70, 2])],
        ),
        "float range": (node("Range", *floats(0, 1, 0.3)), [floats(1, 0, 1), floats(2, -2, -0.5)]),
        "filled": (node("ConstantOfShape", ints(2, 3)), [[ints(0, 1)]]),
        "listed floats": (node("Constant", value_floats=[1.5, 2.0]), []),
        "one string": (node("Constant", value_string="é"), []),
    },
)
def test_agrees_with_onnxruntime_as_sizes_change(case, later):
    case.check(*later)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_from_the_data_may_be_wider_than_it(mode):
    def expected(x0, x1):
        widths = x1.reshape(2, 2).T
        kept = tuple(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x0.shape, widths))
        return [np.pad(x0[kept], widths.clip(0), mode)]

    later = [X, ints(-1, 2, 1, -1)], [X, ints(9, 0, 4, 11)], [normal(1, 2), ints(2, 3, 1, 3)]
    node("Pad", X, ints(1, 2, 2, 0), mode=mode, opset=19).check(*later, expected=expected)


@table(
    "case, expected",
    {
        "strings are padded with empty ones": (
            node("Pad", WORDS[0], Fixed([1, 0])),
            np.array(["", "b", ""], object),
        ),
        "a scalar has no coordinates": (node("NonZero", np.float32(2)), np.zeros((0, 1), np.int64)),
        "integer means round down without overflow": (
            node(
                "ScatterElements",
                ints(TOP, -1, 9),
                ints(0, 0, 1),
                ints(TOP, TOP - 1, -2),
                reduction="mean",
                opset=29,
            ),
            ints(TOP - 1, -2, 9),
        ),
        "an empty index means the whole tensor": (
            node("ScatterND", X, np.zeros((2, 0), int), np.stack([X, X]), reduction="add"),
            3 * X,
        ),
        "a circular cache wraps": (
            node(
                "TensorScatter",
                floats([1, 2, 3]),
                floats([8, 9]),
                ints(5),
                axis=1,
                mode="circular",
                opset=24,
            ),
            floats([9, 2, 8]),
        ),
    },
)
def test_edge_values(case, expected):
    case.check(expected=[expected])


@table(
    "case, error, message",
    {
        "index above": (
            node("Gather", X, ints(0, 3)),
            RunError,
            "index 3 is out of bounds .* size 3",
        ),
        "index below": (node("Gather", X, Fixed(-4)), RunError, "index -4 is out of bounds"),
        "index into nothing": (node("Gather", normal(0, 2), Fixed(0)), RunError, "size 0"),
        "wide indices": (node("GatherElements", X, np.zeros((1, 5), int)), RunError, "do not fit"),
        "deep indices": (node("GatherND", X, ints(0, 0, 0)), ModelError, "cannot index"),
        "write outside": (node("ScatterND", X, ints([0, 4]), floats(1)), RunError, "index 4"),
        "updates": (node("ScatterND", X, ints([0]), normal(1, 3)), RunError, r"needs \[1, 4\]"),
        "full cache": (
            node("TensorScatter", X, normal(3, 2), ints(0, 3, 0), axis=1, opset=24),
            RunError,
            "from 0 to 2, but one is 3",
        ),
        "long sequence": (node("ReverseSequence", X, ints(4, 0, 0, 0)), RunError, "one is 4"),
        "nothing to reflect": (
            node("Pad", normal(0), Fixed([1, 1]), mode="reflect"),
            RunError,
            "nothing to copy",
        ),
        "cropped away": (node("Pad", normal(2), ints(-3, 0)), RunError, "would be -1"),
        "negative size": (node("ConstantOfShape", ints(-2)), RunError, "would be -2"),
        "no step": (node("Range", *ints(0, 5, 0)), RunError, "step is 0"),
        "endless range": (node("Range", *floats(0, np.inf, 1)), RunError, "not a finite number"),
    },
)
def test_refusals(case, error, message):
    case.refused(error, message)


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.bool_, np.uint64])
def test_unique_agrees_with_numpy_on_nan_and_signed_zero(dtype):
    values = [np.nan, -0.0, 3, np.nan, 0.0, 3] if np.dtype(dtype).kind == "f" else [1, 0, 1, 1]
    x = np.array(values, dtype)
    check(*one_node("Unique", {"x": x}, outputs=4), expected=list(np.unique(x, True, True, True)))
