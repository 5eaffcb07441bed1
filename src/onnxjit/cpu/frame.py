"""Gives symbols and buffers their words in the frame, and generated code its way to them."""

from collections.abc import Sequence

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.kernels import program as k
from onnxjit.kernels.scalar import Buffer
from onnxjit.native.function import Function, Module
from onnxjit.native.values import BIT, F64, I32, I64, PTR, Number, Value
from onnxjit.runtime import image as layout
from onnxjit.runtime.image import Image, Request


class Frame:
    """The layout. Buffers whose lives do not overlap share a slot, and so its memory."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self.named: dict[str, Symbol] = {}
        self._slots: dict[Buffer, int] = {}
        self._origins: dict[str, int] = {}

    def take(self, count: int) -> int:
        self.image.words += count
        return self.image.words - count

    def symbol(self, symbol: Symbol) -> int:
        if symbol not in self.image.symbols:
            self.image.symbols[symbol] = self.take(1)
            self.named[symbol.text] = symbol
        return self.image.symbols[symbol]

    def object(self, thing: object) -> int:
        word = self.take(1)
        self.image.objects[word] = thing
        return word

    def request(self, action: Request) -> int:
        self.image.requests.append(action)
        return layout.FIRST_REQUEST + len(self.image.requests) - 1

    def origin(self, buffer: Buffer) -> int:
        """The number by which a request for the buffer's memory names its node."""
        if buffer.origin not in self._origins:
            self._origins[buffer.origin] = len(self.image.origins)
            self.image.origins.append(buffer.origin)
        return self._origins[buffer.origin]

    def slot(self, buffer: Buffer) -> int:
        """The buffer's slot. It gets one of its own unless `share_slots` has given it one."""
        if buffer not in self._slots:
            self._slots[buffer] = self.take(2)
            if buffer.array is not None:
                self.image.constants[self._slots[buffer]] = buffer.array
        return self._slots[buffer]

    def share_slots(self, steps: list[k.Step], kept: Sequence[Buffer]) -> None:
        """The largest buffers choose first, and smaller ones fill the gaps that they leave."""
        starts, ends = _lifetimes(steps)
        excluded = set(kept)
        sizes = {x: x.size * x.dtype.itemsize for x in starts if x not in excluded}
        typical = {size: dims.typical(size) for size in set(sizes.values())}
        largest: dict[int, Dim] = {}
        # A bit for each step in which a slot is in use, and for some in which all slots are.
        busy: dict[int, int] = {}
        full = -1
        for buffer, size in sorted(sizes.items(), key=lambda item: -typical[item[1]]):
            before = (1 << starts[buffer]) - 1
            life = (2 << ends[buffer]) - 1 - before
            if free := [] if full & life else [slot for slot in busy if not busy[slot] & life]:
                # After a buffer of the same size, each thread gets back the part that it had.
                # The slot that was used last is likeliest to be in the cache.
                self._slots[buffer] = max(
                    free,
                    key=lambda slot: (largest[slot] == size, (busy[slot] & before).bit_length()),
                )
            else:
                largest[self.slot(buffer)], busy[self.slot(buffer)] = size, 0
                full &= life
            busy[self.slot(buffer)] |= life


def _lifetimes(steps: list[k.Step]) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """When each buffer is first written, and when it is last used."""
    starts: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    time = 0

    def visit(body: list[k.Step]) -> set[Buffer]:
        nonlocal time
        used: set[Buffer] = set()
        for step in body:
            began = time = time + 1
            own = [*step.reads(), *step.writes()]
            private = k.private_buffers(step.kernel) if isinstance(step, k.Launch) else ()
            starts.update({x: time for x in step.writes() if x not in starts and x not in private})
            ends.update(dict.fromkeys(own, time))
            inner = set().union(*map(visit, step.bodies()))
            if isinstance(step, k.Repeat):
                # What came from before the loop is needed again on the next trip.
                ends.update({x: time for x in (*own, *inner) if starts.get(x, 0) <= began})
            used.update(own, inner)
        return used

    visit(steps)
    return starts, ends


def define_service(module: Module) -> None:
    """`service(frame, request, slot, bytes, origin)` calls Python, and is false if that raised."""
    f = module.function("service", BIT, PTR, I64, I64, I64, I64, attributes="noinline cold")
    frame, *numbers = f.parameters
    state = f.call("PyGILState_Ensure", I32)
    arguments = f.call("PyTuple_New", PTR, len(numbers))
    for position, number in enumerate(numbers):
        f.call(
            "PyTuple_SetItem", I32, arguments, position, f.call("PyLong_FromLongLong", PTR, number)
        )
    result = f.call("PyObject_CallObject", PTR, f.load(word(frame, layout.SERVICE), PTR), arguments)
    f.run("Py_DecRef", arguments)
    f.run("Py_DecRef", result)
    f.run("PyGILState_Release", state)
    f.ret(result.differs(0))


def word(frame: Value, index: Number) -> Value:
    return frame.moved(index, I64)


def ask(
    frame: Value, request: Number, slot: Number = 0, size: Number = 0, origin: Number = 0
) -> None:
    """Makes a request of Python. If that raises, the current function returns false."""
    fail_if(~frame.function.call("service", BIT, frame, request, slot, size, origin))


def fail_if(condition: Value) -> None:
    """Returns false, or null, from the current function."""
    with condition.function.when(condition):
        condition.function.ret(0)


def byte_count(f: Function, sizes: Sequence[Value], itemsize: int) -> Value:
    """The product, which saturates where an integer one would wrap round."""
    total = f.constant(itemsize, F64)
    for size in sizes:
        total *= size.to(F64)
    return total.at_most(2.0**62).to(I64)


def reserve(
    frame: Value, slot: Number, size: Value, origin: Number, request: int = layout.GROW
) -> None:
    f = frame.function
    with f.when(size > f.load(word(frame, slot + 1), I64)):
        ask(frame, request, slot, size, origin)
