"""The primitives that every operator is written in. Each holds a node's attributes.

Types and shapes are on the node's tensors. Where operands "broadcast", they have the result's rank
and each size is either the result's or literally 1.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from onnxjit.errors import OnnxJitError, RunError
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import Array, DType, extremes

if TYPE_CHECKING:
    from onnxjit.ir.graph import Graph

Combiner = Literal["add", "mul", "max", "min", "fmax"]
"""How a reduction joins values. "max" and "min" pass NaN on; "fmax" skips it, and is faster."""


def neutral(combiner: Combiner, dtype: DType) -> float:
    """What reducing no values gives."""
    if combiner in ("add", "mul"):
        return int(combiner == "mul")
    return extremes(dtype)[combiner == "min"]


def axes_of(shape: Shape) -> tuple[Symbol, ...]:
    """The symbols that stand for a result's indices in `Reindex` and `Iota`."""
    return tuple(dims.index(f"a{axis}", dims.grouped(size)) for axis, size in enumerate(shape))


@dataclass(frozen=True)
class Primitive:
    def expressions(self) -> Shape:
        """The dims among the attributes."""
        return ()


@dataclass(frozen=True)
class Parameter(Primitive):
    """An input of the model, or a state of a loop."""

    name: str


@dataclass(frozen=True)
class Constant(Primitive):
    array: Array

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Constant({self.array.tolist() if self.array.size <= 8 else '...'})"


@dataclass(frozen=True)
class Sizes(Primitive):
    """A small tensor of dims in row-major order, such as the result of Shape."""

    values: Shape

    def expressions(self) -> Shape:
        return self.values


@dataclass(frozen=True)
class Iota(Primitive):
    """Each element is `value`, a function of the element's indices."""

    value: Dim

    def expressions(self) -> Shape:
        return (self.value,)


@dataclass(frozen=True)
class Map(Primitive):
    """A scalar function of broadcast operands. `ir.scalars` lists the functions."""

    function: str


@dataclass(frozen=True)
class Reshape(Primitive):
    """The same elements in row-major order."""


@dataclass(frozen=True)
class Reindex(Primitive):
    """`result[axes] = x[source] if valid else fill`, where fill is a second, scalar operand.

    Transposes, broadcasts, slices, padding and sliding windows are all this.
    """

    source: Shape
    valid: Dim = 1

    def expressions(self) -> Shape:
        return (*self.source, self.valid)


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int


@dataclass(frozen=True)
class Gather(Primitive):
    """`x[indices]`, with one broadcast int64 operand for each axis of x. Indices are clamped."""


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of x, with `updates` written or combined at clamped `indices` in row-major order."""

    combiner: Combiner | None


@dataclass(frozen=True)
class Reduce(Primitive):
    """Joins the elements along `axes`, which stay as sizes of 1."""

    combiner: Combiner
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Contract(Primitive):
    """The sum along `axes` of the product of two broadcast operands, in the result's type.

    Matrix products, einsum and convolutions are all this. The axes stay as sizes of 1.
    """

    axes: tuple[int, ...]


@dataclass(frozen=True)
class BlockProduct(Primitive):
    """A float32 `[rows, columns]` product of integers that have a scale for each block of depth.

    The operands are int8 `[rows, blocks, size]` and its scales `[rows, blocks]`, then the same for
    the columns. Those are constants, and no two values in a block differ by more than 15. The
    size is a power of 2 from 16.
    """


@dataclass(frozen=True)
class Scan(Primitive):
    """Each element joined with all those before it on the last axis."""

    combiner: Combiner


@dataclass(frozen=True)
class Sort(Primitive):
    """Where the first elements of the last axis come from, once it is sorted.

    Ties keep their order, and NaN is the largest value. The result's shape says how many to give.
    """

    descending: bool


@dataclass(frozen=True)
class Find(Primitive):
    """The int64 position of each string among `keys`, or -1. Of keys that repeat, the last counts.

    It is the one primitive that reads strings. All others only move them.
    """

    keys: tuple[str, ...] = field(repr=False)

    def numbers(self) -> dict[str, int]:
        return {key: number for number, key in enumerate(self.keys)}


@dataclass(frozen=True)
class Descend(Primitive):
    """The leaf that each row of x reaches in each decision tree, as int32 `[rows, trees]`.

    After x come the constants `roots`, then each node's `columns`, `thresholds` and `children`.
    From node n, a row goes to `children[n] + (x[row, columns[n]] > thresholds[n])`. A leaf is its
    own child, with a threshold that nothing exceeds. Any other node comes before its children.
    """


@dataclass(frozen=True)
class Effect(Primitive):
    """A primitive that runs in its place, whether or not its results are used."""

    def bound(self) -> tuple[Symbol, ...]:
        """The symbols that get their values here."""
        return ()


@dataclass(frozen=True)
class Bind(Effect):
    """Gives `symbols` the values of an int64 tensor, clamped to their bounds."""

    symbols: tuple[Symbol, ...]

    def bound(self) -> tuple[Symbol, ...]:
        return self.symbols


@dataclass(frozen=True)
class Check(Effect):
    """Raises `error` unless `condition` holds. `values` fill the braces in `problem`."""

    condition: Dim
    problem: str
    values: tuple[Dim | Shape, ...]
    fix: str
    error: type[OnnxJitError] = RunError

    def expressions(self) -> Shape:
        groups = (value if isinstance(value, tuple) else (value,) for value in self.values)
        return (self.condition, *(dim for group in groups for dim in group))

    def failure(self, sizes: Mapping[Symbol, Dim], node: str) -> Exception:
        shown = (
            [dims.substitute(dim, sizes) for dim in value]
            if isinstance(value, tuple)
            else dims.substitute(value, sizes)
            for value in self.values
        )
        return self.error(self.problem.format(*shown), self.fix, node)


USUAL = "usual sizes"
"""The name that all of `assume`'s guesses share: when one fails, none is made any more."""

