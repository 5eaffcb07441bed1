"""The tensor graph: nodes that apply primitives to symbolic tensors, in the order they run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import TypeAlias

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import DType
from onnxjit.ir.primitives import Constant, Primitive, subgraphs

TensorType: TypeAlias = tuple[DType, Shape]


def _map(function: str, *operands: Operand) -> Tensor:
    from onnxjit.ir.elementwise import apply  # That module builds on this one.

    return apply(function, *operands)


class Tensor:
    """A value that the model will compute. Arithmetic on it adds nodes to the graph being traced.

    `==` is identity: compare elements with `equal`. `/` on integers rounds towards zero.
    """

    __slots__ = ("dtype", "node", "shape")
    __array_ufunc__ = None

    def __init__(self, node: Node, dtype: DType, shape: Shape) -> None:
        self.node = node
        self.dtype = dtype
        self.shape = shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def type(self) -> TensorType:
        return self.dtype, self.shape

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a symbolic tensor has no truth value")

    def __add__(self, other: Operand) -> Tensor:
        return _map("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return _map("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return _map("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return _map("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return _map("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return _map("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return _map("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return _map("div", other, self)

    def __neg__(self) -> Tensor:
        return _map("neg", self)

    def __abs__(self) -> Tensor:
        return _map("abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return _map("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return _map("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return _map("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return _map("less_equal", other, self)

    def __and__(self, other: Operand) -> Tensor:
        return _map("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return _map("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return _map("xor", self, other)

    def __invert__(self) -> Tensor:
        return _map("not", self)

    def __lshift__(self, other: Operand) -> Tensor:
        return _map("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return _map("shift_right", self, other)


Operand: TypeAlias = Tensor | Dim | float


class Node:
    """One use of a primitive. `origin` names the ONNX node that it came from."""

    __slots__ = ("inputs", "origin", "outputs", "primitive")

    def __init__(
        self,
        primitive: Primitive,
        inputs: tuple[Tensor, ...],
        types: list[TensorType],
        origin: str = "",
    ) -> None:
        self.primitive = primitive
        self.inputs = inputs
        self.outputs = tuple(Tensor(self, dtype, shape) for dtype, shape in types)
        self.origin = origin

    def symbols(self) -> frozenset[Symbol]:
        """The run-time sizes that this node's attributes and result shapes mention."""
        sizes = (size for output in self.outputs for size in output.shape)
        found = dims.symbols_in((*self.primitive.expressions(), *sizes))
        return frozenset(symbol for symbol in found if symbol.extent is None)


@dataclass(eq=False)
class Graph:
    """Constants belong to no graph, and a subgraph may read the tensors of those around it."""

    parameters: list[Tensor] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)

    def captured(self) -> list[Tensor]:
        """The outer tensors that this graph reads."""
        own = {*self.nodes, *(parameter.node for parameter in self.parameters)}
        read = (*(x for node in self.nodes for x in node.inputs), *self.results)
        outer = (x for x in read if x.node not in own)
        return list({x: 0 for x in outer if not isinstance(x.node.primitive, Constant)})

    def __str__(self) -> str:
        return "\n".join(_lines(self, {}, ""))


def _lines(graph: Graph, names: dict[Tensor, str], indent: str) -> Iterator[str]:
    def name(x: Tensor) -> str:
        if isinstance(constant := x.node.primitive, Constant):
            return str(constant.array.tolist()) if constant.array.size <= 4 else f"const {x}"
        return names.setdefault(x, f"%{len(names)}")

    def declare(tensors: list[Tensor] | tuple[Tensor, ...]) -> str:
        return ", ".join(f"{name(x)}: {x}" for x in tensors)

    yield f"{indent}graph({declare(graph.parameters)}):"
    for node in graph.nodes:
        kind = node.primitive
        shown = [f.name for f in fields(kind) if f.name not in ("branches", "body", "fix", "error")]
        arguments = [*map(name, node.inputs), *(f"{f}={getattr(kind, f)!r}" for f in shown)]
        target = f"{declare(node.outputs)} = " if node.outputs else ""
        yield f"{indent}  {target}{type(kind).__name__}({', '.join(arguments)})"
        for subgraph in subgraphs(kind):
            yield from _lines(subgraph, names, indent + "    ")
    yield f"{indent}  return {', '.join(map(name, graph.results))}"
