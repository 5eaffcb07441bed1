"""The graph under construction, and what an operator may state or ask about run-time values."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxjit.errors import ModelWarning, OnnxJitError, RunError
from onnxjit.ir import dims, symbolic
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import INT32, INT64, Array, DType
from onnxjit.ir.evaluate import compute
from onnxjit.ir.graph import Graph, Node, Tensor, TensorType

SMALL = 64
"""Tensors of up to this many elements may be shapes, and are worked out while tracing."""

_LONGEST_SIZE = 120
_LONGEST_ELEMENT = 2000
"""In characters. Each product of two expressions can square their length."""

LARGEST_FOLD = 1 << 28
"""The most elements in a value that is worked out while compiling, unless its sources are as large.
A product may take 16 times as many multiplications. Anything larger is left to each run."""


@dataclass
class Trace:
    """`refuted` names the assumptions that this variant of the model must not make."""

    refuted: frozenset[str] = frozenset()
    threads: int = 1
    graph: Graph = field(default_factory=Graph)
    origin: str = ""
    facts: set[Dim] = field(default_factory=set)
    bound: dict[tuple[Tensor, int, int] | Dim, Shape] = field(default_factory=dict)
    sources: dict[Symbol, Tensor] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    symbol_count: int = 0
    guessed: bool = False
    """Whether `decide` has chosen something that a run may prove wrong."""


class NeedsValue(Exception):
    """Tracing cannot go on without the values of these model inputs and sizes."""

    def __init__(self, what: str, inputs: set[str], symbols: set[Symbol]) -> None:
        self.what, self.inputs, self.symbols, self.node = what, inputs, symbols, current().origin


_current: ContextVar[Trace] = ContextVar("trace")
current = _current.get


@contextmanager
def tracing(trace: Trace) -> Iterator[Graph]:
    token = _current.set(trace)
    try:
        yield trace.graph
    finally:
        _current.reset(token)


@contextmanager
def subgraph() -> Iterator[Graph]:
    """Sends nodes to a new graph. What is learnt inside it is forgotten afterwards."""
    trace = current()
    outer = trace.graph, trace.facts, trace.bound, trace.origin
    trace.graph, trace.facts, trace.bound = Graph(), set(trace.facts), dict(trace.bound)
    try:
        yield trace.graph
    finally:
        trace.graph, trace.facts, trace.bound, trace.origin = outer


def new_symbol(name: str = "n", low: int = 0, high: int = dims.LARGEST) -> Symbol:
    trace = current()
    trace.symbol_count += 1
    return Symbol(f"{name if name.isascii() else 'n'}.{trace.symbol_count}", low, high)


def parameter(name: str, dtype: DType, shape: Shape) -> Tensor:
    (x,) = Node(p.Parameter(name), (), [(dtype, shape)]).outputs
    current().graph.parameters.append(x)
    return x


def constant(value: Any, dtype: DType | None = None) -> Tensor:
    with np.errstate(over="ignore"):
        array = np.asarray(value, dtype)
    return Node(p.Constant(array), (), [(array.dtype, array.shape)]).outputs[0]


def from_dims(values: Sequence[Dim], shape: Shape | None = None, dtype: DType = INT64) -> Tensor:
    """A tensor with these elements in row-major order. It is a vector unless `shape` is given."""
    primitive = p.Sizes(tuple(values))
    result = dtype, (len(values),) if shape is None else shape
    if all(isinstance(value, int) for value in values):
        return constant(compute(primitive, [], result, {}))
    return add_node(primitive, (), [result])[0]


def add_node(
    primitive: p.Primitive, inputs: Sequence[Tensor], types: list[TensorType]
) -> tuple[Tensor, ...]:
    trace = current()
    node = Node(primitive, tuple(inputs), types, trace.origin)
    trace.graph.nodes.append(node)
    return node.outputs


def emit(primitive: p.Primitive, inputs: Sequence[Tensor], dtype: DType, shape: Shape) -> Tensor:
    """Applies a primitive that has one result and no effect."""
    trace = current()
    node = Node(primitive, tuple(inputs), [(dtype, shape)], trace.origin)
    sources = [x.node.primitive for x in inputs]
    if all(isinstance(s, p.Constant | p.Sizes) for s in sources) and _is_small(shape):
        arrays = [source.array for source in sources if isinstance(source, p.Constant)]
        if len(arrays) == len(sources) and not node.symbols():
            return constant(compute(primitive, arrays, (dtype, shape), {}))
        values = symbolic.fold(node) if all(_is_small(x.shape) for x in inputs) else None
        if values is not None and all(_is_manageable(value, dtype) for value in values):
            return from_dims(values, shape, dtype)
    trace.graph.nodes.append(node)
    return node.outputs[0]


def _is_small(shape: Shape) -> bool:
    return (
        all(isinstance(size, int) for size in shape) and dims.typical(dims.product(shape)) <= SMALL
    )


def _is_manageable(value: Dim, dtype: DType) -> bool:
    if len(str(value)) > _LONGEST_ELEMENT:
        return False
    return dtype != INT32 or assume(dims.within(value, -(2**31), 2**31))


def require(
    condition: Dim,
    problem: str,
    *values: Dim | Shape,
    fix: str,
    error: type[OnnxJitError] = RunError,
) -> None:
    """Fails, now or while running, unless `condition` holds. `values` fill `problem`'s braces."""
    check = p.Check(condition, problem, values, fix, error)
    if condition == 0:
        raise check.failure({}, current().origin)
    state(check)