FINITE = "finite numbers"
"""What a kernel assumes when its shortcut would let an infinity or a NaN spread."""

BRIEF = "brief pieces"
"""What a kernel assumes when it cannot be stopped in the middle of a row or a sum."""


class GuardFailed(Exception):
    """The code assumed something that is false in this run. Another variant must take over."""

    def __init__(self, assumption: str) -> None:
        self.assumption = assumption


@dataclass(frozen=True)
class Guard(Effect):
    """Leaves this variant of the model unless `condition` holds."""

    condition: Dim
    assumption: str

    def expressions(self) -> Shape:
        return (self.condition,)

    def failure(self, sizes: Mapping[Symbol, Dim], node: str) -> Exception:
        return GuardFailed(self.assumption)


@dataclass(frozen=True)
class Host(Effect):
    """Calls a NumPy function. `symbols` are the sizes of its results that only it can tell."""

    function: Callable[..., Any]
    symbols: tuple[Symbol, ...]

    def bound(self) -> tuple[Symbol, ...]:
        return self.symbols


@dataclass(frozen=True)
class Extend(Effect):
    """A `Concat` in place. The first operand is an input that has room to spare along `axis`.

    The result is as much of it as the result's shape says, once the second operand has been
    written to the end of that part. Nothing else may read the elements that are written.
    """

    axis: int


@dataclass(frozen=True)
class If(Effect):
    """Runs one of two graphs. The operands are the outer tensors that they read.

    `symbols` are the sizes of the results on which the branches differ.
    """

    condition: Dim
    branches: tuple[Graph, Graph]
    symbols: tuple[Symbol, ...]

    def expressions(self) -> Shape:
        return (self.condition,)

    def bound(self) -> tuple[Symbol, ...]:
        return self.symbols


@dataclass(frozen=True)
class Loop(Effect):
    """Runs `body` up to `limit` times, while its first state, a boolean scalar, is true.

    The operands are the first states, then the outer tensors that the body reads. The body's
    results are the next states, then rows. The loop's are the last states, then the rows stacked.
    `trip` counts from 0, and ends as the number of trips. `symbols` are the sizes of states that
    change between trips, and the sizes of rows that only the body can tell (0 without a trip).
    """

    limit: Dim
    body: Graph
    trip: Symbol
    symbols: tuple[Symbol, ...]

    def expressions(self) -> Shape:
        return (self.limit,)

    def bound(self) -> tuple[Symbol, ...]:
        return (self.trip, *self.symbols)


def subgraphs(primitive: Primitive) -> tuple[Graph, ...]:
    if isinstance(primitive, If):
        return primitive.branches
    return (primitive.body,) if isinstance(primitive, Loop) else ()


TOO_LARGE = Check(
    0,
    "a value of shape {} would have more elements than any memory holds.",
    (),
    "check the sizes that reach this node, and feed smaller ones.",
)

UNEVEN_ROWS = Check(
    0,
    "a scan output changed its shape between trips.",
    (),
    "give each scan output the same shape on every trip, or collect them in a sequence.",
)
"""What a loop raises when it cannot stack its rows."""
