"""Sampling, regions of interest, boxes, and rearranging and decoding images."""

import sys

import numpy as np
import pytest
from harness import check, normal, parse
from tables import Fixed, floats, ints, node, table

from onnxjit.errors import ModelError, RunError, UnsupportedError

X = normal(2, 3, 7, 10)
GRID = normal(2, 4, 5, 2)
BOXES = np.float32([[1, 0.5, 8.2, 6], [-3, -2, 4, 3.3], [7, 5, 15, 12], [2, 2, 2.2, 2.1]])
IMAGES = ints(1, 0, 0, 1)
ROIS = np.float32(np.column_stack([IMAGES, BOXES]))


@pytest.mark.parametrize(
    "mode, padding, corners",
    [
        ("bilinear", "zeros", 0),
        ("bilinear", "reflection", 1),
        ("nearest", "border", 1),
        ("nearest", "reflection", 0),
        ("bicubic", "zeros", 1),
        ("bicubic", "reflection", 0),
    ],
)
def test_grids_sample_all_image_sizes(mode, padding, corners):
    case = node("GridSample", X, GRID, mode=mode, padding_mode=padding, align_corners=corners)
    case.check([normal(1, 2, 2, 3), normal(1, 3, 19, 2) * 2], [X[:0], GRID[:0]])


def test_wild_coordinates_read_only_padding():
    grid = floats(1e30, 0, -np.inf, 0, 0, np.inf, 3e9, -3e9).reshape(1, 1, 4, 2)
    zeros = np.zeros((1, 3, 1, 4), np.float32)
    node("GridSample", X[:1], grid).check([X[:1, :, :0], np.zeros_like(grid)], expected=[zeros])


@table(
    "case",
    {
        "opset 10": node("RoiAlign", X, BOXES, IMAGES, output_height=2, output_width=3, opset=10),
        "scaled": node("RoiAlign", X, BOXES, IMAGES, spatial_scale=0.5, sampling_ratio=3),
        "largest": node("RoiAlign", X, BOXES, IMAGES, mode="max", output_width=2),
    },
)
def test_aligns_any_number_of_regions(case):
    case.check([normal(2, 17, 4, 3), BOXES[:1], IMAGES[:1]], [X, BOXES[:0], IMAGES[:0]])


@table(
    "case, later",
    {
        "region maxima": (node("MaxRoiPool", X, ROIS, pooled_shape=[2, 3]), [X[..., :5], ROIS[1:]]),
        "affine grid": (
            node("AffineGrid", normal(2, 2, 3), ints(2, 1, 3, 5), opset=20),
            [normal(1, 2, 3), ints(1, 1, 19, 2)],
        ),
        "depth to space": (
            node("DepthToSpace", normal(1, 18, 2, 3), blocksize=3, mode="CRD", opset=11),
            [normal(2, 9, 1, 5)],
        ),
        "space to depth": (
            node("SpaceToDepth", normal(1, 2, 6, 9), blocksize=3, opset=7),
            [normal(2, 1, 3, 3)],
        ),
        "crop and pad": (node("CenterCropPad", X, ints(4, 13), axes=[2, -1]), [X, ints(10, 5)]),
        "suppression": (
            node(
                "NonMaxSuppression",
                abs(normal(2, 30, 4)),
                normal(2, 3, 30),
                Fixed([5]),
                Fixed(floats(0.1)),
                Fixed(floats(0.2)),
                opset=10,
            ),
            [normal(1, 0, 4), normal(1, 2, 0)],
        ),
    },
)
def test_sizes_change_between_runs(case, later):
    case.check(later)


def test_a_broken_file_decodes_to_an_empty_image():
    case = node("ImageDecoder", np.frombuffer(b"P6 2 1 255 abcdef", np.uint8), opset=20)
    pixels = np.frombuffer(b"abcdef", np.uint8).reshape(1, 2, 3)
    case.check([np.uint8([1, 2])], expected=lambda x0: [pixels if len(x0) > 2 else pixels[:0, :0]])


def test_says_how_to_get_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    node("ImageDecoder", np.uint8([1]), opset=20).refused(UnsupportedError, "pip install pillow")


@table(
    "case, error, message",
    {
        "grid": (node("GridSample", X, GRID[..., :1]), RunError, "the grid has shape"),
        "theta": (
            node("AffineGrid", normal(2, 2, 2), ints(2, 1, 3, 5), opset=20),
            RunError,
            "theta has shape",
        ),
        "image index": (node("RoiAlign", X, BOXES, IMAGES * 2), RunError, "index 2 is out of"),
        "short boxes": (node("RoiAlign", X, BOXES[:, :3], IMAGES), RunError, "the rois has shape"),
        "endless box": (node("RoiAlign", X, BOXES * np.inf, IMAGES), RunError, "not finite"),
        "aligning rank 3": (node("RoiAlign", X[0], BOXES, IMAGES), ModelError, "needs rank 4"),
        "pooling rank 3": (
            node("MaxRoiPool", X[0], ROIS, pooled_shape=[1, 1]),
            ModelError,
            "rank 4",
        ),
        "blocks": (node("SpaceToDepth", X, blocksize=2), RunError, "its height is 7"),
    },
)
def test_refuses(case, error, message):
    case.refused(error, message)


def test_suppression_keeps_nothing_of_a_batch_that_is_always_empty():
    text = "g (float[0, 30, 4] b, float[0, 3, 30] s) => (y) { y = NonMaxSuppression(b, s, most) }"
    feeds = {"b": normal(0, 30, 4), "s": normal(0, 3, 30)}
    check(parse(text, most=[5]), feeds, expected=[np.empty((0, 3), np.int64)])
