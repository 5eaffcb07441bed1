"""Casts, against ml_dtypes on every value of the narrow types and every tie between two."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from tables import floats, ints, node, table

from onnxjit.errors import ModelError, RunError

NARROW_FLOATS = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
    ml_dtypes.float6_e2m3fn,
    ml_dtypes.float6_e3m2fn,
    ml_dtypes.float4_e2m1fn,
]
NARROW_INTEGERS = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
E8M0 = ml_dtypes.float8_e8m0fnu


def cast(x, dtype, op_type="Cast", **attributes):
    to = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return node(op_type, x, to=to, opset=28, **attributes)


def every_value(dtype):
    describe = ml_dtypes.iinfo if dtype in NARROW_INTEGERS else ml_dtypes.finfo
    return np.arange(2 ** describe(dtype).bits, dtype=np.uint8).view(dtype)


def strings(*texts):
    return np.array(texts, object)


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, E8M0, *NARROW_INTEGERS])
def test_every_narrow_value_is_decoded(dtype):
    x = every_value(dtype)
    cast(x, np.float32).check(expected=[x.astype(np.float32)], rtol=0, atol=0)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", NARROW_FLOATS)
def test_floats_round_to_the_nearest_even(dtype, saturate):
    values = every_value(dtype).astype(np.float32)
    grid = np.unique(values[np.isfinite(values)])
    beyond = grid[-1] + (grid[-1] - grid[-2]) / 2
    ties = np.append((grid[1:] + grid[:-1]) / 2, [beyond, -beyond])
    extremes = floats(np.inf, -np.inf, 3e38, 1e-42, -1e-42)
    x = np.concatenate([values, ties, *(np.nextafter(ties, end) for end in extremes[:2]), extremes])
    expected = (x.clip(grid[0], grid[-1]) if saturate else x).astype(dtype)
    cast(x, dtype, saturate=saturate).check(expected=[expected], rtol=0, atol=0)


POWERS = floats(1, 1.25, 1.5, 2.0**-127, 0, 3e38, np.inf, np.nan)
LEAST, MOST = 2.0**-127, 2.0**127


@table(
    "case, expected",
    {
        "up": (cast(POWERS, E8M0), [1, 2, 2, LEAST, LEAST, MOST, MOST, np.nan]),
        "down": (
            cast(POWERS, E8M0, round_mode="down"),
            [1, 1, 1, LEAST, LEAST, MOST, MOST, np.nan],
        ),
        "nearest": (
            cast(POWERS, E8M0, round_mode="nearest", saturate=0),
            [1, 1, 2, LEAST, *[np.nan] * 4],
        ),
    },
)
def test_powers_of_two(case, expected):
    case.check(expected=[np.array(expected).astype(E8M0)], rtol=0, atol=0)


@table(
    "x, expected",
    {
        "float64 is rounded once": (
            np.array([1.0625 + 1e-12]),
            np.array([1.125], ml_dtypes.float8_e4m3fn),
        ),
        "narrow to narrow": (
            np.array([-7, 5], ml_dtypes.int4),
            np.array([-6, 4], ml_dtypes.float4_e2m1fn),
        ),
        "narrow integers wrap": (ints(-9, 7, 24), np.array([7, 7, -8], ml_dtypes.int4)),
        "integers wrap": (np.int16([200, -129]), np.int8([-56, 127])),
        "floats truncate": (floats(-2.9, 2.9), ints(-2, 2)),
        "NaN is true": (floats(np.nan, -0.0, 0.1), np.array([True, False, True])),
        "float to text": (floats(0.1, 2, -np.inf, np.nan), strings("0.1", "2", "-INF", "NaN")),
        "integer to text": (ints(2**62 + 1), strings(str(2**62 + 1))),
        "text to float": (strings("1e-5", "+inf", "NaN"), floats(1e-5, np.inf, np.nan)),
        "text to integer": (strings(str(-(2**62) - 1), "100.5"), ints(-(2**62) - 1, 100)),
        "text to bool": (strings("0", "0.5"), np.array([False, True])),
    },
)
def test_conversions(x, expected):
    cast(x, expected.dtype).check(expected=[expected], rtol=0, atol=0)


@table(
    "case, error, message",
    {
        "too many digits": (cast(strings("1" * 30), np.int64), RunError, "as int64"),
        "beyond a byte": (cast(strings("256"), np.uint8), RunError, "cannot read '256' as uint8"),
        "words": (cast(strings("seven"), np.float32), RunError, "cannot read 'seven'"),
        "round mode": (cast(POWERS, E8M0, round_mode="odd"), ModelError, "round_mode is 'odd'"),
        "widths": (cast(np.int8([1]), ml_dtypes.int4, "BitCast"), ModelError, "8 bits, but int4 4"),
    },
)
def test_refusals(case, error, message):
    case.refused(error, message)
