"""Branches, loops, and calls to NumPy functions."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxjit.errors import ModelError, OnnxJitError
from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import BOOL, DType
from onnxjit.ir.graph import Graph, Node, Tensor, TensorType
from onnxjit.ir.trace import add_node, constant, current, new_symbol, parameter, subgraph
from onnxjit.ir.views import reshape

Declared = tuple[DType, Sequence[Dim | None]]
"""A host function's result type. None stands for a size that only the function can tell."""

Step = Callable[[Symbol, list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
"""A loop's body: from the trip number and the states, the next states and the rows to stack."""


def _with_new_symbols(types: Sequence[Declared]) -> tuple[list[TensorType], tuple[Symbol, ...]]:
    symbols = []

    def known(size: Dim | None) -> Dim:
        if size is None:
            symbols.append(size := new_symbol())
        return size

    return [(dtype, tuple(map(known, shape))) for dtype, shape in types], tuple(symbols)


def host(
    function: Callable[..., Any], inputs: Sequence[Tensor], *results: Declared
) -> tuple[Tensor, ...]:
    """Calls `function` on NumPy arrays in every run. It returns an array, or a tuple of them.

    Its arguments are read-only, and valid only during the call: it must copy any that it keeps.
    """
    types, symbols = _with_new_symbols(results)
    return add_node(p.Host(function, symbols), inputs, types)


def fail(error: OnnxJitError) -> None:
    """Raises `error` in each run that gets here, rather than now."""
    trace = current()
    problem = error.problem.replace("{", "{{").replace("}", "}}")
    check = p.Check(0, problem, (), error.fix, type(error))
    trace.graph.nodes.append(Node(check, (), [], error.node or trace.origin))


def inline(graph: Graph) -> None:
    """Runs the nodes of a graph from `subgraph` here, unconditionally."""
    current().graph.nodes += graph.nodes


def _inner_symbols(graph: Graph) -> set[Symbol]:
    effects = (node.primitive for node in graph.nodes)
    return {s for effect in effects if isinstance(effect, p.Effect) for s in effect.bound()}


def _outside(size: Dim, inner: set[Symbol]) -> Dim | None:
    return size if dims.symbols_in([size]).isdisjoint(inner) else None


def branch(condition: Dim, if_true: Graph, if_false: Graph) -> tuple[Tensor, ...]:
    """The results of one of two graphs from `subgraph`, which agree in types and ranks."""
    merged: list[Declared] = []
    for a, b in zip(if_true.results, if_false.results, strict=True):
        assert (a.dtype, a.rank) == (b.dtype, b.rank)
        merged.append((a.dtype, [m if m == n else None for m, n in zip(a.shape, b.shape)]))
    types, symbols = _with_new_symbols(merged)
    captured = dict.fromkeys([*if_true.captured(), *if_false.captured()])
    return add_node(p.If(condition, (if_true, if_false), symbols), list(captured), types)


def loop(limit: Dim, states: Sequence[Tensor], step: Step) -> tuple[list[Tensor], list[Tensor]]:
    """Runs `step` exactly `limit` times. Gives the last states, and each row stacked."""
    going = constant(True, BOOL)

    def always(trip: Symbol, before: list[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
        following, rows = step(trip, before[1:])
        return [going, *following], rows

    last, stacks = loop_while(limit, [going, *states], always)
    return last[1:], stacks


def loop_while(
    limit: Dim, states: Sequence[Tensor], step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """As `loop`, but it also stops when the first state, a boolean, is false.

    `step` is traced again, with a symbol in its place, for each size of a state that it changes.
    """
    states = [reshape(states[0], ()), *states[1:]]
    declared: list[Declared] = [x.type for x in states]
    while True:
        types, changing = _with_new_symbols(declared)
        trip = new_symbol("trip")
        with subgraph() as body:
            following, rows = step(trip, [parameter("", *state) for state in types])
            body.results = [reshape(following[0], ()), *following[1:], *rows]
        settled = [_settle(*state) for state in zip(declared, types, body.results)]
        if settled == [(dtype, list(shape)) for dtype, shape in declared]:
            break
        declared = list(settled)
    inner = {trip, *changing, *_inner_symbols(body)}
    row_types, row_sizes = _with_new_symbols(
        [(x.dtype, [_outside(size, inner) for size in x.shape]) for x in rows]
    )
    flags = (x.node.primitive for x in (states[0], body.results[0]))
    counted = all(isinstance(flag, p.Constant) and flag.array for flag in flags)
    trips = dims.larger(limit, 0) if counted else trip
    types += [(dtype, (trips, *shape)) for dtype, shape in row_types]
    primitive = p.Loop(limit, body, trip, changing + row_sizes)
    results = add_node(primitive, [*states, *body.captured()], types)
    return list(results[: len(states)]), list(results[len(states) :])


def _settle(
    declared: Declared, before: TensorType, after: Tensor
) -> tuple[DType, list[Dim | None]]:
    dtype, shape = before
    if (dtype, len(shape)) != (after.dtype, after.rank):
        problem = f"a trip turns a state of {dtype.name}{list(shape)} into {after}."
        raise ModelError(problem, "keep the type and the rank of each loop-carried value.")
    return dtype, [size if a == b else None for size, a, b in zip(declared[1], shape, after.shape)]
