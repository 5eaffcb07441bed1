"""The function that runs a program's steps in order. It is false if Python raised an error."""

from dataclasses import dataclass

from onnxjit.cpu import objects
from onnxjit.cpu.frame import Frame, ask, byte_count, fail_if, reserve, word
from onnxjit.cpu.launch import Launchers
from onnxjit.cpu.polling import poll
from onnxjit.cpu.site import Site
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import OBJECT
from onnxjit.ir.graph import Node
from onnxjit.kernels import program as k
from onnxjit.kernels.scalar import Buffer
from onnxjit.native.function import Module, Variable
from onnxjit.native.jit import clock
from onnxjit.native.target import Target
from onnxjit.native.values import BIT, I64, PTR, U8, Value
from onnxjit.runtime import image as layout
from onnxjit.runtime.image import Failure, HostCall, Operand, Sweep

_TICKS_PER_POLL = 1 << 21
"""How often a loop polls: each millisecond on a 2 GHz clock, and each 90 on one of 24 MHz."""

_LONGEST_FUNCTION = 64
"""In steps. LLVM's time grows faster than the length of a function."""


@dataclass(frozen=True)
class FrameReader:
    """Reads the frame afresh each time, since steps change it."""

    layout: Frame
    frame: Value

    def size(self, symbol: Symbol) -> Value:
        return self.frame.function.load(word(self.frame, self.layout.symbol(symbol)), I64)

    def pointer(self, buffer: Buffer) -> Value:
        return self.frame.function.load(word(self.frame, self.layout.slot(buffer)), PTR)

    def assign(self, symbol: Symbol, value: Value) -> None:
        self.frame.function.store(value, word(self.frame, self.layout.symbol(symbol)))


@dataclass(frozen=True)
class Driver:
    module: Module
    layout: Frame
    launchers: Launchers
    target: Target

    def define(self, steps: list[k.Step]) -> str:
        """The name of a new function of the frame that runs `steps`."""
        name = f"steps{len(self.module.functions)}"
        f = self.module.function(name, BIT, PTR, attributes="noinline")
        self._steps(FrameReader(self.layout, f.parameters[0]), steps)
        f.ret(1)
        return name

    def _steps(self, reader: FrameReader, steps: list[k.Step]) -> None:
        if len(steps) <= _LONGEST_FUNCTION:
            for step in steps:
                self._step(reader, step)
            return
        for start in range(0, len(steps), _LONGEST_FUNCTION):
            name = self.define(steps[start : start + _LONGEST_FUNCTION])
            fail_if(~reader.frame.function.call(name, BIT, reader.frame))

    def _step(self, reader: FrameReader, step: k.Step) -> None:
        frame, f = reader.frame, reader.frame.function
        site = Site(f, self.target, reader)
        match step:
            case k.Launch():
                fail_if(~self.launchers.emit(frame, step))
            case k.Verify(node):
                check = node.primitive
                assert isinstance(check, p.Check | p.Guard)
                self._know(node.symbols())
                with f.when(~site.condition(check.condition)):
                    ask(frame, self.layout.request(Failure(check, node.origin)))
            case k.Read(source, symbols):
                for position, symbol in enumerate(symbols):
                    value = f.load(reader.pointer(source).moved(position, I64), I64)
                    reader.assign(symbol, value.at_least(symbol.low).at_most(symbol.high))
            case k.Assign(values):
                for symbol, value in [(symbol, site.dim(dim)) for symbol, dim in values.items()]:
                    reader.assign(symbol, value)
            case k.CallHost(Node(primitive=p.Find() as find), [strings], [found]):
                size = byte_count(f, list(map(site.dim, found.shape)), found.dtype.itemsize)
                reserve(frame, self.layout.slot(found), size, self.layout.origin(found))
                numbers = f.load(word(frame, self.layout.object(find.numbers())), PTR)
                items, places = reader.pointer(strings), reader.pointer(found)
                objects.find(numbers, items, places, site.dim(found.size))
            case k.CallHost(Node(primitive=p.Host(function, symbols)) as node):
                for symbol in symbols:
                    reader.assign(symbol, f.constant(-1))
                inputs, outputs = (
                    tuple(self._operand(site, frame, b, x.shape) for b, x in zip(*pair))
                    for pair in ((step.inputs, node.inputs), (step.outputs, node.outputs))
                )
                ask(frame, self.layout.request(HostCall(function, node.origin, inputs, outputs)))
            case k.Move(source, target):
                a, b = (word(frame, self.layout.slot(buffer)) for buffer in (source, target))
                old = f.load(b, I64, 2)
                f.store(f.load(a, I64, 2), b)
                f.store(old, a)
            case k.Append():
                self._append(site, reader, step)
            case k.Branch(condition, if_true, if_false):
                for taken in f.either(site.condition(condition)):
                    self._steps(reader, if_true if taken else if_false)
            case k.Repeat(trip, limit, going, body):
                reader.assign(trip, f.constant(0))
                polled = Variable(clock(f, self.target))
                with f.forever() as leave:
                    stopped = f.load(reader.pointer(going), U8).equals(0)
                    leave.when(stopped | (site.dim(trip) >= site.dim(limit)))
                    self._steps(reader, body)
                    reader.assign(trip, site.dim(trip) + 1)
                    self._sweep(site, frame, step)
                    with f.when(clock(f, self.target) - polled.get() > _TICKS_PER_POLL):
                        fail_if(~poll(frame))
                        polled.set(clock(f, self.target))

    def _know(self, symbols: frozenset[Symbol]) -> None:
        """Python will look these up in the frame."""
        for symbol in sorted(symbols, key=str):
            self.layout.symbol(symbol)

    def _operand(self, site: Site, frame: Value, buffer: Buffer, shape: Shape) -> Operand:
        """Works the sizes out here, where that is far quicker than in Python."""

        def extent(size: Dim) -> int:
            if isinstance(size, Symbol):
                return self.layout.symbol(size)
            site.f.store(site.dim(size), word(frame, place := self.layout.take(1)))
            return place

        return Operand(self.layout.slot(buffer), buffer.dtype, tuple(map(extent, shape)))

    def _sweep(self, site: Site, frame: Value, loop: k.Repeat) -> None:
        """Lets Python drop the strings and sequences that the trips so far have left behind."""
        hosts = (step for step in k.every_step(loop.body) if isinstance(step, k.CallHost))
        if not any(x.dtype == OBJECT for step in hosts for x in step.outputs):
            return
        stacks = tuple(
            self._operand(site, frame, x, (loop.trip, *x.shape[1:]))
            for x in loop.stacks
            if x.dtype == OBJECT
        )
        states = tuple(
            self._operand(site, frame, x, x.shape) for x in loop.states if x.dtype == OBJECT
        )
        ask(frame, self.layout.request(Sweep(self.layout.symbol(loop.trip), stacks, states)))

    def _append(self, site: Site, reader: FrameReader, step: k.Append) -> None:
        f, frame, position = site.f, reader.frame, site.dim(step.position)
        for symbol, size in step.steady.items():
            with f.when((position > 0) & site.dim(symbol).differs(site.dim(size))):
                ask(frame, self.layout.request(Failure(p.UNEVEN_ROWS, step.origin)))
            reader.assign(symbol, site.dim(size))
        row = byte_count(f, list(map(site.dim, step.shape)), step.source.dtype.itemsize)
        slot, origin = self.layout.slot(step.target), self.layout.origin(step.target)
        reserve(frame, slot, row * (position + 1), origin, layout.GROW_KEEPING)
        f.copy(reader.pointer(step.target).moved(row * position), reader.pointer(step.source), row)
