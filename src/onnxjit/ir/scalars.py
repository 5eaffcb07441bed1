"""The scalar functions that `Map` applies, each defined by its NumPy form.

All are total. Integer division by zero gives 0, a shift by the width or more shifts everything out,
and a float out of an integer type's range is cast to an unspecified value.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxjit.ir.dtypes import BOOL, Array, DType, is_float, widened


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _erf(x: Array) -> Array:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)  # type: ignore[no-any-return]


FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "sqrt": np.sqrt,
    "pow": np.power,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}
BIT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
}
LAID_OUT = "laid_out"
"""Changes nothing, but asks for its operand in memory, in row-major order."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "fmax": np.fmax,
    "where": np.where,
    LAID_OUT: np.asarray,
    **FLOAT_FUNCTIONS,
    **BIT_FUNCTIONS,
    **COMPARISONS,
}
"""Besides these there are "cast" and "bitcast", which go by the result's type."""


def compute(function: str, operands: list[Array], dtype: DType) -> Array:
    if function == "bitcast":
        return operands[0].view(dtype)
    wide = [x.astype(widened(x.dtype), copy=False) for x in operands]
    with np.errstate(all="ignore"):
        if function == "cast":
            return np.asarray(wide[0] != 0) if dtype == BOOL else wide[0].astype(dtype)
        shape = np.broadcast(*wide).shape
        if (
            shape
            and 1 < shape[-1] <= 4
            and any(x.shape[-1:] == (1,) and x.size > 4096 for x in wide)
        ):
            # NumPy would start its inner loop afresh for each of these short rows.
            columns = zip(*(np.moveaxis(x, -1, 0) for x in np.broadcast_arrays(*wide)))
            return np.stack([np.asarray(FUNCTIONS[function](*x), dtype) for x in columns], -1)
        return np.asarray(FUNCTIONS[function](*wide), dtype)
