"""Comparisons, selection, and operators on booleans and bits."""

import math

from onnxjit.ir import elementwise
from onnxjit.ir.dtypes import BOOL
from onnxjit.ir.elementwise import equal, full
from onnxjit.ir.graph import Tensor
from onnxjit.ops.arguments import one_of
from onnxjit.ops.arithmetic import binary
from onnxjit.ops.casting import as_number
from onnxjit.ops.registry import op

op("Equal")(binary("equal"))
op("Less")(binary("less"))
op("LessOrEqual")(binary("less_equal"))

for _name in ("And", "Or", "Xor"):
    op(_name)(op(f"Bitwise{_name}")(binary(_name.lower())))


@op("Greater")
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@op("GreaterOrEqual")
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@op("Not")
def not_(x: Tensor) -> Tensor:
    return ~elementwise.cast(x, BOOL)


@op("BitwiseNot")
def bitwise_not(x: Tensor) -> Tensor:
    return ~x


@op("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    one_of("direction", direction, ("LEFT", "RIGHT"))
    return x << count if direction == "LEFT" else x >> count


@op("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return elementwise.is_nan(as_number(x))


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = as_number(x)
    if detect_negative and detect_positive:
        return equal(abs(x), math.inf)
    if detect_negative or detect_positive:
        return equal(x, math.inf if detect_positive else -math.inf)
    return full(x.shape, False, BOOL)


@op("Where")
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return elementwise.where(condition, if_true, if_false)
