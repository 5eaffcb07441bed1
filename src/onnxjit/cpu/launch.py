"""Compiles each distinct kernel once, with a function that readies its memory and starts it."""

from dataclasses import dataclass

from onnxjit.cpu import coded, loops, nibbles, polling, shorts
from onnxjit.cpu.blocks import Method, schedule_blocks
from onnxjit.cpu.chain import schedule_chain
from onnxjit.cpu.frame import Frame, ask, byte_count, reserve, word
from onnxjit.cpu.gemm import Direct
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Task
from onnxjit.cpu.site import Site
from onnxjit.cpu.sort import schedule_sort
from onnxjit.cpu.stencils import find_stencil, schedule_stencil
from onnxjit.cpu.transposes import (
    crossing_loop,
    interleaves,
    schedule_crossed,
    schedule_interleaved,
)
from onnxjit.cpu.trees import schedule_descend
from onnxjit.cpu.winograd import method as winograd
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import FINITE, Guard
from onnxjit.kernels import program as k
from onnxjit.kernels.rebase import rebased
from onnxjit.kernels.scalar import Buffer, Packed
from onnxjit.kernels.tables import elements_used
from onnxjit.kernels.text import Printer
from onnxjit.native.function import Module
from onnxjit.native.jit import clock
from onnxjit.native.values import BIT, I64, PTR, Kind, Value, from_lanes
from onnxjit.runtime import image as layout
from onnxjit.runtime.image import LaunchInfo


def _method(gemm: k.Gemm, machine: Machine, scratch: Scratch) -> Method:
    match gemm.right:
        case Packed(layout=winograd.Plan() as plan):
            return winograd.Winograd(gemm, plan, machine.target, scratch)
        case Packed(layout=nibbles.Plan() as packing):
            return nibbles.Nibbles(gemm, packing, machine.target, scratch)
        case Packed(layout=shorts.Plan() as pieces):
            return shorts.Shorts(gemm, pieces, machine.target, scratch)
    # Each block of rows packs a right operand that is not constant, so there are few.
    method = coded.Coded if coded.plans(gemm) else Direct
    return method(gemm, machine.target, scratch, 192 if isinstance(gemm.right, Packed) else 1024)


def schedule(kernel: k.Kernel, machine: Machine) -> Schedule:
    match kernel:
        case k.Store() if stencil := find_stencil(kernel):
            return schedule_stencil(stencil, machine)
        case k.Store() if (down := crossing_loop(kernel)) is not None:
            return schedule_crossed(kernel, down, machine)
        case k.Store() if interleaves(kernel):
            return schedule_interleaved(kernel, machine)
        case k.Store():
            return loops.schedule_store(kernel, machine)
        case k.Rows():
            return loops.schedule_rows(kernel, machine)
        case k.Gemm():
            scratch = Scratch()
            return schedule_blocks(_method(kernel, machine, scratch), scratch, machine)
        case k.Chain():
            return schedule_chain(kernel, machine)
        case k.Scatter():
            return loops.schedule_scatter(kernel, machine)
        case k.Scan():
            return loops.schedule_scan(kernel, machine)
        case k.Sort():
            return schedule_sort(kernel, machine)
        case k.Descend():
            return schedule_descend(kernel, machine)


@dataclass(frozen=True)
class _Arguments:
    """A kernel finds its `operands` through `words`, a table that differs from use to use.

    It has the frame's word for each operand, then an offset in bytes for each buffer, and then the
    origin of each buffer that it fills.
    """

    operands: list[Buffer | Symbol]
    frame: Value
    words: Value

    def _read(self, place: Value, kind: Kind) -> Value:
        """A load at the start of the function, as the frame stays the same while it runs."""
        return self.frame.function.pure(f"load {kind.name}, {place}", kind, 1, place)

    def word(self, operand: Buffer | Symbol) -> Value:
        return self._read(word(self.words, self.operands.index(operand)), I64)

    def size(self, symbol: Symbol) -> Value:
        return self._read(word(self.frame, self.word(symbol)), I64)

    def origin(self, position: int) -> Value:
        buffers = sum(isinstance(x, Buffer) for x in self.operands)
        return self._read(word(self.words, len(self.operands) + buffers + position), I64)

    def pointer(self, buffer: Buffer) -> Value:
        offset = self._read(word(self.words, len(self.operands) + self.operands.index(buffer)), I64)
        return self._read(word(self.frame, self.word(buffer)), PTR).moved(offset)


