"""Lowers a tensor graph to a program, with one kernel for each value that needs a buffer."""

from collections.abc import Sequence

import numpy as np

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import UINT8, UINT16, UINT32, Array
from onnxjit.ir.graph import Graph, Node, Tensor
from onnxjit.ir.scalars import LAID_OUT
from onnxjit.ir.trace import known
from onnxjit.kernels import nests
from onnxjit.kernels import program as k
from onnxjit.kernels.contraction import lower_block_product, lower_contraction
from onnxjit.kernels.placement import INLINABLE, scalars_to_load, stored_values
from onnxjit.kernels.scalar import Buffer, Fold
from onnxjit.kernels.values import Storage, Values, broadcast, layout


def lower(graph: Graph, *, fuse: bool) -> k.Program:
    lowering = _Lowering(fuse)
    inputs = {}
    for x in graph.parameters:
        assert isinstance(x.node.primitive, p.Parameter)
        inputs[x.node.primitive.name] = lowering.place(x, Buffer(x.dtype, x.shape, "input"))
    lowering.graph(graph)
    outputs = lowering.owned(graph.results)
    return k.Program(
        inputs, lowering.values.steps, list(zip(outputs, (y.shape for y in graph.results)))
    )


def _sizes(
    symbols: Sequence[Symbol], formal: Sequence[Tensor], actual: Sequence[Tensor]
) -> dict[Symbol, Dim]:
    """The value of each symbol that stands for a size of `formal`."""
    pairs = (pair for x, y in zip(formal, actual) for pair in zip(x.shape[::-1], y.shape[::-1]))
    return {size: value for size, value in pairs if isinstance(size, Symbol) and size in symbols}


def _tree_records(*tables: Tensor) -> Array:
    """Each node in as few bytes as the forest allows, which is usually eight."""
    columns, thresholds, children = (np.asarray(known(table)) for table in tables)
    links = {"column": columns, "step": children - np.arange(len(children))}
    types = [(name, UINT16 if x.max(initial=0) < 2**16 else UINT32) for name, x in links.items()]
    records = np.zeros(
        len(children), np.dtype([("threshold", thresholds.dtype), *types], align=True)
    )
    for name, values in {"threshold": thresholds, **links}.items():
        records[name] = values
    return records


