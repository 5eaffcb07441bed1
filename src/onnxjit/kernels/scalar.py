"""Scalar expressions: what a kernel computes for one value of its loop indices."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal as Choice

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import Array, DType
from onnxjit.ir.primitives import Combiner


@dataclass(eq=False)
class Buffer:
    """Flat memory. `shape` only gives its size: the order of its elements is in the offsets."""

    dtype: DType
    shape: Shape
    role: Choice["input", "constant", "temporary"] = "temporary"
    array: Array | None = None
    """A constant's elements, in row-major order of this array."""
    origin: str = ""
    """The ONNX node whose value it holds, for an error to name."""

    @property
    def size(self) -> Dim:
        return dims.product(map(dims.grouped, self.shape))

    @staticmethod
    def holding(array: Array) -> Buffer:
        return Buffer(array.dtype, array.shape, "constant", array)


@dataclass(frozen=True, eq=False)
class Scalar:
    dtype: DType

    def operands(self) -> tuple[Scalar, ...]:
        return ()

    def dims(self) -> Shape:
        return ()

    def rebuilt(self, operands: tuple[Scalar, ...], new_dims: Shape) -> Scalar:
        """The same kind of expression, with these in place of `operands()` and `dims()`."""
        return self

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return dims.symbols_in(self.dims()).union(*(x.symbols for x in self.operands()))


@dataclass(frozen=True, eq=False)
class Literal(Scalar):
    value: float
    """For a narrow type, its byte."""


@dataclass(frozen=True, eq=False)
class Position(Scalar):
    """A function of indices and sizes, as a number."""

    value: Dim

    def dims(self) -> Shape:
        return (self.value,)

    def rebuilt(self, operands: tuple[Scalar, ...], new_dims: Shape) -> Scalar:
        return Position(self.dtype, new_dims[0])


@dataclass(frozen=True)
class Lookup:
    """Moves a load by `stride` times a computed index, once that is clamped below `extent`."""

    index: Scalar
    extent: Dim
    stride: Dim


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    buffer: Buffer
    offset: Dim
    lookups: tuple[Lookup, ...] = ()

    def operands(self) -> tuple[Scalar, ...]:
        return tuple(lookup.index for lookup in self.lookups)

    def dims(self) -> Shape:
        return (self.offset, *(dim for x in self.lookups for dim in (x.extent, x.stride)))

    def rebuilt(self, operands: tuple[Scalar, ...], new_dims: Shape) -> Scalar:
        lookups = tuple(map(Lookup, operands, new_dims[1::2], new_dims[2::2]))
        return replace(self, offset=new_dims[0], lookups=lookups)


@dataclass(frozen=True, eq=False)
class Packed(Load):
    """A product's constant operand, in a `layout` of the backend's. `offset` picks the batch's."""

    layout: object = None


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """One of `ir.scalars`' functions."""

    function: str
    arguments: tuple[Scalar, ...]

    def operands(self) -> tuple[Scalar, ...]:
        return self.arguments

    def rebuilt(self, operands: tuple[Scalar, ...], new_dims: Shape) -> Scalar:
        return Apply(self.dtype, self.function, operands)


@dataclass(frozen=True, eq=False)
class Choose(Scalar):
    """Evaluates only the side that `condition` picks: the other may read out of bounds."""

    condition: Dim
    if_true: Scalar
    if_false: Scalar

    def operands(self) -> tuple[Scalar, ...]:
        return self.if_true, self.if_false

    def dims(self) -> Shape:
        return (self.condition,)

    def rebuilt(self, operands: tuple[Scalar, ...], new_dims: Shape) -> Scalar:
        return choose(new_dims[0], *operands)


def choose(condition: Dim, if_true: Scalar, if_false: Scalar) -> Scalar:
    if isinstance(condition, int):
        return if_true if condition else if_false
    return Choose(if_true.dtype, condition, if_true, if_false)


@dataclass(frozen=True, eq=False)
class Fold(Scalar):
    """Joins the values that `body` takes over `loops`, in any order."""

    combiner: Combiner
    loops: tuple[Symbol, ...]
    body: Scalar

    @property
    def factors(self) -> tuple[Scalar, ...]:
        """What each term multiplies, if this is a sum of products."""
        is_product = isinstance(self.body, Apply) and self.body.function == "mul"
        return self.body.operands() if is_product and self.combiner == "add" else ()

    def operands(self) -> tuple[Scalar, ...]:
        return (self.body,)

    def rebuilt(self, operands: tuple[Scalar, ...], new_dims: Shape) -> Scalar:
        return replace(self, body=operands[0])


@dataclass(frozen=True, eq=False)
class Product(Scalar):
    """In the epilogue of a matrix product, the finished sum for the current row and column."""


def cast(x: Scalar, dtype: DType) -> Scalar:
    return x if x.dtype == dtype else Apply(dtype, "cast", (x,))


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Each distinct subexpression, after its operands."""
    seen: set[Scalar] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        x, ready = pending.pop()
        if ready:
            yield x
        elif x not in seen:
            seen.add(x)
            pending += [(x, True), *((operand, False) for operand in reversed(x.operands()))]


def loads(*roots: Scalar) -> list[Load]:
    return [x for x in walk(*roots) if isinstance(x, Load)]


def is_constant(value: Scalar) -> bool:
    return all(load.buffer.role == "constant" for load in loads(value))


def all_dims(*roots: Scalar) -> list[Dim]:
    return [dim for x in walk(*roots) for dim in x.dims()]


def transform(root: Scalar, change: Callable[[Scalar], Scalar]) -> Scalar:
    """Applies `change` to each subexpression, from the leaves up."""
    done: dict[Scalar, Scalar] = {}
    for x in walk(root):
        operands = tuple(done[operand] for operand in x.operands())
        done[x] = change(x if operands == x.operands() else x.rebuilt(operands, x.dims()))
    return done[root]


def replaced(root: Scalar, old: Scalar, new: Scalar) -> Scalar:
    return transform(root, lambda x: new if x is old else x)


def substitute(root: Scalar, values: Mapping[Symbol, Dim]) -> Scalar:
    def change(x: Scalar) -> Scalar:
        new_dims = tuple(dims.substitute(dim, values) for dim in x.dims())
        return x if new_dims == x.dims() else x.rebuilt(x.operands(), new_dims)

    return transform(root, change) if values else root
