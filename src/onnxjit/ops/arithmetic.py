"""Elementwise arithmetic."""

import operator
from collections.abc import Callable
from functools import reduce

from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dtypes import FLOAT64, INT64, UINT64, is_float, is_integer
from onnxjit.ir.elementwise import apply, cast, equal, full, maximum, minimum, sqrt, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import holds
from onnxjit.ir.trace import known, require
from onnxjit.ir.views import broadcast_shapes, reshape
from onnxjit.ops.arguments import one_of
from onnxjit.ops.registry import op

_LONGEST_PRODUCT = 8
"""Constant powers of a float up to this one are multiplied out. Beyond it, rounding adds up."""


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    def mapped(x: Tensor) -> Tensor:
        return apply(function, x)

    return mapped


def binary(function: str) -> Callable[[Tensor, Tensor], Tensor]:
    """The operator that is one scalar function of two tensors."""

    def mapped(a: Tensor, b: Tensor) -> Tensor:
        return apply(function, a, b)

    return mapped


for _name in (
    *("Abs", "Neg", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Floor", "Ceil", "Round"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
):
    op(_name)(_unary(_name.lower()))

for _name in ("Add", "Sub", "Mul"):
    op(_name)(binary(_name.lower()))


def as_float(x: Tensor) -> Tensor:
    """`x` in the float type that a chain of steps on it should use."""
    return cast(x, FLOAT64) if is_integer(x.dtype) else widen(x)


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return cast(apply("erf", as_float(x)), x.dtype)


@op("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@op("Sign")
def sign(x: Tensor) -> Tensor:
    if is_float(x.dtype):
        return where(x > 0, 1, where(x < 0, -1, x))
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _refusing_zero(result: Tensor, divisor: Tensor) -> Tensor:
    if is_integer(result.dtype):
        sound = dims.either(holds(~equal(divisor, 0)), dims.same(result.size, 0))
        fix = "feed divisors that are not 0, or Cast the operands to a float type."
        require(sound, "it divides an integer by zero.", fix=fix)
    return result


@op("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return _refusing_zero(a / b, b)


def floored_remainder(a: Tensor, b: Tensor) -> Tensor:
    """The remainder that has the sign of `b`, as Python's `%` does."""
    rest = apply("rem", a, b)
    rest = where(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), rest + b, rest)
    # A float's zero has a sign too.
    return where(b < 0, -abs(rest), abs(rest)) if is_float(rest.dtype) else rest


@op("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    one_of("fmod", fmod, (0, 1))
    return _refusing_zero(apply("rem", a, b) if fmod else floored_remainder(a, b), b)


@op("Pow")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    value = known(exponent) if exponent.size == 1 else None
    if value is not None and (result := _constant_power(base, float(value.item()))) is not None:
        return reshape(result, broadcast_shapes(base.shape, exponent.shape))
    if is_integer(base.dtype) and is_integer(exponent.dtype):
        return _integer_power(base, exponent)
    wide = cast(base, FLOAT64) if exponent.dtype == FLOAT64 else as_float(base)
    return cast(apply("pow", wide, cast(exponent, wide.dtype)), base.dtype)


def _constant_power(base: Tensor, exponent: float) -> Tensor | None:
    """The power as products, a root and a reciprocal, where that is as accurate."""
    if exponent == 0:
        return full(base.shape, 1, base.dtype)
    if is_integer(base.dtype):
        exact = exponent.is_integer() and 0 < exponent < 64
        return _repeated_product(base, int(exponent)) if exact else None
    if abs(exponent) == 0.5:
        result = sqrt(widen(base))
    elif exponent.is_integer() and abs(exponent) <= _LONGEST_PRODUCT:
        result = _repeated_product(widen(base), int(abs(exponent)))
    else:
        return None
    return cast(result if exponent > 0 else 1 / result, base.dtype)


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count == 1:
        return x
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """Exact wherever the result fits the type. Negative powers round towards zero."""
    count = exponent if exponent.dtype == UINT64 else abs(cast(exponent, INT64))
    # From 64 on only -1, 0 and 1 have powers that fit, and for those only the parity matters.
    count = minimum(count, 62 + (count & 1))
    result, square = where(count & 1, base, 1), base
    for bit in range(1, 6):
        square = square * square
        result = where(count & (1 << bit), result * square, result)
    return where((exponent < 0) & ~equal(abs(base), 1), 0, result)


@op("Max")
def largest(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(maximum, others, first)


@op("Min")
def smallest(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(minimum, others, first)


@op("Sum")
def total(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(operator.add, others, first)


@op("Mean")
def average(first: Tensor, *others: Tensor) -> Tensor:
    return cast(total(*map(widen, (first, *others))) / (1 + len(others)), first.dtype)


@op("Clip")
def clip(
    x: Tensor,
    given_min: Tensor | None,
    given_max: Tensor | None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Tensor:
    for limit, given, attribute in ((maximum, given_min, min), (minimum, given_max, max)):
        if given is not None:
            x = limit(x, reshape(given, ()))
        elif attribute is not None:
            x = limit(x, attribute)
    return x