class _Lowering:
    def __init__(self, fuse: bool) -> None:
        self.fuse = fuse
        self.values = Values()

    def add(self, *steps: k.Step) -> None:
        self.values.steps += steps

    def place(self, x: Tensor, buffer: Buffer | None = None) -> Buffer:
        buffer = buffer or Buffer(x.dtype, x.shape, origin=x.node.origin)
        self.values.storage[x] = Storage.dense(buffer, x.shape)
        return buffer

    def owned(self, results: Sequence[Tensor]) -> list[Buffer]:
        """A dense buffer for each result, that the current steps made and that no other has."""
        spare = {buffer for step in k.every_step(self.values.steps) for buffer in step.writes()}
        buffers = []
        for x in results:
            steps_before = len(self.values.steps)
            buffer = self.values.dense(x)
            fresh = (
                len(self.values.steps) > steps_before and buffer in self.values.steps[-1].writes()
            )
            if not (fresh or (buffer in spare and buffer.size == Buffer(x.dtype, x.shape).size)):
                buffer = self.values.store(x, range(x.rank)).buffer
            spare.discard(buffer)
            buffers.append(buffer)
        return buffers

    def graph(self, graph: Graph) -> None:
        stored, results = stored_values(graph, fuse=self.fuse), set(graph.results)
        self.values.loaded |= scalars_to_load(graph)
        for node in graph.nodes:
            if isinstance(node.primitive, p.Effect):
                self.effect(node)
                continue
            (x,) = node.outputs
            if node.primitive == p.Map(LAID_OUT):
                self.place(x, self.values.dense(node.inputs[0]))
            elif x in stored:
                order = range(x.rank) if x in results else None
                self.values.storage[x] = self.values.store(x, order)
            elif not isinstance(node.primitive, INLINABLE):
                self.values.storage[x] = self.kernel(node, x)

    def kernel(self, node: Node, x: Tensor) -> Storage:
        values, first = self.values, node.inputs[0]
        loops, index = nests.new_loops("i", x.shape)
        result = Storage.dense(Buffer(x.dtype, x.shape), x.shape)
        match node.primitive:
            case p.Contract(axes):
                return lower_contraction(values, node, axes)
            case p.BlockProduct():
                return lower_block_product(values, node)
            case p.Reduce(combiner, axes):
                lengths = [size if axis in axes else 1 for axis, size in enumerate(first.shape)]
                inner, offsets = nests.new_loops("k", lengths)
                body = values.at(first, tuple(i + j for i, j in zip(index, offsets)))
                return values.write(
                    x, loops, index, nests.tidy_fold(Fold(x.dtype, combiner, inner, body))
                )
            case p.Scatter(combiner):
                result = values.store(first, range(x.rank))
                _, updates, *indices = node.inputs
                loops, index = nests.new_loops("i", updates.shape)
                target = result.look_up(
                    x.shape, [values.at(y, broadcast(y, index)) for y in indices]
                )
                values.launch(
                    k.Scatter(k.Store(loops, target, values.at(updates, index)), combiner),
                    node.origin,
                )
            case p.Scan(combiner):
                value = values.at(first, index)
                result = Storage.dense(result.buffer, x.shape, layout(loops, index, value))
                last = (dims.index("last", 1),) if x.shape[-1] == 1 else loops[-1:]
                outer = nests.ordered_by(
                    result.load(index), tuple(i for i in loops if i not in last)
                )
                store = k.Store(outer + last, result.load(index), value)
                values.launch(k.Scan(store, combiner), node.origin)
            case p.Sort(descending):
                sizes = dims.product(x.shape[:-1]), first.shape[-1], x.shape[-1]
                values.launch(
                    k.Sort(values.dense(first), result.buffer, *sizes, descending), node.origin
                )
            case p.Find():
                self.add(k.CallHost(node, [values.dense(first)], [result.buffer]))
            case p.Descend():
                features = values.dense(first)
                if features.shape != first.shape:
                    features = values.store(first, (0, 1)).buffer
                records = _tree_records(*node.inputs[2:])
                tables = values.dense(node.inputs[1]), Buffer.holding(records.view(UINT8))
                values.launch(
                    k.Descend(features, *tables, records.dtype, result.buffer), node.origin
                )
        return result

    def effect(self, node: Node) -> None:
        match effect := node.primitive:
            case p.Check() | p.Guard():
                self.add(k.Verify(node))
            case p.Bind(symbols):
                self.add(k.Read(self.values.dense(node.inputs[0]), symbols))
            case p.Host():
                inputs = [self.values.dense(x) for x in node.inputs]
                self.add(k.CallHost(node, inputs, [self.place(y) for y in node.outputs]))
            case p.Extend(axis):
                (room, new), (whole,) = node.inputs, node.outputs
                storage = self.values.storage[whole] = self.values.storage[room]
                self.values.write_part(
                    new, storage, axis, whole.shape[axis] - new.shape[axis], node
                )
            case p.If():
                self.branch(node, effect)
            case p.Loop():
                self.loop(node, effect)

    def branch(self, node: Node, effect: p.If) -> None:
        targets = [self.place(y) for y in node.outputs]
        bodies = []
        for graph in effect.branches:
            with self.values.nested() as steps:
                self.graph(graph)
                self.add(*map(k.Move, self.owned(graph.results), targets))
                self.add(k.Assign(_sizes(effect.symbols, node.outputs, graph.results)))
            bodies.append(steps)
        self.add(k.Branch(effect.condition, *bodies))

    def loop(self, node: Node, effect: p.Loop) -> None:
        body, count = effect.body, len(effect.body.parameters)
        buffers = [self.place(y) for y in node.outputs]
        for parameter, first, state in zip(body.parameters, node.inputs, buffers):
            self.add(k.Move(self.values.store(first, range(first.rank)).buffer, state))
            self.place(parameter, state)
        starts = _sizes(effect.symbols, body.parameters, node.inputs)
        self.add(k.Assign(dict.fromkeys(effect.symbols, dims.total(())) | starts))
        with self.values.nested() as steps:
            self.graph(body)
            for row, stack, buffer in zip(
                body.results[count:], node.outputs[count:], buffers[count:]
            ):
                steady = _sizes(effect.symbols, [stack], [row])
                self.add(
                    k.Append(
                        self.values.dense(row), row.shape, buffer, effect.trip, steady, node.origin
                    )
                )
            changed = [i for i in range(count) if body.results[i] is not body.parameters[i]]
            following = self.owned([body.results[i] for i in changed])
            self.add(*(k.Move(source, buffers[i]) for source, i in zip(following, changed)))
            self.add(k.Assign(_sizes(effect.symbols, body.parameters, body.results)))
        states = [buffers[i] for i in changed]
        self.add(k.Repeat(effect.trip, effect.limit, buffers[0], steps, buffers[count:], states))
