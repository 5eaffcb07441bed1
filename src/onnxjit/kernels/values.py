"""Turns a tensor and an index into a scalar expression, and stores tensors in buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import INT64, OBJECT, UINT8, Array, is_narrow
from onnxjit.ir.graph import Node, Tensor
from onnxjit.kernels import nests
from onnxjit.kernels.program import Kernel, Launch, Loops, Step, Store
from onnxjit.kernels.scalar import Apply, Buffer, Literal, Load, Lookup, Position, Scalar, choose


@dataclass(frozen=True)
class Storage:
    """Where a tensor's elements are."""

    buffer: Buffer
    strides: Shape
    start: Dim = 0

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Storage:
        """Without gaps, with the axes of `order` from slowest to fastest. Others have size 1."""
        strides: list[Dim] = [0] * len(shape)
        stride: Dim = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = 0 if shape[axis] == 1 else stride
            stride *= dims.grouped(shape[axis])
        return Storage(buffer, tuple(strides))

    def load(self, index: Shape) -> Load:
        offset = dims.total(i * stride for i, stride in zip(index, self.strides, strict=True))
        return Load(self.buffer.dtype, self.buffer, self.start + offset)

    def look_up(self, shape: Shape, indices: Sequence[Scalar]) -> Load:
        """The element at computed indices, which are clamped."""
        plain: list[Dim] = []
        lookups = []
        for index, size, stride in zip(indices, map(dims.grouped, shape), self.strides):
            if isinstance(index, Position | Literal):
                value = index.value if isinstance(index, Position) else int(index.value)
                plain.append(dims.larger(dims.smaller(value, size - 1), 0))
            else:
                plain.append(0)
                lookups += [Lookup(index, size, stride)] if stride != 0 else []
        return Load(self.buffer.dtype, self.buffer, self.load(tuple(plain)).offset, tuple(lookups))


def broadcast(x: Tensor, index: Shape) -> Shape:
    return tuple(0 if size == 1 else i for size, i in zip(x.shape, index, strict=True))


def source_index(view: Node, index: Shape) -> Shape:
    """Where an element of a Reshape or a Reindex lies in its input."""
    shape = view.outputs[0].shape
    if isinstance(view.primitive, p.Reindex):
        at = dict(zip(p.axes_of(shape), index))
        return tuple(dims.substitute(source, at) for source in view.primitive.source)
    # Taking apart only the runs of axes that change keeps the divisions few.
    source = view.inputs[0].shape
    result: list[Dim] = []
    start = 0
    for end in range(1, len(shape) + 1):
        covered, size = dims.product(shape[start:end]), dims.product(())
        for stop in range(len(result), len(source)):
            size *= source[stop]
            if size == covered != 0:
                position = dims.flatten(index[start:end], shape[start:end])
                result += _apart(position, source[len(result) : stop + 1])
                start = end
                break
    rest = _apart(dims.flatten(index[start:], shape[start:]), source[len(result) :])
    return (*result, *rest)


def _apart(position: Dim, sizes: Shape) -> Shape:
    """As `unflatten`, but an axis of size 1 takes no part of a position that lies in padding."""
    found = iter(dims.unflatten(position, [size for size in sizes if size != 1]))
    return tuple(0 if size == 1 else next(found) for size in sizes)


def _progression(array: Array, index: Shape) -> Dim | None:
    """The element at `index`, if `array` merely counts along one axis, as a folded Iota does."""
    if array.dtype != INT64 or array.size < 2 or array.size != max(array.shape):
        return None
    values = array.ravel()
    if (np.diff(values) != 1).any() or not 0 <= values[0] < 2**31:
        return None
    return int(values[0]) + index[array.shape.index(array.size)]


