"""Conversions between all of ONNX's element types."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from onnxjit.errors import ModelError, RunError
from onnxjit.ir.control import host
from onnxjit.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    OBJECT,
    UINT8,
    Array,
    DType,
    is_float,
    is_integer,
    is_narrow,
    widened,
)
from onnxjit.ir.elementwise import apply, bitcast, cast, clip, equal, is_nan, minimum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import take
from onnxjit.ir.trace import constant
from onnxjit.ops.arguments import dtype_of, one_of
from onnxjit.ops.registry import op

_POWER_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
_ROUNDING = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}
"""What to add to the bits of a float64, so that dropping its mantissa rounds that way."""


@op("Cast")
def cast_(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, dtype_of(to), saturate=bool(saturate), round_mode=round_mode)


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate=bool(saturate), round_mode=round_mode)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if _width(x.dtype) != _width(dtype):
        problem = f"{x.dtype.name} has {_width(x.dtype)} bits, but {dtype.name} {_width(dtype)}."
        raise ModelError(problem, "use two numeric types of the same width.")
    # Generated code holds a bool only as 0 or 1.
    return cast(bitcast(x, UINT8), BOOL) if dtype == BOOL else bitcast(x, dtype)


def convert(x: Tensor, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """`x` in any other type, by the rules of ONNX's Cast. Floats become integers by truncation."""
    if x.dtype == dtype:
        return x
    if x.dtype == OBJECT:
        parsed = dtype if is_integer(dtype) and not is_narrow(dtype) else FLOAT64
        (x,) = host(partial(_parse, dtype=parsed), [x], (parsed, x.shape))
    x = as_number(x)
    if dtype == OBJECT:
        return host(_format, [x], (OBJECT, x.shape))[0]
    if not is_narrow(dtype):
        return cast(x, dtype)
    if is_integer(dtype):
        codes = _encode_integer(x, dtype)
    elif dtype == _POWER_OF_TWO:
        codes = _encode_power_of_two(x, saturate, round_mode)
    else:
        codes = _encode_float(x, dtype, saturate)
    return bitcast(cast(codes, UINT8), dtype)


def as_number(x: Tensor) -> Tensor:
    """A narrow type as float32, int8 or uint8, which hold it exactly. Other types are kept."""
    if not is_narrow(x.dtype):
        return x
    if is_float(x.dtype):
        values = np.arange(256, dtype=UINT8).view(x.dtype).astype(FLOAT32)
        return take(constant(values), bitcast(x, UINT8))
    if limits(x.dtype).min == 0:
        return bitcast(x, UINT8) & ((1 << _width(x.dtype)) - 1)
    spare = 8 - _width(x.dtype)
    return (bitcast(x, INT8) << spare) >> spare


def limits(dtype: DType) -> Any:
    """The `finfo` or `iinfo` of any numeric type."""
    describe: Any = ml_dtypes.finfo if is_float(dtype) else ml_dtypes.iinfo
    return describe(dtype)


def _width(dtype: DType) -> int:
    return int(limits(dtype).bits) if is_narrow(dtype) else 8 * dtype.itemsize


def _encode_integer(x: Tensor, dtype: DType) -> Tensor:
    """Integers wrap. ONNX leaves floats out of range open: they do as in ml_dtypes."""
    with np.errstate(invalid="ignore"):
        wraps = bool(np.float32(17).astype(dtype))  # Up to its version 0.6. Later ones give 0.
    if is_float(x.dtype) and not wraps:
        x = where((x > int(limits(dtype).min) - 1) & (x < int(limits(dtype).max) + 1), x, 0)
    return cast(x, INT32) & ((1 << _width(dtype)) - 1)


def _encode_float(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    """The bytes of the nearest narrow floats, with ties to even."""
    x = cast(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    source, target = limits(x.dtype), limits(dtype)
    unsigned = np.dtype(f"u{x.dtype.itemsize}")

    def code_of(value: float) -> int:
        return int(np.array(value, FLOAT32).astype(dtype).view(UINT8))

    bits, dropped = bitcast(abs(x), unsigned), source.nmant - target.nmant
    rounded = (bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    normal = rounded - ((target.minexp - source.minexp) << target.nmant)
    steps = apply("round", abs(x) * (1 / float(target.smallest_subnormal)))
    codes = where(
        abs(x) < float(target.smallest_normal), cast(cast(steps, INT32), unsigned), normal
    )

    # A format without infinity overflows to NaN, and one without either to its largest value.
    largest = code_of(float(target.max))
    codes = where(codes > largest, largest if saturate else code_of(np.inf), codes)
    codes = where(is_nan(x), code_of(np.nan), codes)
    signed = codes | ((bitcast(x, unsigned) >> (source.bits - 1)) << (target.bits - 1))
    # Formats without a negative zero use its code for NaN.
    return signed if code_of(-0.0) else where(equal(codes, 0), codes, signed)


def _encode_power_of_two(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """The bytes of float8e8m0: an exponent with a bias of 127, or 255 for NaN."""
    one_of("round_mode", round_mode, _ROUNDING)
    magnitude = abs(cast(x, FLOAT64))
    bits = bitcast(minimum(magnitude, 2.0**200), INT64)
    codes = ((bits + _ROUNDING[round_mode]) >> 52) - (1023 - 127)
    missing = is_nan(magnitude)
    if not saturate:
        missing |= (codes < 0) | (codes > 254)
    return where(missing, 255, clip(codes, 0, 254))


def _format(numbers: Array) -> Array:
    def text(number: np.generic) -> str:
        if not isinstance(number, np.floating):
            return str(int(number.item()))
        plain = np.format_float_positional(number, trim="-")
        return "NaN" if plain == "nan" else plain.upper()

    wide = numbers.astype(widened(numbers.dtype))
    return np.array([text(number) for number in wide.flat], OBJECT).reshape(numbers.shape)


def _parse(texts: Array, dtype: DType) -> Array:
    def number(text: str) -> float:
        try:
            if is_float(dtype):
                return float(text)
            # Going through a float would round the integers beyond 2**53.
            whole = text.strip().lstrip("+-").isdigit()
            return int(np.array(int(text if whole else float(text)), dtype))
        except (ValueError, OverflowError):
            fix = "feed strings that spell numbers within its range, such as '42' or '1e-5'."
            raise RunError(f"it cannot read {text!r} as {dtype.name}.", fix) from None

    return np.array([number(text) for text in texts.flat], dtype).reshape(texts.shape)
