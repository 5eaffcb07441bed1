"""The function that Python calls: a builtin that takes the feeds and gives a list of arrays.

It checks the inputs, makes the outputs and runs the model with the GIL released, all without going
through the interpreter. It gives None if the feeds are anything but a dict of exactly the right
arrays; Python then converts them, or explains what is wrong.
"""

import numpy as np

from onnxjit.cpu import objects
from onnxjit.cpu.driver import FrameReader
from onnxjit.cpu.frame import Frame, ask, byte_count, fail_if, word
from onnxjit.cpu.objects import DATA, DTYPE, FLAGS, RANK, SHAPE, TYPE, field
from onnxjit.cpu.site import Site
from onnxjit.ir.dims import Shape, Symbol
from onnxjit.ir.dtypes import OBJECT
from onnxjit.kernels.program import Program, every_step
from onnxjit.kernels.scalar import Buffer
from onnxjit.native.function import Module
from onnxjit.native.target import Target
from onnxjit.native.values import BIT, I32, I64, PTR, Kind, Number, Value
from onnxjit.runtime import image as layout
from onnxjit.runtime.executable import NEW_ARRAY, SET_BASE

_CONTIGUOUS_AND_ALIGNED = 0x101
_WRITABLE = 0x400
_PY_EQ = 2
_TAKE = {False: "take", True: "take_objects"}

_SMALLEST_LEASE = 64 << 10


def _lend(frame: Value, slot: Number, data: Value) -> None:
    """Points a slot at an array's memory, which no kernel that writes there may replace."""
    frame.function.store(data, word(frame, slot))
    frame.function.store(frame.function.constant(2**62), word(frame, slot + 1))