class Launchers:
    def __init__(self, module: Module, frame: Frame, machine: Machine) -> None:
        self._module, self._frame, self._machine = module, frame, machine
        self._names: dict[object, str] = {}
        self._define_timer()

    def _define_timer(self) -> None:
        f = self._module.function("launch", BIT, PTR, PTR, PTR, I64, attributes="noinline")
        frame, words, launcher, number = f.parameters
        stop = f.load(word(frame, layout.STOP), PTR)
        with f.when(stop.differs(0)), f.when(f.load(stop, I64).differs(0)):
            ask(frame, layout.POLL)
        clocks = f.load(word(frame, layout.CLOCKS), PTR)
        with f.when(clocks.equals(0)):
            f.ret(f.call(launcher, BIT, frame, words))
        start = clock(f, self._machine.target)
        succeeded = f.call(launcher, BIT, frame, words)
        ticks = clock(f, self._machine.target) - start
        tally = word(clocks, number * 2)
        f.store(f.load(tally, I64, 2) + from_lanes([ticks, f.constant(1)]), tally)
        f.ret(succeeded)

    def emit(self, frame: Value, step: k.Launch) -> Value:
        """Runs a kernel. The result is false on an error."""
        printer, (kernel, starts) = Printer(), rebased(step.kernel)
        printer.kernel(kernel)
        text, names = printer.signature()
        buffers, sizes = list(printer.buffers), [self._frame.named[name] for name in names]
        private = k.private_buffers(step.kernel)
        key = text, tuple(map(dims.bounds, sizes))
        written = set(step.writes()) - set(private)
        filled = [x for x in buffers if x in written]
        if key not in self._names:
            name = self._names[key] = f"{type(step.kernel).__name__.lower()}{len(self._names)}"
            plan = schedule(kernel, self._machine)
            operands: list[Buffer | Symbol] = [*buffers, *sizes]
            work, counts = polling.work(kernel, plan), polling.counts_trips(kernel, self._machine)
            with self._module.unit():
                self._define_kernel(name, plan, work, operands, counts)
                self._define_launch(name, plan, work, operands, filled, counts)
        f, name, launches = frame.function, self._names[key], self._frame.image.launches
        traffic = dims.total(
            elements_used(step.kernel, x) * x.dtype.itemsize for x in buffers if x not in private
        )
        launches.append(LaunchInfo(name, step.origins, k.operations(step.kernel), traffic))
        slots = [0 if x in private else self._frame.slot(x) for x in buffers]
        offsets = (starts.get(x, 0) * x.dtype.itemsize for x in buffers)
        origins = map(self._frame.origin, filled)
        words = f.table([*slots, *map(self._frame.symbol, sizes), *offsets, *origins], I64)
        launcher = f.address_of(f"launch_{name}")
        return f.call("launch", BIT, frame, words, launcher, len(launches) - 1)

    def _define_kernel(
        self, name: str, plan: Schedule, work: Dim, operands: list[Buffer | Symbol], counts: bool
    ) -> None:
        f = self._module.function(name, None, PTR, PTR, I64, I64, I64, attributes="noinline")
        frame, words, index, count, thread = f.parameters
        site = Site(f, self._machine.target, _Arguments(operands, frame, words))
        common = f.load(word(frame, layout.SCRATCH), PTR)
        scratch = common.moved(thread * site.dim(plan.scratch))
        if plan.tasks == 1 and dims.below(work, polling.WATCHED_WORK) == 1:
            index, count = f.constant(0), f.constant(1)
        if counts:
            polling.count_trips(frame, thread)
        if plan.size != 0:
            plan.body(site, Task(index, count, scratch, word(frame, layout.NOT_FINITE), common))

    def _define_launch(
        self,
        name: str,
        plan: Schedule,
        work: Dim,
        operands: list[Buffer | Symbol],
        written: list[Buffer],
        counts: bool,
    ) -> None:
        f = self._module.function(f"launch_{name}", BIT, PTR, PTR, attributes="noinline")
        frame, words = f.parameters
        arguments = _Arguments(operands, frame, words)
        site = Site(f, self._machine.target, arguments)
        for position, buffer in enumerate(written):
            size = byte_count(f, list(map(site.dim, buffer.shape)), buffer.dtype.itemsize)
            reserve(frame, arguments.word(buffer), size, arguments.origin(position))
        with f.when(site.dim(plan.size) > 0):
            if plan.scratch != 0:
                size = byte_count(f, [site.dim(plan.scratch)], self._machine.threads)
                reserve(frame, layout.SCRATCH, size, arguments.origin(0))
            polling.start(site, frame, f.address_of(name), words, plan.tasks, work, watch=counts)
            if plan.closes != 0:
                with f.when(site.condition(plan.closes)):
                    f.run(name, frame, words, 0, 0, 0)
                    if counts:
                        polling.fail_if_abandoned(frame)
        if plan.needs_finite:
            alarm = word(frame, layout.NOT_FINITE)
            with f.when(f.load(alarm, I64).differs(0)):
                f.store(f.constant(0), alarm)
                ask(frame, self._frame.request(layout.Failure(Guard(0, FINITE), "")))
        f.ret(1)
