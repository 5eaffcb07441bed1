"""The scalar functions of `ir.scalars`, and each element type's form in registers and in memory.

16-bit floats are float32 in registers, and are rounded only by a cast or a store.
"""

import operator
from collections.abc import Callable

from onnxjit.cpu.approximations import APPROXIMATIONS
from onnxjit.ir import dtypes as t
from onnxjit.ir.dtypes import DType
from onnxjit.native import values as v
from onnxjit.native.target import Target
from onnxjit.native.values import BIT, F16, F32, F64, I32, U8, U16, U32, Kind, Value, intrinsic

_REGISTERS: dict[DType, Kind] = {
    t.BOOL: BIT,
    t.INT8: v.I8,
    t.INT16: v.I16,
    t.INT32: I32,
    t.INT64: v.I64,
    t.UINT16: U16,
    t.UINT32: U32,
    t.UINT64: v.U64,
    t.FLOAT16: F32,
    t.BFLOAT16: F32,
    t.FLOAT32: F32,
    t.FLOAT64: F64,
    t.OBJECT: v.I64,
}


def register_kind(dtype: DType) -> Kind:
    return _REGISTERS.get(dtype, U8)


def memory_kind(dtype: DType) -> Kind:
    if dtype == t.BOOL:
        return U8
    return U16 if t.widened(dtype) != dtype else register_kind(dtype)


def from_memory(x: Value, dtype: DType, target: Target) -> Value:
    if dtype == t.BOOL:
        return x.differs(0)
    if dtype == t.BFLOAT16:
        return (x.to(U32) << 16).bits_as(F32)
    if dtype != t.FLOAT16:
        return x
    if target.converts_halves:
        return x.bits_as(F16).to(F32)
    size = x.to(U32) & 0x7FFF
    finite = ((size << 13).bits_as(F32) * 2.0**112).bits_as(U32)
    magnitude = (size < 0x7C00).select(finite, size << 13 | 0x7F800000)
    return (magnitude | (x.to(U32) & 0x8000) << 16).bits_as(F32)


def to_memory(x: Value, dtype: DType, target: Target) -> Value:
    if dtype == t.BFLOAT16:
        rounded = _nearest_even(x.bits_as(U32), 16)
        return x.equals(x).select(rounded, 0x7FC0).to(U16)
    if dtype != t.FLOAT16:
        return x.to(memory_kind(dtype))
    if target.converts_halves:
        return x.to(F16).bits_as(U16)
    size = intrinsic("fabs", x)
    normal = _nearest_even(size.bits_as(U32) - (112 << 23), 13).at_most(0x7C00)
    # Adding a half rounds to the spacing of float16's smallest numbers.
    tiny = (size + 0.5).bits_as(U32) - (126 << 23)
    magnitude = x.equals(x).select((size < 2.0**-14).select(tiny, normal), 0x7E00)
    return (magnitude | x.bits_as(U32) >> 16 & 0x8000).to(U16)


def _nearest_even(bits: Value, dropped: int) -> Value:
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped


def _rounded_to_odd(x: Value) -> Value:
    """A float64 as a float32 whose last bit says if any were lost, so it can be rounded again."""
    nearest = x.to(F32)
    overshot = intrinsic("fabs", nearest.to(F64)) > intrinsic("fabs", x)
    inexact = nearest.to(F64).differs(x)
    return (nearest.bits_as(U32) - overshot.to(U32) | inexact.to(U32)).bits_as(F32)


def cast(x: Value, dtype: DType, target: Target) -> Value:
    kind = register_kind(dtype)
    if kind is BIT:
        return x.differs(0)
    if x.kind.floating and not kind.floating and kind.bits < 32:
        x = x.to(I32)
    if x.kind is F64 and dtype == t.FLOAT16:
        x = _rounded_to_odd(x)
    if t.widened(dtype) != dtype:
        return from_memory(to_memory(x.to(kind), dtype, target), dtype, target)
    return x.to(kind)


def bitcast(x: Value, source: DType, dtype: DType, target: Target) -> Value:
    return from_memory(to_memory(x, source, target).bits_as(memory_kind(dtype)), dtype, target)


def _safe_divisor(b: Value) -> Value:
    """0 and -1 are the divisors that can trap."""
    return (b.equals(0) | b.equals(-1) if b.kind.signed else b.equals(0)).select(1, b)


def _divide(a: Value, b: Value) -> Value:
    if a.kind.floating:
        return a / b
    quotient = b.equals(0).select(0, a / _safe_divisor(b))
    return b.equals(-1).select(-a, quotient) if a.kind.signed else quotient


def _maximum(a: Value, b: Value) -> Value:
    if b.kind.floating and not _is_ordinary(b):
        return b.at_least(a) if _is_ordinary(a) else b.differs(b).select(b, a.at_least(b))
    return a.at_least(b)


def _minimum(a: Value, b: Value) -> Value:
    if b.kind.floating and not _is_ordinary(b):
        return b.at_most(a) if _is_ordinary(a) else b.differs(b).select(b, a.at_most(b))
    return a.at_most(b)


def _is_ordinary(x: Value) -> bool:
    """Whether `x` is a constant other than NaN."""
    return x.number is not None and x.number == x.number


def _shift_left(a: Value, b: Value) -> Value:
    return ((b >= 0) & (b < a.kind.bits)).select(a << b, 0)


def _shift_right(a: Value, b: Value) -> Value:
    beyond = a >> a.kind.bits - 1 if a.kind.signed else a.like(0)
    return ((b >= 0) & (b < a.kind.bits)).select(a >> b, beyond)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": lambda a, b: a % (b if a.kind.floating else _safe_divisor(b)),
    "neg": operator.neg,
    "abs": lambda a: intrinsic("fabs", a) if a.kind.floating else (a < 0).select(-a, a),
    "max": _maximum,
    "min": _minimum,
    "fmax": lambda a, b: a.differs(a).select(b, a.at_least(b)),
    "where": Value.select,
    "equal": Value.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "round": lambda a: intrinsic("rint", a),
}
_INTRINSICS = ("floor", "ceil", "sqrt")


def apply(function: str, *operands: Value) -> Value:
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](*operands)
    if function in _INTRINSICS:
        return intrinsic(function, *operands)
    if function in APPROXIMATIONS and operands[0].kind is F32:
        return APPROXIMATIONS[function](*operands)
    return _from_c_library(function, v.matched(*operands))


def _from_c_library(function: str, operands: list[Value]) -> Value:
    first = operands[0]
    name = function + "f" * (first.kind is F32)
    lanes = ([x.lane(i) for x in operands] for i in range(first.lanes))
    return v.from_lanes([first.function.call_pure(name, first.kind, 1, *lane) for lane in lanes])


def join(combiner: str, total: Value, term: Value) -> Value:
    """A step of a reduction. Under "fmax", the running total is never NaN."""
    return total.at_least(term) if combiner == "fmax" else apply(combiner, total, term)


def join_lanes(combiner: str, x: Value, lanes: int = 1) -> Value:
    """Folds a vector in halves until it has `lanes` lanes."""
    while x.lanes > lanes:
        half = x.lanes // 2
        x = join(combiner, x.shuffled(range(half)), x.shuffled(range(half, x.lanes)))
    return x