class Values:
    """`storage` has the tensors that are in memory. Kernels are added to `steps`.

    Scalar constants are written into the code, apart from those in `loaded`.
    """

    def __init__(self) -> None:
        self.storage: dict[Tensor, Storage] = {}
        self.steps: list[Step] = []
        self.loaded: set[Tensor] = set()
        self.copies: dict[tuple[Tensor, object], Storage] = {}
        self._constants: dict[int, Storage] = {}
        self._known: dict[tuple[Tensor, Shape], Scalar] = {}
        self._origins: dict[str, None] = {}

    @contextmanager
    def nested(self) -> Iterator[list[Step]]:
        """Collects steps that may not run, so that no later step relies on their copies."""
        outer = self.steps, self.copies
        self.steps, self.copies = [], dict(self.copies)
        yield self.steps
        self.steps, self.copies = outer

    @contextmanager
    def reading(self, x: Tensor, storage: Storage) -> Iterator[None]:
        """Reads `x` from another place for a while."""
        usual = self.storage.pop(x, None)
        self.storage[x], self._known = storage, {}
        yield
        self._known = {}
        del self.storage[x]
        if usual:
            self.storage[x] = usual

    def launch(self, kernel: Kernel, origin: str = "") -> None:
        origins = tuple(filter(None, {**self._origins, origin: None}))
        self.steps.append(step := Launch(kernel, origins))
        for buffer in step.writes():
            buffer.origin = origin
        self._known, self._origins = {}, {}

    def at(self, x: Tensor, index: Shape) -> Scalar:
        if (x, index) not in self._known:
            self._known[x, index] = self._compute(x, index)
        return self._known[x, index]

    def _compute(self, x: Tensor, index: Shape) -> Scalar:
        node = x.node
        if x in self.storage:
            return self.storage[x].load(index)
        match primitive := node.primitive:
            case p.Constant(array):
                if (progression := _progression(array, index)) is not None:
                    return Position(x.dtype, progression)
                if array.size != 1 or x.dtype == OBJECT or x in self.loaded:
                    return self._constant(array).load(index)
                return Literal(x.dtype, (array.view(UINT8) if is_narrow(x.dtype) else array).item())
            case p.Sizes(values):
                place = dims.flatten(index, x.shape)
                picked = (dims.same(place, i) * value for i, value in enumerate(values))
                return Position(x.dtype, dims.total(picked))
            case p.Iota(value):
                return Position(
                    x.dtype, dims.substitute(value, dict(zip(p.axes_of(x.shape), index)))
                )
            case p.Reshape() | p.Reindex(valid=1):
                return self.at(node.inputs[0], source_index(node, index))
            case p.Reindex(valid=valid):
                inside = dims.substitute(valid, dict(zip(p.axes_of(x.shape), index)))
                source, fill = node.inputs
                return choose(inside, self.at(source, source_index(node, index)), self.at(fill, ()))
        self._origins[node.origin] = None
        match primitive:
            case p.Map(function):
                operands = (self.at(y, broadcast(y, index)) for y in node.inputs)
                return Apply(x.dtype, function, tuple(operands))
            case p.Gather():
                table, *indices = node.inputs
                places = [self.at(y, broadcast(y, index)) for y in indices]
                return self.strided(table).look_up(table.shape, places)
            case p.Concat(axis):
                return self._part(node.inputs, axis, index)
        raise AssertionError(primitive)

    def _part(self, parts: Sequence[Tensor], axis: int, index: Shape) -> Scalar:
        first = self.at(parts[0], broadcast(parts[0], index))
        if len(parts) == 1:
            return first
        length = dims.grouped(parts[0].shape[axis])
        beyond = (*index[:axis], index[axis] - length, *index[axis + 1 :])
        return choose(dims.below(index[axis], length), first, self._part(parts[1:], axis, beyond))

    def _constant(self, array: Array) -> Storage:
        if id(array) not in self._constants:
            # A folded transpose is still in its old order in memory, and can be read that way.
            order = np.argsort([-abs(stride) for stride in array.strides], stable=True).tolist()
            buffer = Buffer.holding(array.transpose(order))
            self._constants[id(array)] = Storage.dense(buffer, array.shape, order)
        return self._constants[id(array)]

    def strided(self, x: Tensor) -> Storage:
        """Somewhere to index `x` freely: its own memory, if it is a plain view of some."""
        if isinstance(x.node.primitive, p.Constant) and x not in self.storage:
            return self._constant(x.node.primitive.array)
        _, index = nests.new_loops("s", x.shape)
        load = self.at(x, index)
        if isinstance(load, Load) and not load.lookups:
            found = [dims.stride(load.offset, i) if isinstance(i, Symbol) else 0 for i in index]
            if len(strides := tuple(s for s in found if s is not None)) == x.rank:
                start = load.offset - dims.total(i * s for i, s in zip(index, strides))
                return Storage(load.buffer, strides, start)
        return self.copy(x, tuple(range(x.rank)))

    def dense(self, x: Tensor) -> Buffer:
        """A buffer that starts with the elements of `x` in row-major order."""
        storage = self.strided(x)
        if storage == Storage.dense(storage.buffer, x.shape):
            return storage.buffer
        return self.copy(x, tuple(range(x.rank))).buffer

    def copy(self, x: Tensor, order: tuple[int, ...]) -> Storage:
        if (x, order) not in self.copies:
            self.copies[x, order] = self.store(x, order)
        return self.copies[x, order]

    def store(self, x: Tensor, order: Sequence[int] | None = None) -> Storage:
        """Writes `x` to a new buffer. Without an `order`, it takes the layout of what it reads."""
        loops, index = nests.new_loops("i", x.shape)
        if not isinstance(x.node.primitive, p.Concat) or x in self.storage:
            return self.write(x, loops, index, self.at(x, index), order)
        axis, parts = x.node.primitive.axis, x.node.inputs
        if order is None:
            widest = max(parts, key=lambda part: dims.typical(part.shape[axis]))
            order = layout(loops, index, self.at(widest, broadcast(widest, index)))
        storage = Storage.dense(Buffer(x.dtype, x.shape), x.shape, order)
        start: Dim = 0
        for part in parts:
            self.write_part(part, storage, axis, start, x.node)
            start += part.shape[axis]
        return storage

    def write_part(self, part: Tensor, whole: Storage, axis: int, start: Dim, node: Node) -> None:
        loops, index = nests.new_loops("i", part.shape)
        target = whole.load((*index[:axis], start + index[axis], *index[axis + 1 :]))
        self.launch(nests.tidy(Store(loops, target, self.at(part, index))), node.origin)

    def write(
        self,
        x: Tensor,
        loops: Loops,
        index: Shape,
        value: Scalar,
        order: Sequence[int] | None = None,
    ) -> Storage:
        order = layout(loops, index, value) if order is None else order
        storage = Storage.dense(Buffer(x.dtype, x.shape), x.shape, order)
        self.launch(nests.tidy(Store(loops, storage.load(index), value)), x.node.origin)
        return storage


def layout(loops: Loops, index: Shape, value: Scalar) -> list[int]:
    """An order of axes that follows what `value` reads.

    This is how the channels-last result of one convolution reaches the next.
    """
    load = nests.leading_load(value, loops)
    is_table = load is not None and load.lookups and load.buffer.role == "constant"
    return [index.index(loop) for loop in nests.ordered_by(None if is_table else load, loops)]
