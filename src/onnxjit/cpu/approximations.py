"""Vectorised float32 functions, each within a few units in the last place. NaN passes through."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.native.function import Variable
from onnxjit.native.values import F32, F64, I32, I64, U32, Value, intrinsic, multiply_add

LOWEST_POWER = -88.0
"""From here down, `exp_below_zero` is exactly 0."""

_LN2_HIGH = 0.693359375
"""ln 2 cut to a few bits, so that its product with an exponent is exact."""
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = round(math.pi * 2**30) / 2**30
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)


def _interpolant(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> list[float]:
    """A polynomial through Chebyshev points, which is nearly the best one. Constant term first."""
    angles = (np.arange(degree + 1) + 0.5) * math.pi / (degree + 1)
    points = (low + high) / 2 + (high - low) / 2 * np.cos(angles)
    return list(np.linalg.solve(np.vander(points, increasing=True), list(map(function, points))))


_EXP = _interpolant(lambda r: 2 * (math.expm1(r) - r) / r**2, -0.3466, 0.3467, 4)
_EXP2 = _interpolant(lambda r: math.expm1(r * math.log(2)) / r, -0.5, 0.5001, 4)
_LOG = _interpolant(lambda m: (math.log1p(m) - m) / m**2, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8)
_ATAN = _interpolant(lambda t: (math.atan(t**0.5) / t**0.5 - 1) / t, 0, 1, 8)
_SIN = _interpolant(lambda t: (math.sin(t**0.5) / t**0.5 - 1) / t, 0, (math.pi / 2) ** 2, 4)

# f(x) = x * P(x²) / Q(x²) up to the limit, beyond which it rounds to 1. These are minimax fits.
_ERF = (
    3.92,
    (1.12837915, 0.190406593, 0.0527487573, 0.00376562743, 0.000284883733, 2.05009562e-06),
    (1.0, 0.50207619, 0.11410918, 0.0149692367, 0.00116253953, 3.80918566e-05),
)
_TANH = (
    9.0,
    (1.0, 0.13381027, 0.0034955897, 2.06091072e-05, 1.33546935e-08),
    (1.0, 0.467143426, 0.0258769882, 0.000328563735, 7.77657195e-07),
)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = multiply_add(result, x, coefficient)
    return result


def exp(x: Value) -> Value:
    """Results below 2e-38 are 0."""
    x = x.at_least(-87.3365).at_most(89.0)
    # Adding this rounds to a whole n, and leaves the exponent of 2**(n - 1) in the low bits.
    shifter = 1.5 * 2**23 + 126
    shifted = multiply_add(x, 1 / math.log(2), shifter)
    n = shifted - shifter
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    return _polynomial(r, [2, 2, *_EXP]) * (shifted.bits_as(I32) << 23).bits_as(F32)


def exp_below_zero(x: Value) -> Value:
    """`exp` in fewer steps, for `x <= 0`. It may be off as if `x` had been rounded once more."""
    x = x.at_least(LOWEST_POWER)
    shifter = 1.5 * 2**23 + 127
    shifted = multiply_add(x, 1 / math.log(2), shifter)
    r = multiply_add(x, 1 / math.log(2), shifter - shifted)
    return _polynomial(r, [1, *_EXP2]) * (shifted.bits_as(I32) << 23).bits_as(F32)


def log(x: Value) -> Value:
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**23, x).bits_as(I32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    m = (bits - (exponent << 23)).bits_as(F32) - 1
    n = exponent.to(F32) - tiny.select(x.like(23), 0)
    small = multiply_add(m * m, _polynomial(m, _LOG), multiply_add(n, _LN2_LOW, m))
    finite = multiply_add(n, _LN2_HIGH, small)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(finite, special)


def expm1(x: Value) -> Value:
    near_zero = x * _polynomial(x, [1, *(c / 2 for c in _EXP)])
    return (intrinsic("fabs", x) < 0.3466).select(near_zero, exp(x) - 1)


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of `1 + x`."""
    rounded = x + 1
    corrected = log(rounded) * (x / (rounded - 1))
    return (rounded.equals(1) | x.equals(math.inf)).select(x, corrected)


def _angle(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), where neither is negative."""
    steep = y > x
    ratio = steep.select(x, y) / steep.select(y, x)
    angle = multiply_add(ratio * ratio * ratio, _polynomial(ratio * ratio, _ATAN), ratio)
    return steep.select(math.pi / 2 - angle, angle)


def atan(x: Value) -> Value:
    return intrinsic("copysign", _angle(intrinsic("fabs", x), x.like(1)), x)


def asin(x: Value) -> Value:
    return intrinsic(
        "copysign", _angle(intrinsic("fabs", x), intrinsic("sqrt", (1 - x) * (1 + x))), x
    )


def acos(x: Value) -> Value:
    return _angle(intrinsic("sqrt", 1 - x), intrinsic("sqrt", 1 + x)) * 2


def _saturating(x: Value, limit: float, top: Sequence[float], bottom: Sequence[float]) -> Value:
    # Just past the limit the fit exceeds 1, so the last clamp makes the tails exact. An integer
    # minimum leaves the multipliers' ports free.
    most = int(np.float32((limit * 1.1) ** 2).view(np.int32))
    square = (x * x).bits_as(U32).at_most(most).bits_as(F32)
    ratio = x * _polynomial(square, top) / _polynomial(square, bottom)
    return ratio.at_least(-1).at_most(1)


def erf(x: Value) -> Value:
    return _saturating(x, *_ERF)


def tanh(x: Value) -> Value:
    return _saturating(x, *_TANH)


def _sine(x: Value, half_turns: float) -> Value:
    """sin(x + half_turns * pi) for moderate x. The reduction is in float64."""
    shifter = 1.5 * 2**52
    shifted = multiply_add(x.to(F64), 1 / math.pi, half_turns) + shifter
    n = shifted - shifter - half_turns
    r = multiply_add(n, -_PI_LOW, multiply_add(n, -_PI_HIGH, x.to(F64))).to(F32)
    sign = shifted.bits_as(I64).to(I32) << 31
    return (multiply_add(r * r * r, _polynomial(r * r, _SIN), r).bits_as(I32) ^ sign).bits_as(F32)


def _periodic(name: str, half_turns: float) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        f = x.function
        size, fitted = intrinsic("fabs", x), _sine(x, half_turns).at_least(-1).at_most(1)
        result = Variable((size < 2.0**-12).select(1 if half_turns else x, fitted))
        with f.when((size > 1e6).anywhere()):
            result.set(intrinsic(name, f.pinned(x)))
        return result.get()

    return function


APPROXIMATIONS: dict[str, Callable[[Value], Value]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "atan": atan,
    "asin": asin,
    "acos": acos,
    "erf": erf,
    "tanh": tanh,
    "sin": _periodic("sin", 0),
    "cos": _periodic("cos", 0.5),
}
