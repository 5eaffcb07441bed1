"""Typed values in a function being built. Python's operators emit instructions on them.

A value with several lanes is a vector. Numbers and scalars are spread to match their partner.
"""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxjit.native.function import Function, Scope


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    bits: int
    floating: bool = False
    signed: bool = False

    def spelled(self, lanes: int) -> str:
        return self.name if lanes == 1 else f"<{lanes} x {self.name}>"

    def mangled(self, lanes: int) -> str:
        """As it appears in the names of intrinsics."""
        short = "p0" if self is PTR else f"{'f' if self.floating else 'i'}{self.bits}"
        return short if lanes == 1 else f"v{lanes}{short}"

    def literal(self, number: float) -> str:
        if self.floating:
            rounded = ctypes.c_float(number).value if self is F32 else float(number)
            return "0x" + struct.pack(">d", rounded).hex()
        return "null" if self is PTR else str(int(number) & (1 << self.bits) - 1)


BIT = Kind("i1", 1)
I8, I16, I32, I64 = (Kind(f"i{bits}", bits, signed=True) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Kind(f"i{bits}", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = Kind("half", 16, True), Kind("float", 32, True), Kind("double", 64, True)
BF16 = Kind("bfloat", 16, True)
PTR = Kind("ptr", 64)


class Value:
    __slots__ = ("function", "kind", "lanes", "name", "number", "scope", "type")

    def __init__(
        self,
        function: Function,
        name: str,
        kind: Kind,
        lanes: int,
        scope: Scope,
        number: float | None = None,
    ) -> None:
        self.function, self.name, self.kind, self.lanes = function, name, kind, lanes
        self.scope, self.number = scope, number
        self.type = kind.spelled(lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth value")

    def like(self, number: float) -> Value:
        return self.function.constant(number, self.kind, self.lanes)

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if self.number is not None:
            return self.function.constant(self.number, self.kind, lanes)
        vector = self.kind.spelled(lanes)
        first = self._pure(f"insertelement {vector} poison, {self}, i32 0", self.kind, lanes)
        mask = f"<{lanes} x i32> zeroinitializer"
        return first._pure(f"shufflevector {first}, {vector} poison, {mask}", self.kind, lanes)

    def _pure(self, text: str, kind: Kind, lanes: int) -> Value:
        return self.function.pure(text, kind, lanes, self)

    def _binary(self, other: Number, opcodes: str, result: Kind | None = None) -> Value:
        """`opcodes` has the one for floats, signed and unsigned integers, split by "/"."""
        if not isinstance(other, Value):
            other = self.like(other)
        a, b = (self, other) if self.lanes == other.lanes else matched(self, other)
        opcode = opcodes.split("/")[0 if a.kind.floating else 1 if a.kind.signed else 2]
        return self.function.pure(
            f"{opcode} {a.type} {a.name}, {b.name}", result or a.kind, a.lanes, a, b
        )

    def _is(self, other: Number, number: int) -> bool:
        return not self.kind.floating and isinstance(other, int) and other == number

    def __add__(self, other: Number) -> Value:
        return self if self._is(other, 0) else self._binary(other, "fadd/add/add")

    def __sub__(self, other: Number) -> Value:
        return self if self._is(other, 0) else self._binary(other, "fsub/sub/sub")

    def __mul__(self, other: Number) -> Value:
        return self if self._is(other, 1) else self._binary(other, "fmul/mul/mul")

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Number) -> Value:
        """Integers round towards zero. Their divisor must be safe wherever this may be hoisted."""
        return self if self._is(other, 1) else self._binary(other, "fdiv/sdiv/udiv")

    def __mod__(self, other: Number) -> Value:
        return self._binary(other, "frem/srem/urem")

    def __neg__(self) -> Value:
        return self._pure(f"fneg {self}", self.kind, self.lanes) if self.kind.floating else 0 - self

    def __and__(self, other: Number) -> Value:
        return self._binary(other, "/and/and")

    def __or__(self, other: Number) -> Value:
        return self._binary(other, "/or/or")

    def __xor__(self, other: Number) -> Value:
        return self._binary(other, "/xor/xor")

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: Number) -> Value:
        return self._binary(other, "/shl/shl")

    def __rshift__(self, other: Number) -> Value:
        return self._binary(other, "/ashr/lshr")

    def __lt__(self, other: Number) -> Value:
        return self._binary(other, "fcmp olt/icmp slt/icmp ult", BIT)

    def __le__(self, other: Number) -> Value:
        return self._binary(other, "fcmp ole/icmp sle/icmp ule", BIT)

    def __gt__(self, other: Number) -> Value:
        return self._binary(other, "fcmp ogt/icmp sgt/icmp ugt", BIT)

    def __ge__(self, other: Number) -> Value:
        return self._binary(other, "fcmp oge/icmp sge/icmp uge", BIT)

    def equals(self, other: Number) -> Value:
        return self._binary(other, "fcmp oeq/icmp eq/icmp eq", BIT)

    def differs(self, other: Number) -> Value:
        return self._binary(other, "fcmp une/icmp ne/icmp ne", BIT)

    def select(self, if_true: Number, if_false: Number) -> Value:
        if not isinstance(if_true, Value) and not isinstance(if_false, Value):
            if_true = self.function.constant(if_true)
        a, b = matched(if_true, if_false, lanes=self.lanes)
        return self.function.pure(f"select {self}, {a}, {b}", a.kind, a.lanes, self, a, b)

    def at_least(self, low: Number) -> Value:
        """NaN in this value survives, and NaN in `low` is ignored."""
        return (self < low).select(low, self)

    def at_most(self, high: Number) -> Value:
        return (self > high).select(high, self)

    def to(self, kind: Kind) -> Value:
        """The same number in another kind, as far as it fits."""
        own = self.kind
        if own.name == kind.name:
            return Value(self.function, self.name, kind, self.lanes, self.scope)
        if PTR in (own, kind):
            opcode = "inttoptr" if kind is PTR else "ptrtoint"
        elif own.floating and kind.floating:
            opcode = "fpext" if kind.bits > own.bits else "fptrunc"
        elif own.floating:
            opcode = "fptosi" if kind.signed else "fptoui"
        elif kind.floating:
            opcode = "sitofp" if own.signed else "uitofp"
        else:
            opcode = "trunc" if kind.bits < own.bits else "sext" if own.signed else "zext"
        result = self._pure(f"{opcode} {self} to {kind.spelled(self.lanes)}", kind, self.lanes)
        # A float that does not fit gives poison, which would let LLVM drop later bounds checks.
        return result.frozen() if opcode in ("fptosi", "fptoui") else result

    def frozen(self) -> Value:
        return self._pure(f"freeze {self}", self.kind, self.lanes)

    def bits_as(self, kind: Kind) -> Value:
        lanes = self.lanes * self.kind.bits // kind.bits
        return self._pure(f"bitcast {self} to {kind.spelled(lanes)}", kind, lanes)

    def anywhere(self) -> Value:
        """Whether any lane of this condition is true."""
        if self.lanes == 1:
            return self
        return self.function.call_pure(f"llvm.vector.reduce.or.v{self.lanes}i1", BIT, 1, self)

    def lane(self, position: int) -> Value:
        if self.lanes == 1:
            return self
        return self._pure(f"extractelement {self}, i32 {position}", self.kind, 1)

    def shuffled(self, positions: list[int] | range, other: Value | None = None) -> Value:
        """The lanes at `positions`, counting on into `other`."""
        if len(positions) == 1 and other is None:
            return self.lane(positions[0])
        other = self if other is None else other
        mask = f"<{len(positions)} x i32> <{', '.join(f'i32 {i}' for i in positions)}>"
        text = f"shufflevector {self}, {other}, {mask}"
        return self.function.pure(text, self.kind, len(positions), self, other)

    def moved(self, count: Number, kind: Kind = U8) -> Value:
        """This pointer, `count` elements of `kind` further on."""
        if isinstance(count, int) and count == 0:
            return self
        steps = count if isinstance(count, Value) else self.function.constant(count)
        text = f"getelementptr {kind.name}, {self}, {steps}"
        return self.function.pure(text, PTR, max(self.lanes, steps.lanes), self, steps)


Number = Value | float


def matched(*operands: Number, lanes: int = 1) -> list[Value]:
    """The operands as values of one kind and width."""
    values = [x for x in operands if isinstance(x, Value)]
    lanes = max(lanes, *(x.lanes for x in values))
    model = values[0]
    return [
        x.spread(lanes) if isinstance(x, Value) else model.function.constant(x, model.kind, lanes)
        for x in operands
    ]


def intrinsic(name: str, *operands: Number) -> Value:
    """An LLVM intrinsic whose operands and result all have one type."""
    values = matched(*operands)
    kind, lanes = values[0].kind, values[0].lanes
    return values[0].function.call_pure(f"llvm.{name}.{kind.mangled(lanes)}", kind, lanes, *values)


def multiply_add(a: Number, b: Number, c: Number) -> Value:
    a, b, c = matched(a, b, c)
    return intrinsic("fmuladd", a, b, c) if a.kind.floating else a * b + c


def from_lanes(values: list[Value]) -> Value:
    first, lanes = values[0], len(values)
    if lanes == 1:
        return first
    f = first.function
    vector = Value(f, "poison", first.kind, lanes, f.entry)
    for position, value in enumerate(values):
        text = f"insertelement {vector}, {value}, i32 {position}"
        vector = f.pure(text, first.kind, lanes, vector, value)
    return vector