class Entry:
    """`early` are the outputs whose sizes follow from the inputs', which kernels fill in place."""

    def __init__(
        self, module: Module, layout: Frame, target: Target, program: Program, early: list[Buffer]
    ) -> None:
        self.module, self.layout, self.target = module, layout, target
        self.program, self.early = program, [x for x in early if x.dtype != OBJECT]
        made = (x for step in every_step(program.steps) for x in step.writes())
        self._keeps = any(x.dtype == OBJECT for x in (*program.inputs.values(), *made))
        self._words: dict[object, int] = {}

    def _object(self, frame: Value, thing: object) -> Value:
        key = type(thing), thing
        if key not in self._words:
            self._words[key] = self.layout.object(thing)
        return frame.function.load(word(frame, self._words[key]), PTR)

    def define(self, checks: str, held: str, steps: str) -> None:
        """Its functions run before making the outputs, after that, and with the GIL released."""
        for holds_objects in sorted({x.dtype == OBJECT for x in self.program.inputs.values()}):
            self._define_take(holds_objects)
        self._define_fits()
        self._define_make()
        f = self.module.function("entry", PTR, PTR, PTR)
        frame = field(f.parameters[0], DATA)
        none = self._object(frame, None)

        def decline() -> None:
            f.run("Py_IncRef", none)
            f.ret(none)

        with f.when(field(f.parameters[1], TYPE).differs(self._object(frame, dict))):
            decline()
        # The copy keeps the arrays alive, whatever other threads do to the caller's dict.
        feeds = f.call("PyDict_Copy", PTR, f.parameters[1])
        fail_if(feeds.equals(0))

        def drop_feeds() -> None:
            f.run("Py_DecRef", feeds)
            if self._keeps:
                objects.let_go(frame)

        with f.when(~f.call(self._define_inputs(), BIT, frame, feeds)):
            drop_feeds()
            decline()
        results = f.call("PyList_New", PTR, len(self.program.outputs))
        succeeded = f.call(self._define_run(checks, held, steps), BIT, frame, results)
        drop_feeds()
        with f.when(~succeeded):
            f.run("Py_DecRef", results)
            f.ret(0)
        f.ret(results)

    def _define_take(self, holds_objects: bool) -> None:
        """`take(frame, feeds, name, dtype, rank, slot)` gives an input's shape, or null."""
        called = _TAKE[holds_objects]
        f = self.module.function(called, PTR, PTR, PTR, PTR, PTR, I64, I64, attributes="noinline")
        frame, feeds, name, dtype, rank, slot = f.parameters
        array = f.call("PyDict_GetItem", PTR, feeds, name)
        fail_if(array.equals(0))
        fail_if(field(array, TYPE).differs(self._object(frame, np.ndarray)))
        fail_if(field(array, RANK, I32).to(I64).differs(rank))
        if holds_objects:
            # This turns NumPy's own types of string into `str` too.
            array = objects.kept_copy(frame, array, dtype)
            fail_if(array.equals(0))
        # An array that has been through pickle has a copy of its type.
        with f.when(field(array, DTYPE).differs(dtype)):
            equal = f.constant(_PY_EQ, I32)
            same = f.call("PyObject_RichCompareBool", I32, field(array, DTYPE), dtype, equal)
            fail_if(same.differs(1))
        dense = (field(array, FLAGS, I32) & _CONTIGUOUS_AND_ALIGNED).equals(_CONTIGUOUS_AND_ALIGNED)
        fail_if(~dense)
        _lend(frame, slot, field(array, DATA))
        f.ret(rank.equals(0).select(frame, field(array, SHAPE)))

    def _define_inputs(self) -> str:
        f = self.module.function("inputs", BIT, PTR, PTR)
        frame, feeds = f.parameters
        reader = FrameReader(self.layout, frame)
        fail_if(f.call("PyDict_Size", I64, feeds).differs(len(self.program.inputs)))
        known: dict[Symbol, Value] = {}
        for name, buffer in self.program.inputs.items():
            described = (self._object(frame, x) for x in (name, buffer.dtype))
            take = _TAKE[buffer.dtype == OBJECT]
            shape = f.call(
                take, PTR, frame, feeds, *described, len(buffer.shape), self.layout.slot(buffer)
            )
            fail_if(shape.equals(0))
            wrong, count = f.constant(0, BIT), f.constant(1)
            for axis, size in enumerate(buffer.shape):
                actual = f.load(shape.moved(axis, I64), I64)
                count *= actual
                if isinstance(size, Symbol) and size not in known:
                    known[size] = actual
                else:
                    wrong |= actual.differs(size if isinstance(size, int) else known[size])  # type: ignore[index]
            fail_if(wrong)
            # A scalar may be a box, and so is never fed without having been prepared.
            if buffer.dtype == OBJECT and buffer.shape:
                fail_if(~objects.are_strings(reader.pointer(buffer), count))
        for symbol, value in known.items():
            reader.assign(symbol, value)
        f.ret(1)
        return f.name

    def _define_fits(self) -> None:
        """`fits(frame, thing, dtype, rank, shape)` says whether an output can be made in it."""
        f = self.module.function("fits", BIT, PTR, PTR, PTR, I32, PTR)
        frame, array, dtype, rank, shape = f.parameters
        fail_if(field(array, TYPE).differs(self._object(frame, np.ndarray)))
        needed = _CONTIGUOUS_AND_ALIGNED | _WRITABLE
        fail_if((field(array, FLAGS, I32) & needed).differs(needed))
        fail_if(field(array, DTYPE).differs(dtype) | field(array, RANK, I32).differs(rank))
        with f.loop(0, rank.to(I64)) as axis:
            a, b = (f.load(x.moved(axis, I64), I64) for x in (shape, field(array, SHAPE)))
            fail_if(a.differs(b))
        f.ret(1)

    def _new_array(
        self, frame: Value, dtype: Value, rank: Value, shape: Value, data: Value, flags: int
    ) -> Value:
        """It has memory of its own if `data` is null."""
        f, kind = frame.function, self._object(frame, np.ndarray)
        null, bits = f.constant(0, PTR), f.constant(flags, I32)
        f.run("Py_IncRef", dtype)
        array = f.call(NEW_ARRAY, PTR, kind, dtype, rank, shape, null, data, bits, null)
        fail_if(array.equals(0))
        return array

    def _define_make(self) -> None:
        """`make` puts a new array in the list of results, and gives its data."""
        f = self.module.function(
            "make", PTR, PTR, PTR, I64, PTR, I32, PTR, I64, I64, I64, attributes="noinline"
        )
        frame, results, position, dtype, rank, shape, size, leases, origin = f.parameters
        null = f.constant(0, PTR)

        def new_array(data: Value, flags: int) -> Value:
            array = self._new_array(frame, dtype, rank, shape, data, flags)
            f.call("PyList_SetItem", I32, results, position, array)
            return array

        targets = f.load(word(frame, layout.TARGETS), PTR)
        with f.when(targets.differs(0)):
            target = f.call("PyList_GetItem", PTR, targets, position)
            with f.when(f.call("fits", BIT, frame, target, dtype, rank, shape)):
                f.run("Py_IncRef", target)
                f.call("PyList_SetItem", I32, results, position, target)
                f.ret(field(target, DATA))

        with f.when(size < _SMALLEST_LEASE):
            f.ret(field(new_array(null, 0), DATA))

        def lease_word(lease: Value, index: int, kind: Kind = PTR) -> Value:
            return f.load(word(frame, lease + index), kind)

        def is_free(lease: Value) -> Value:
            """The first word of an object counts its references, and one is the frame's own."""
            block = lease_word(lease, layout.OBJECT)
            unused = block.equals(0).select(f.table([1], I32), block)
            return f.load(unused, I32).equals(1)

        lease = is_free(leases).select(leases, leases + layout.LEASE_WORDS)
        room = lease_word(lease, layout.CAPACITY, I64)
        with f.when(~is_free(lease) | (size > room) | (size * 4 < room)):
            ask(frame, layout.RENEW, lease, size, origin)
        array = new_array(lease_word(lease, layout.ADDRESS), _WRITABLE)
        f.run("Py_IncRef", lease_word(lease, layout.OBJECT))
        f.call(SET_BASE, I32, array, lease_word(lease, layout.OBJECT))
        f.ret(lease_word(lease, layout.ADDRESS))

    def _define_run(self, checks: str, held: str, steps: str) -> str:
        f = self.module.function("run", BIT, PTR, PTR)
        frame, results = f.parameters
        reader = FrameReader(self.layout, frame)
        site = Site(f, self.target, reader)
        sizes = f.stack(
            f"[{max((len(shape) for _, shape in self.program.outputs), default=0)} x i64]"
        )

        def described(buffer: Buffer, shape: Shape) -> tuple[Value, Value]:
            """The type and the rank, with the shape in `sizes`."""
            for axis, extent in enumerate(shape):
                f.store(site.dim(extent), sizes.moved(axis, I64))
            return self._object(frame, buffer.dtype), f.constant(len(shape), I32)

        def make(position: int, buffer: Buffer, shape: Shape) -> Value:
            dtype, rank = described(buffer, shape)
            size = byte_count(f, list(map(site.dim, shape)), buffer.dtype.itemsize)
            leases, origin = self.layout.take(2 * layout.LEASE_WORDS), self.layout.origin(buffer)
            data = f.call(
                "make", PTR, frame, results, position, dtype, rank, sizes, size, leases, origin
            )
            fail_if(data.equals(0))
            return data

        fail_if(results.equals(0))
        fail_if(~f.call(checks, BIT, frame))
        for position, (buffer, shape) in enumerate(self.program.outputs):
            if buffer in self.early:
                _lend(frame, self.layout.slot(buffer), make(position, buffer, shape))
        fail_if(~f.call(held, BIT, frame))
        thread = f.call("PyEval_SaveThread", PTR)
        succeeded = f.call(steps, BIT, frame)
        f.run("PyEval_RestoreThread", thread)
        fail_if(~succeeded)
        for position, (buffer, shape) in enumerate(self.program.outputs):
            if buffer.dtype == OBJECT:
                dtype, rank = described(buffer, shape)
                view = self._new_array(frame, dtype, rank, sizes, reader.pointer(buffer), 0)
                owner = objects.dense_copy(view, dtype)
                f.run("Py_DecRef", view)
                fail_if(owner.equals(0))
                f.call("PyList_SetItem", I32, results, position, owner)
            elif buffer not in self.early:
                size = byte_count(f, list(map(site.dim, shape)), buffer.dtype.itemsize)
                f.copy(make(position, buffer, shape), reader.pointer(buffer), size)
        f.ret(1)
        return f.name
