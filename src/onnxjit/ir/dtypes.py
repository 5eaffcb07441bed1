"""Element types. They are NumPy's, with ml_dtypes for the floats and integers that NumPy lacks."""

from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
OBJECT: DType = np.dtype(object)
"""Strings, and other Python values. Generated code sees each as its address."""


def dtype_named(name: str) -> DType:
    """ml_dtypes is imported only for its own types, which can take longer than a cached load."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype


if not TYPE_CHECKING:

    def __getattr__(name: str) -> DType:
        if name != "BFLOAT16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return dtype_named("bfloat16")


# NumPy works out a name afresh each time, which takes as long as a small model's run.
@cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def is_narrow(dtype: DType) -> bool:
    """The floats of 8 bits or less and the integers of less, which take a byte each.

    Primitives only move and bitcast them: `ops.casting` turns them into numbers.
    """
    return dtype.itemsize == 1 and dtype not in (BOOL, INT8, UINT8)


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return FLOAT32 if dtype.type.__name__ in ("float16", "bfloat16") else dtype


def extremes(dtype: DType) -> tuple[float, float]:
    """The values that none is below and none is above."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def box(content: Any) -> Array:
    """A scalar array that holds `content`, for a `Boxed` handle. `.item()` takes it out."""
    array = np.empty((), OBJECT)
    array[()] = content
    return array
