"""Scalar functions of tensors, with NumPy's broadcasting."""

from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims, scalars
from onnxjit.ir import primitives as p
from onnxjit.ir.control import host
from onnxjit.ir.dims import Expr, Shape
from onnxjit.ir.dtypes import BOOL, FLOAT32, INT64, OBJECT, Array, DType, is_float, is_narrow
from onnxjit.ir.graph import Operand, Tensor
from onnxjit.ir.trace import constant, emit, from_dims, known, warn
from onnxjit.ir.views import broadcast_shapes, expand, reshape


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    """A tensor as it is, or a number or dim as a scalar of `dtype`."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Expr):
        return cast(from_dims([value], (), BOOL if dtype == BOOL else INT64), dtype)
    return constant(value, dtype)


def full(shape: Sequence[dims.Dim], value: Operand, dtype: DType) -> Tensor:
    return expand(as_tensor(value, dtype), shape)


def align(operands: Sequence[Tensor]) -> tuple[list[Tensor], Shape]:
    """The operands as a primitive that broadcasts wants them, and the shape of its result."""
    shape = broadcast_shapes(*(x.shape for x in operands))
    aligned = []
    for x in operands:
        padded = (1,) * (len(shape) - x.rank) + x.shape
        wanted = tuple(1 if own == 1 else size for own, size in zip(padded, shape))
        aligned.append(reshape(x, padded) if wanted == padded else expand(x, wanted))
    return aligned, shape


def _unify(operands: Sequence[Operand]) -> list[Tensor]:
    dtypes = list({x.dtype: 0 for x in operands if isinstance(x, Tensor)})
    if not dtypes:
        dtypes = [FLOAT32 if any(isinstance(x, float) for x in operands) else INT64]
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    if len(dtypes) > 1:
        names = " and ".join(dtype.name for dtype in dtypes)
        if len(floats) != 1 or BOOL in dtypes or OBJECT in dtypes:
            raise ModelError(f"its operands are {names}, not one type.", "Cast one of them.")
        warn(f"its operands are {names}; computing in {floats[0].name}.")
    dtype = (floats or dtypes)[0]
    return [cast(as_tensor(x, dtype), dtype) for x in operands]


def _accepts(function: str, dtype: DType) -> bool:
    if is_narrow(dtype) or dtype == OBJECT:
        return False
    if function in scalars.FLOAT_FUNCTIONS:
        return is_float(dtype)
    if dtype == BOOL:
        return function in ("and", "or", "xor", "not", "max", "min", *scalars.COMPARISONS)
    return function not in scalars.BIT_FUNCTIONS or not is_float(dtype)


def apply(function: str, *operands: Operand) -> Tensor:
    """One of `scalars.FUNCTIONS`. Numbers and dims take the type of the tensors beside them."""
    tensors, shape = align(_unify(operands))
    dtype = tensors[0].dtype
    if function == "equal" and dtype == OBJECT:
        return _same_strings(tensors, shape)
    if not _accepts(function, dtype):
        problem = f"{function!r} is not defined on {dtype.name}."
        raise ModelError(problem, "Cast the operands to a type that the operator allows.")
    return emit(p.Map(function), tensors, BOOL if function in scalars.COMPARISONS else dtype, shape)


def find(strings: Tensor, keys: Array) -> Tensor:
    """The position of each string among `keys`, or -1. Of keys that repeat, the last counts."""
    return emit(p.Find(tuple(keys.ravel().tolist())), [strings], INT64, strings.shape)


def _same_strings(sides: Sequence[Tensor], shape: Shape) -> Tensor:
    for side in sides:
        if (keys := known(side)) is not None:
            return equal(*(find(x, keys) for x in sides))
    return host(np.equal, sides, (BOOL, shape))[0]


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    tensors, shape = align([cast(condition, BOOL), *_unify([if_true, if_false])])
    return emit(p.Map("where"), tensors, tensors[1].dtype, shape)


def cast(x: Tensor, dtype: DType) -> Tensor:
    """Converts as C does. Strings and the narrow types go through `ops.casting.convert`."""
    if x.dtype == dtype:
        return x
    if any(is_narrow(side) or side == OBJECT for side in (x.dtype, dtype)):
        problem = f"it cannot use {x.dtype.name} as {dtype.name}."
        raise ModelError(problem, "Cast the input to a type that the operator allows.")
    return emit(p.Map("cast"), [x], dtype, x.shape)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another type of the same width."""
    if x.dtype.itemsize != dtype.itemsize or OBJECT in (x.dtype, dtype):
        problem = f"the bits of {x.dtype.name} cannot be read as {dtype.name}."
        raise ModelError(problem, "use two numeric types of the same width.")
    return x if x.dtype == dtype else emit(p.Map("bitcast"), [x], dtype, x.shape)


def equal(a: Operand, b: Operand) -> Tensor:
    return apply("equal", a, b)


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)


def maximum(a: Operand, b: Operand) -> Tensor:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return apply("min", a, b)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


def floor(x: Tensor) -> Tensor:
    return apply("floor", x)


def sqrt(x: Tensor) -> Tensor:
    return apply("sqrt", x)


def exp(x: Tensor) -> Tensor:
    return apply("exp", x)


def log(x: Tensor) -> Tensor:
    return apply("log", x)


def tanh(x: Tensor) -> Tensor:
    return apply("tanh", x)


def erf(x: Tensor) -> Tensor:
    return apply("erf", x)
