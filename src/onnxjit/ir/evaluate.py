"""One NumPy evaluator for each primitive.

It folds constants, runs `optimize="none"`, and is the oracle that generated code is tested against.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from onnxjit.errors import OnnxJitError, RunError
from onnxjit.ir import dims, scalars
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Call, Dim, Shape, Symbol
from onnxjit.ir.dtypes import OBJECT, Array, DType, is_float, widened
from onnxjit.ir.graph import Graph, Node, Tensor, TensorType

Bindings = dict[Symbol, int]

_CALLS: dict[str, Callable[..., Any]] = {
    "div": lambda a, b: a // np.maximum(b, 1),
    "min": np.minimum,
    "max": np.maximum,
    "nonnegative": lambda a: np.asarray(a >= 0, np.int64),
    "group": lambda a: a,
}


def run(graph: Graph, arguments: Sequence[Array]) -> list[Array]:
    """The results of `graph`. Its parameters' symbolic sizes are read from `arguments`."""
    evaluator = Evaluator()
    for parameter, array in zip(graph.parameters, arguments, strict=True):
        evaluator.bind(dims.symbols_in(parameter.shape), parameter.shape, array.shape)
    return evaluator.graph(graph, arguments)


class within_memory:
    """Reports a lack of memory as an error of the node `origin`.

    `contextmanager` would double the cost of a host step.
    """

    def __init__(self, origin: str) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, MemoryError):
            problem = f"it needs more memory than there is ({error})."
            fix = "feed a smaller batch or a shorter input."
            raise RunError(problem, fix, self._origin) from error
        if isinstance(error, OnnxJitError):
            error.node = error.node or self._origin


class Evaluator:
    def __init__(self) -> None:
        self.sizes: Bindings = {}
        self.values: dict[Tensor, Array] = {}

    def bind(self, symbols: Iterable[Symbol], shape: Shape, actual: tuple[int, ...]) -> None:
        found = dict(zip(shape, actual, strict=True))
        self.sizes.update((symbol, found[symbol]) for symbol in symbols if symbol in found)

    def value(self, x: Tensor) -> Array:
        source = x.node.primitive
        return source.array if isinstance(source, p.Constant) else self.values[x]

    def graph(self, graph: Graph, arguments: Sequence[Array]) -> list[Array]:
        self.values.update(zip(graph.parameters, arguments, strict=True))
        uses = Counter([*graph.results, *(x for node in graph.nodes for x in node.inputs)])
        own = set(graph.nodes)
        for node in graph.nodes:
            with within_memory(node.origin):
                self.values.update(zip(node.outputs, self.node(node), strict=True))
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x] and x.node in own:
                    del self.values[x]
        return [self.value(x) for x in graph.results]

    def node(self, node: Node) -> list[Array]:
        inputs = [self.value(x) for x in node.inputs]
        match primitive := node.primitive:
            case p.Check() | p.Guard():
                if not dims.evaluate(primitive.condition, self.sizes):
                    raise primitive.failure(self.sizes, node.origin)
                return []
            case p.Bind(symbols):
                for symbol, value in zip(symbols, inputs[0].ravel().tolist(), strict=True):
                    self.sizes[symbol] = min(max(value, symbol.low), symbol.high)
                return []
            case p.Host(function, symbols):
                known = {**self.sizes, **dict.fromkeys(symbols, -1)}
                types = [(y.dtype, concrete(y.shape, known)) for y in node.outputs]
                results = call_host(function, inputs, types)
                for output, result in zip(node.outputs, results):
                    self.bind(symbols, output.shape, result.shape)
                return results
            case p.Extend(axis):
                room, new = (np.moveaxis(x, axis, 0) for x in inputs)
                stop = dims.evaluate(node.outputs[0].shape[axis], self.sizes)
                room[stop - len(new) : stop] = new
                return [np.moveaxis(room[:stop], 0, axis)]
            case p.If(condition, branches, symbols):
                results = self.graph(branches[not dims.evaluate(condition, self.sizes)], [])
                for output, result in zip(node.outputs, results, strict=True):
                    self.bind(symbols, output.shape, result.shape)
                return results
            case p.Loop():
                return self.loop(node, primitive, inputs)
        return [compute(primitive, inputs, node.outputs[0].type, self.sizes)]

    def loop(self, node: Node, loop: p.Loop, inputs: list[Array]) -> list[Array]:
        count = len(loop.body.parameters)
        states, stacks = inputs[:count], node.outputs[count:]
        trips: list[list[Array]] = []
        limit = dims.evaluate(loop.limit, self.sizes)
        self.sizes.update(dict.fromkeys(loop.symbols, 0))
        while True:
            self.sizes[loop.trip] = len(trips)
            for parameter, state in zip(loop.body.parameters, states):
                self.bind(loop.symbols, parameter.shape, state.shape)
            if len(trips) >= limit or not states[0]:
                break
            results = self.graph(loop.body, states)
            states = results[:count]
            trips.append(results[count:])
        for position, stack in enumerate(stacks):
            rows = [trip[position] for trip in trips]
            if len({row.shape for row in rows}) > 1:
                raise p.UNEVEN_ROWS.failure(self.sizes, node.origin)
            if rows:
                self.bind(loop.symbols, stack.shape[1:], rows[0].shape)
            empty = np.empty((0, *concrete(stack.shape[1:], self.sizes)), stack.dtype)
            states.append(np.stack(rows) if rows else empty)
        return states


