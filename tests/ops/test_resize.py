"""Resize and Upsample."""

import numpy as np
import pytest
from harness import normal, oracle
from tables import Fixed, floats, ints, node, table

from onnxjit.errors import ModelError, RunError

X = normal(2, 3, 7, 10)
NOTHING = Fixed(floats())
OTHER_IMAGES = [normal(1, 2, 5, 37)], [normal(1, 1, 3, 4)]


def scaled(*scales, x=X, transform="half_pixel", opset=19, **attributes):
    given = Fixed(floats(1, 1, *scales))
    attributes["coordinate_transformation_mode"] = transform
    return node("Resize", x, NOTHING, given, opset=opset, **attributes)


def sized(*sizes, x=X, roi=None, transform="half_pixel", **attributes):
    attributes["coordinate_transformation_mode"] = transform
    return node("Resize", x, roi, None, Fixed(sizes), axes=[2, 3], **attributes)


@table(
    "case",
    {
        "upsample 7": node("Upsample", X, scales=[1.0, 1.0, 2.0, 1.5], opset=7),
        "upsample 9": node("Upsample", X, Fixed(floats(1, 1, 2.5, 2)), mode="linear", opset=9),
        "resize 10, nearest": node("Resize", X, Fixed(floats(1, 1, 0.75, 1.75)), opset=10),
        "resize 10, linear": node("Resize", X, floats(1, 1, 0.5, 3), mode="linear", opset=10),
        "resize 11": scaled(1.5, 0.5, transform="tf_half_pixel_for_nn", opset=11),
        "repeating": scaled(2, 3),
        "rounding up does not repeat": scaled(2, 3, transform="asymmetric", nearest_mode="ceil"),
        "rounding down does not repeat": scaled(2, 4, nearest_mode="floor"),
        "ties go up": scaled(0.5, 0.25, nearest_mode="round_prefer_ceil"),
        "inexact scales": scaled(0.6, 1.7, mode="linear"),
        "symmetric": scaled(0.7, 2.3, mode="linear", transform="half_pixel_symmetric"),
        "corners": sized(1, 13, mode="linear", transform="align_corners"),
        "one row": sized(1, 6, mode="linear", transform="pytorch_half_pixel"),
        "cubic": sized(11, 6, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
        "antialias": sized(2, 9, mode="linear", antialias=1),
        "cubic antialias": sized(2, 3, mode="cubic", antialias=1, exclude_outside=1),
        "fitting inside": sized(9, 9, mode="linear", keep_aspect_ratio_policy="not_larger"),
        "cropping": sized(
            4,
            6,
            roi=floats(0.25, -0.3, 1.2, 0.8),
            mode="linear",
            transform="tf_crop_and_resize",
            extrapolation_value=7.0,
        ),
    },
)
def test_one_session_serves_all_image_sizes(case):
    case.check(*OTHER_IMAGES)


def test_scales_change_between_runs():
    case = node("Resize", X, None, floats(1, 1, 2, 0.5))
    case.check([X, floats(1, 1, 0.3, 1.25)], [X, floats(2, 1, 1, 3)])


def test_sizes_change_between_runs():
    case = node("Resize", X, None, None, ints(2, 3, 5, 21), mode="linear", opset=13)

    def expected(x0, x3):
        # onnxruntime refuses sizes whose own length is symbolic.
        return oracle(*node("Resize", x0, None, None, Fixed(x3), mode="linear").build())

    case.check([X, ints(2, 3, 7, 1)], [X[:1], ints(1, 3, 1, 4)], expected=expected)


def test_an_empty_tensor_stands_for_a_missing_input():
    expected = [X.repeat(2, 2).repeat(2, 3)]
    case = node("Resize", X, NOTHING, floats(1, 1, 2, 2), ints(), opset=11)
    case.check([X, floats(), ints(2, 3, 14, 20)], expected=expected)


def test_a_fed_scale_of_one_moves_nothing():
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "ceil"}
    node("Resize", X, floats(), floats(1, 1, 1, 2), **attributes, opset=11).check()


def test_an_empty_batch():
    sized(3, 4, x=X[:0], mode="linear").check(expected=[normal(0, 3, 3, 4)])


@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.uint8, np.int32])
def test_interpolates_other_types(dtype):
    x = np.array([0, 200, 40], dtype).reshape(1, 1, 1, 3)
    y = np.array([0, 50, 150, 160, 80, 40], dtype).reshape(1, 1, 1, 6)
    scaled(1, 2, x=x, mode="linear").check(expected=[y], rtol=0, atol=0)


def test_cubic_overshoot_saturates():
    x = np.uint8([0, 0, 255, 255]).reshape(1, 1, 1, 4)
    y = np.uint8([0, 0, 0, 128, 255, 255, 255, 255]).reshape(1, 1, 1, 8)
    scaled(1, 2, x=x, mode="cubic", transform="asymmetric").check(expected=[y])


@table(
    "case, error, message",
    {
        "negative scale": (scaled(-1, 2), RunError, "scale of axis 2 is out of range"),
        "fed NaN": (node("Resize", X, None, floats(1, 1, 2, np.nan)), RunError, "axis 3"),
        "too few scales": (node("Resize", X, None, floats(2, 2)), RunError, "the scales has shape"),
        "negative size": (node("Resize", X, None, None, ints(2, 3, -4, 4)), RunError, "be -4"),
        "from nothing": (sized(2, 2, x=X[:, :, :0]), RunError, "from 0 elements to 2"),
        "both": (node("Resize", X, None, floats(1, 1, 1, 1), ints(*X.shape)), RunError, "both"),
        "short roi": (
            sized(2, 2, roi=floats(0, 1), transform="tf_crop_and_resize"),
            RunError,
            "the roi has shape",
        ),
        "mode": (scaled(2, 2, mode="area"), ModelError, "mode is 'area'"),
    },
)
def test_refuses(case, error, message):
    case.refused(error, message)


@pytest.mark.parametrize("rounding, place", [("round_prefer_floor", 5), ("round_prefer_ceil", 6)])
def test_the_symmetric_centre_is_an_exact_tie(rounding, place):
    options = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": rounding}
    case = node("Resize", np.arange(12), None, floats(0.1), opset=19, **options)
    case.check([np.arange(12), floats(0.15)], expected=[ints(place)])