def state(effect: p.Check | p.Guard) -> None:
    """Checks the condition in each run that gets here, even if it is sure to fail."""
    trace = current()
    if effect.condition != 1 and effect.condition not in trace.facts:
        trace.facts.add(effect.condition)
        add_node(effect, (), [])


def is_stated(condition: Dim) -> bool:
    """Whether `condition` is provable, or has been checked or guarded on the way here."""
    return condition == 1 or condition in current().facts


def assume(condition: Dim) -> bool:
    """Whether the caller may rely on `condition`, which almost always holds.

    If it does fail in a run, the model is traced again, and then the answer is False.
    """
    trace = current()
    if is_stated(condition):
        return True
    if condition == 0 or p.USUAL in trace.refuted:
        return False
    state(p.Guard(condition, p.USUAL))
    return True


def decide(condition: Dim, guess: bool = True) -> bool:
    """The truth of `condition`, for when a rank or a type hangs on it.

    Each outcome that occurs is compiled as a variant of its own.
    """
    if isinstance(condition, int):
        return bool(condition)
    name, current().guessed = str(condition), True
    outcome = guess != (name in current().refuted)
    state(p.Guard(condition if outcome else 1 - condition, name))
    return outcome


def warn(message: str) -> None:
    """Tells the user, once for each model, of a rule that the current node bends."""
    trace = current()
    text = f"{trace.origin}: {message}"
    if text not in trace.warned:
        trace.warned.add(text)
        warnings.warn(text, ModelWarning, stacklevel=2)


def bind(x: Tensor, low: int = -dims.LARGEST, high: int = dims.LARGEST) -> Shape:
    """A symbol for each element of an int64 tensor, clamped to lie within `low` and `high`."""
    trace = current()
    if (x, low, high) not in trace.bound:
        count = static_int(x.size, "the length of a shape")
        symbols = tuple(new_symbol("n", low, high) for _ in range(count))
        trace.sources.update(dict.fromkeys(symbols, x))
        add_node(p.Bind(symbols), [x], [])
        trace.bound[x, low, high] = symbols
    return trace.bound[x, low, high]


def varies(x: Tensor) -> bool:
    """Whether `x` may differ between runs."""
    seen, pending = {x.node}, [x.node]
    while pending:
        node = pending.pop()
        if isinstance(node.primitive, p.Parameter | p.Effect) or node.symbols():
            return True
        sources = {y.node for y in node.inputs} - seen
        seen |= sources
        pending += sources
    return False


def _is_affordable(x: Tensor) -> bool:
    seen, pending, stored, largest = {x}, [x], 0, 0
    while pending:
        node = (top := pending.pop()).node
        count = dims.typical(top.size)
        if isinstance(node.primitive, p.Constant):
            stored += top.dtype.itemsize * count
        elif isinstance(node.primitive, p.Contract):
            sizes = zip(*(map(dims.typical, y.shape) for y in node.inputs))
            count = max(count, math.prod(map(max, sizes)) // 16)
        largest = max(largest, count)
        pending += [y for y in dict.fromkeys(node.inputs) if y not in seen]
        seen.update(node.inputs)
    return largest <= max(LARGEST_FOLD, 8 * stored)


def known(x: Tensor) -> Array | None:
    """The value of `x`, if it is the same in every run and not too much to work out now."""
    if varies(x) or not _is_affordable(x):
        return None
    values: dict[Tensor, Array] = {}
    pending = [x]
    while pending:
        node = (top := pending[-1]).node
        if missing := [y for y in node.inputs if y not in values]:
            pending += missing
        elif isinstance(node.primitive, p.Constant):
            values[pending.pop()] = node.primitive.array
        else:
            inputs = [values[y] for y in node.inputs]
            values[pending.pop()] = compute(node.primitive, inputs, top.type, {})
    return values[x]


def static(x: Tensor, what: str) -> Array:
    """The value of `x`, for when a rank or the graph's structure hangs on it.

    If it comes from a model input, the model is compiled for each value that this input takes.
    """
    value = known(x)
    if value is None:
        raise _needs(what, [x], frozenset())
    return value


def static_int(dim: Dim, what: str) -> int:
    """As `static`, for a size."""
    if isinstance(dim, int):
        return dim
    raise _needs(what, [], dim.symbols)


def _needs(what: str, tensors: list[Tensor], symbols: frozenset[Symbol]) -> NeedsValue:
    needs = NeedsValue(what, set(), set())
    seen: set[Node] = set()
    while tensors or symbols:
        needs.symbols |= symbols
        tensors += [current().sources[s] for s in symbols if s in current().sources]
        nodes = {x.node for x in tensors} - seen
        seen |= nodes
        needs.inputs |= {n.primitive.name for n in nodes if isinstance(n.primitive, p.Parameter)}
        tensors = [x for node in nodes for x in node.inputs]
        symbols = frozenset().union(*(node.symbols() for node in nodes)) - needs.symbols
    return needs


def named(size: Dim) -> Dim:
    """A size that is known not to be negative, as a new symbol if its expression is unwieldy."""
    if len(str(size)) <= _LONGEST_SIZE:
        # Left as it is, a sum can still cancel against others.
        return (
            size
            if len(dims.terms(size)) > 1 and is_stated(dims.at_most(0, size))
            else dims.larger(size, 0)
        )
    return as_symbol(size)


def as_symbol(size: Dim) -> Dim:
    """A symbol for a size. One expression gets one symbol, so equal sizes stay provably equal."""
    trace = current()
    if isinstance(size, int):
        return size
    if size not in trace.bound:
        trace.bound[size] = bind(from_dims([size]), low=0)
    return trace.bound[size][0]