def concrete(shape: Shape, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple(dims.evaluate(size, sizes) for size in shape)


def call_host(
    function: Callable[..., Any],
    inputs: list[Array],
    types: Sequence[tuple[DType, tuple[int, ...]]],
) -> list[Array]:
    """Calls a host function, and holds it to its declared types. A size of -1 may be any."""
    returned = function(*inputs)
    results = list(map(np.asarray, returned if isinstance(returned, tuple) else (returned,)))
    if len(results) == len(types):
        for position, (dtype, shape) in enumerate(types):
            if (result := results[position]).shape != shape and not _fits(result.shape, shape):
                break
            results[position] = result.astype(dtype, copy=False)
        else:
            return results
    shapes = [result.shape for result in results]
    declared = [tuple(None if size < 0 else size for size in shape) for _, shape in types]
    problem = f"its function returned shapes {shapes}, but declared {declared}."
    raise RunError(problem, "make the function and its declared result types agree.")


def _fits(actual: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    return len(actual) == len(declared) and all(n in (m, -1) for m, n in zip(actual, declared))


def compute(
    primitive: p.Primitive, inputs: list[Array], result: TensorType, sizes: Mapping[Symbol, int]
) -> Array:
    """The result of a primitive that has no effect."""
    dtype, shape = result[0], concrete(result[1], sizes)
    if math.prod(filter(None, shape)) > dims.MOST_ELEMENTS:
        raise replace(p.TOO_LARGE, values=(shape,)).failure({}, "")
    if 0 in shape:
        return np.empty(shape, dtype)
    match primitive:
        case p.Sizes(values):
            wrapped = [value % 2**64 for value in concrete(values, sizes)]
            return np.array(wrapped, np.uint64).astype(dtype).reshape(shape)
        case p.Iota(value):
            grid = _grid(result[1], shape, sizes)
            return np.broadcast_to(np.asarray(on_grid(value, grid), dtype), shape)
        case p.Map(function):
            return scalars.compute(function, inputs, dtype)
        case p.Reshape():
            return inputs[0].reshape(shape)
        case p.Reindex():
            return _reindex(primitive, inputs, result[1], shape, sizes)
        case p.Concat(axis):
            return np.concatenate(inputs, axis)
        case p.Gather():
            x, *indices = inputs
            return _pick(x, indices, shape)
        case p.Scatter(combiner):
            return _scatter(combiner, *inputs)
        case p.Reduce(combiner, axes):
            wide = widened(dtype)
            reduce = scalars.FUNCTIONS[combiner].reduce  # type: ignore[attr-defined]
            first = p.neutral(combiner, wide)
            with np.errstate(all="ignore"):
                total = reduce(inputs[0].astype(wide), axes, wide, keepdims=True, initial=first)
                return np.asarray(total, dtype)
        case p.Contract(axes):
            return _contract(inputs[0], inputs[1], axes, dtype).reshape(shape)
        case p.BlockProduct():
            a, b = (
                (x * scales[..., None]).reshape(len(x), -1)
                for x, scales in (inputs[:2], inputs[2:])
            )
            return np.asarray(a @ b.T, dtype)
        case p.Scan(combiner):
            accumulate = scalars.FUNCTIONS[combiner].accumulate  # type: ignore[attr-defined]
            with np.errstate(all="ignore"):
                return np.asarray(accumulate(inputs[0], -1, widened(dtype)), dtype)
        case p.Sort(descending):
            keys = inputs[0].astype(widened(inputs[0].dtype))
            if not descending:
                return np.argsort(keys, stable=True)[..., : shape[-1]]
            order = keys.shape[-1] - 1 - np.argsort(keys[..., ::-1], stable=True)
            return np.asarray(order[..., ::-1][..., : shape[-1]])
        case p.Find() as find:
            found = map(find.numbers().get, inputs[0].ravel().tolist(), repeat(-1))
            return np.fromiter(found, dtype).reshape(shape)
        case p.Descend():
            return _descend(*inputs)
    raise AssertionError(primitive)


def _grid(
    symbolic: Shape, shape: tuple[int, ...], sizes: Mapping[Symbol, int]
) -> dict[Symbol, Any]:
    return {**sizes, **dict(zip(p.axes_of(symbolic), np.indices(shape, sparse=True)))}


def on_grid(dim: Dim, grid: Mapping[Symbol, Any]) -> Any:
    """`dim`, where symbols stand for arrays that broadcast."""
    if isinstance(dim, Symbol):
        return grid[dim]
    if isinstance(dim, Call):
        return _CALLS[dim.function](*(on_grid(arg, grid) for arg in dim.args))
    return sum(
        factor * math.prod(on_grid(atom, grid) for atom in monomial)
        for monomial, factor in dims.terms(dim).items()
    )


def _reindex(
    view: p.Reindex,
    inputs: list[Array],
    symbolic: Shape,
    shape: tuple[int, ...],
    sizes: Mapping[Symbol, int],
) -> Array:
    x, axes = inputs[0], p.axes_of(symbolic)
    if view.valid == 1 and x.dtype != OBJECT:
        source = [dims.substitute(index, sizes) for index in view.source]
        offset = dims.total(index * step for index, step in zip(source, x.strides))
        steps = [dims.stride(offset, axis) if n > 1 else 0 for axis, n in zip(axes, shape)]
        if all(isinstance(step, int) for step in steps):
            first = concrete(tuple(source), dict.fromkeys(axes, 0))
            onwards: Any = (*(slice(start, None) for start in first), ...)
            corner = x[onwards].view(f"u{x.itemsize}")
            strided = np.lib.stride_tricks.as_strided(corner, shape, steps, writeable=False)  # type: ignore[arg-type]
            return strided.view(x.dtype)
    grid = _grid(symbolic, shape, sizes)
    picked = _pick(x, [on_grid(index, grid) for index in view.source], shape)
    return picked if view.valid == 1 else np.where(on_grid(view.valid, grid), picked, inputs[1])


def _clamped(x: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
    return tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, x.shape, strict=True))


def _pick(x: Array, indices: Sequence[Array], shape: tuple[int, ...]) -> Array:
    if x.size == 0:
        return np.zeros(shape, x.dtype)
    return np.broadcast_to(x[_clamped(x, indices)] if indices else x, shape)


def _scatter(combiner: p.Combiner | None, x: Array, updates: Array, *indices: Array) -> Array:
    result = x.copy()
    places = tuple(np.broadcast_to(index, updates.shape).ravel() for index in _clamped(x, indices))
    if combiner is None:
        result[places] = updates.ravel()
    else:
        with np.errstate(all="ignore"):
            scalars.FUNCTIONS[combiner].at(result, places, updates.ravel())  # type: ignore[attr-defined]
    return result


def _descend(x: Array, roots: Array, columns: Array, thresholds: Array, children: Array) -> Array:
    rows = np.arange(len(x))[:, None]
    nodes = np.broadcast_to(roots, (len(x), len(roots)))
    while (children[nodes] != nodes).any():
        nodes = children[nodes] + (x[rows, columns[nodes]] > thresholds[nodes])
    return nodes


def _contract(a: Array, b: Array, summed: tuple[int, ...], dtype: DType) -> Array:
    shape = np.broadcast_shapes(a.shape, b.shape)
    kept = [axis for axis in range(a.ndim) if axis not in summed]
    rows = [axis for axis in kept if b.shape[axis] == 1]
    columns = [axis for axis in kept if a.shape[axis] == 1 != b.shape[axis]]
    batch = [axis for axis in kept if axis not in rows + columns]
    # BLAS has no integers, and float64 holds any sum of products of bytes exactly.
    small = not is_float(dtype) and a.itemsize == b.itemsize == 1
    wide = np.dtype(np.float64) if small else widened(dtype)

    def matrices(x: Array, *groups: Sequence[int]) -> Array:
        used = [axis for group in groups for axis in group]
        x = np.broadcast_to(x, [shape[axis] if axis in used else 1 for axis in range(x.ndim)])
        x = np.moveaxis(x, used, range(len(used))).astype(wide, copy=False)
        return x.reshape([math.prod(shape[axis] for axis in group) for group in groups])

    with np.errstate(all="ignore"):
        result = matrices(a, batch, rows, summed) @ matrices(b, batch, summed, columns)
        result = (result.astype(np.int64) if small else result).astype(dtype, copy=False)
    order = batch + rows + columns
    return result.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
