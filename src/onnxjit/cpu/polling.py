"""Lets Python handle Ctrl-C during a long run, at no cost to a short one.

Signal handlers run only in the interpreter, so generated code visits it a few times a second: in
loops, between large kernels, and between the tasks that a very large kernel is cut into.

A task is at least one piece: a row, a sum, a block of a product, a whole scatter. A guard checks
that each piece is brief. A run that fails it gets a variant whose kernels count their loops' trips,
and look up every so many.
"""

from onnxjit.cpu import loops, sort
from onnxjit.cpu.frame import fail_if, word
from onnxjit.cpu.schedule import Machine, Schedule
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.graph import Node
from onnxjit.ir.primitives import BRIEF, Guard
from onnxjit.kernels import nests
from onnxjit.kernels import program as k
from onnxjit.native.function import Module, Variable
from onnxjit.native.values import BIT, I32, I64, PTR, Value
from onnxjit.runtime import image as layout
from onnxjit.runtime.workers import SHARE

WATCHED_WORK = 1 << 24
"""A kernel with this many operations is worth a look at the clock."""

_TASK_WORK = 1 << 28
_MOST_CUTS = 1 << 16
_SEARCH_WORK = 256
"""Operations for each result of a tree."""

_LONGEST_PIECE = 1 << 30
"""In operations on single elements. It takes up to about half a second."""

_SERIAL_COST = 16
"""How many times as long an operation takes when it cannot be part of a vector."""

_ABREAST, _BLOCK_SIDE, _CHAIN_ROWS = 128, 512, 24
"""About the most folds, rows or columns of a product, and rows of a chain, in one piece."""

_PRODUCTS_PER_OPERATION = 8
_TRIPS_PER_LOOK = 1 << 14

_PERIOD = 250_000_000
"""In nanoseconds. Each visit takes the GIL, which a busy Python thread can hold for 5 ms."""

_KERNEL, _WORDS = range(2)


def work(kernel: k.Kernel, plan: Schedule) -> Dim:
    """Roughly how many operations the kernel does."""
    match kernel:
        case k.Store():
            return loops.work(kernel)
        case k.Rows():
            return k.extent(kernel.row) * dims.total(map(loops.work, kernel.stages))
        case k.Sort():
            return kernel.rows * sort.row_work(kernel)
        case k.Scan():
            return loops.work(kernel.store) * _SERIAL_COST
        case k.Descend():
            return plan.size * _SEARCH_WORK
        case k.Scatter():
            return 0  # Its updates go in order, so it is one task.
    return k.operations(kernel) + plan.size


def _piece(kernel: k.Kernel) -> Dim:
    """Roughly the most operations that have to be in one task."""
    match kernel:
        case k.Store(outer) if kernel.fold:
            beside = k.trips(() if nests.folds_along_rows(kernel) else outer[-1:])
            return _loop_work(kernel, ()) * dims.smaller(beside, _ABREAST)
        case k.Rows():
            return dims.total(_loop_work(stage, stage.loops) for stage in kernel.stages)
        case k.Scatter(store):
            serial = 1 if loops.scatters_runs(kernel) else _SERIAL_COST
            return _loop_work(store, store.loops) * serial
        case k.Scan(store):
            each = _loop_work(store, store.loops[-1:]) * _SERIAL_COST
            return each * dims.smaller(k.trips(store.loops[-2:-1]), _ABREAST // _SERIAL_COST)
        case k.Sort():
            return sort.row_work(kernel)
        case k.Gemm():
            return _block_work(
                kernel, _BLOCK_SIDE, dims.smaller(k.extent(kernel.column), _BLOCK_SIDE)
            )
        case k.Chain():
            return dims.total(
                _block_work(x, _CHAIN_ROWS, k.extent(x.column)) for x in k.products(kernel)
            )
    return 0


def _loop_work(store: k.Store, outer: k.Loops) -> Dim:
    """The work of these loops of a store, or else too much. It cannot overflow."""
    trips = k.trips(outer + store.fold.loops if store.fold else outer)
    return dims.smaller(trips, _LONGEST_PIECE + 1) * loops.cost(store.value)


def _block_work(gemm: k.Gemm, tallest: int, columns: Dim) -> Dim:
    rows = dims.smaller(k.extent(gemm.row), tallest)
    return rows * columns * k.trips((*gemm.taps, gemm.run)) // _PRODUCTS_PER_OPERATION


def counts_trips(kernel: k.Kernel, machine: Machine) -> bool:
    """Whether the kernel may have a long piece, in spite of any guard."""
    low, high = dims.bounds(_piece(kernel))
    return (low if machine.brief else high) > _LONGEST_PIECE


def guard_pieces(steps: list[k.Step], given: frozenset[Symbol]) -> list[k.Step]:
    """Guards each kernel that may have a long piece.

    The result has the guard on the sizes in `given`, which can fail before any work is done.
    """
    early: dict[Dim, None] = {}

    def guard(piece: Dim) -> k.Step:
        return k.Verify(Node(Guard(dims.at_most(piece, _LONGEST_PIECE), BRIEF), (), []))

    def visit(body: list[k.Step]) -> None:
        guarded = []
        for step in body:
            piece = _piece(step.kernel) if isinstance(step, k.Launch) else 0
            low, high = dims.bounds(piece)
            if low <= _LONGEST_PIECE < high:
                if dims.symbols_in([piece]) <= given:
                    early[piece] = None
                else:
                    guarded.append(guard(piece))
            guarded.append(step)
            for inner in step.bodies():
                visit(inner)
        body[:] = guarded

    visit(steps)
    return list(map(guard, early))


def count_trips(frame: Value, thread: Value) -> None:
    """From here on, the loops of this kernel leave it once the run is abandoned."""
    f = frame.function
    left = Variable(f.constant(_TRIPS_PER_LOOK))

    def after_trip() -> None:
        left.set(left.get() - 1)
        with f.when(left.get().equals(0)):
            left.set(_TRIPS_PER_LOOK)
            with f.when(~f.call(_define_goes_on(f.module), BIT, frame, thread)):
                f.ret()

    f.after_trip = after_trip


def fail_if_abandoned(frame: Value) -> None:
    fail_if(frame.function.load(word(frame, layout.ABANDONED), I64).differs(0))


def poll(frame: Value) -> Value:
    """Visits Python if that is due. The result is false if Python raised an error."""
    if "poll_python" not in frame.function.module.functions:
        _define_poll(frame.function.module)
    return frame.function.call("poll_python", BIT, frame)


def start(
    site: Site, frame: Value, kernel: Value, words: Value, tasks: Dim, work: Dim, *, watch: bool
) -> None:
    """Runs each task of a kernel. If Python raises an error, the current function fails.

    A kernel that counts its trips has to be watched, however little work it has.
    """
    shared = dims.below(1, tasks) != 0
    for short in site.either(0 if watch else dims.below(work, WATCHED_WORK)):
        if short:
            _run_tasks(frame, kernel, words, site.dim(tasks), shared)
        else:
            name = _define_watched(site.f.module, shared)
            fail_if(~site.f.call(name, BIT, frame, kernel, words, site.dim(tasks), site.dim(work)))


def _run_tasks(frame: Value, kernel: Value, words: Value, tasks: Value, shared: bool) -> None:
    f = frame.function
    for several in f.either(tasks > 1) if shared else [False]:
        if several:
            _share(frame, kernel, words, tasks, while_waiting=f.constant(0, PTR))
        else:
            f.run(kernel, frame, words, 0, 1, 0)


def _share(frame: Value, kernel: Value, words: Value, tasks: Value, while_waiting: Value) -> None:
    """Runs the tasks on the pool. The caller's thread calls `while_waiting`, unless it is null."""
    pool = frame.function.load(word(frame, layout.POOL), PTR)
    frame.function.run(SHARE, pool, kernel, frame, words, tasks, while_waiting)


def _define_watched(module: Module, shared: bool) -> str:
    name = "share_watched" if shared else "run_watched"
    if name in module.functions:
        return name
    if "watched_task" not in module.functions:
        _define_task(module)
    f = module.function(name, BIT, PTR, PTR, PTR, I64, I64, attributes="noinline")
    frame, kernel, words, usual, operations = f.parameters
    job, abandoned = f.stack("[2 x ptr]"), word(frame, layout.ABANDONED)
    f.store(kernel, word(job, _KERNEL))
    f.store(words, word(job, _WORDS))
    f.store(f.constant(0), abandoned)
    tasks = usual * (unsigned_quotient(operations, usual * _TASK_WORK) + 1).at_most(_MOST_CUTS)
    for several in f.either(usual > 1) if shared else [False]:
        if several:
            goes_on = f.address_of(_define_goes_on(module))
            _share(frame, f.address_of("watched_task"), job, tasks, while_waiting=goes_on)
        else:
            with f.loop(0, tasks) as task:
                f.run("watched_task", frame, job, task, tasks, 0)
    f.ret(f.load(abandoned, I64).equals(0))
    return name


def _define_poll(module: Module) -> None:
    f = module.function("poll_python", BIT, PTR, attributes="noinline")
    (frame,), time = f.parameters, f.stack("[2 x i64]")
    f.call("timespec_get", I32, time, f.constant(1, I32))
    now = f.load(time, I64) * 10**9 + f.load(word(time, 1), I32).to(I64)
    # The clock may be set back, so any change of period counts.
    period, last = now / _PERIOD, word(frame, layout.POLLED)
    with f.when(period.equals(f.load(last, I64))):
        f.ret(1)
    f.store(period, last)
    f.ret(f.call("service", BIT, frame, layout.POLL, 0, 0, 0))


def _define_task(module: Module) -> None:
    f = module.function("watched_task", None, PTR, PTR, I64, I64, I64, attributes="noinline")
    frame, job, task, tasks, thread = f.parameters
    with f.when(f.call(_define_goes_on(module), BIT, frame, thread)):
        kernel, words = (f.load(word(job, at), PTR) for at in (_KERNEL, _WORDS))
        f.run(kernel, frame, words, task, tasks, thread)


def _define_goes_on(module: Module) -> str:
    """`goes_on(frame, thread)` is false once Python has raised an error in this kernel's time."""
    if (name := "goes_on") not in module.functions:
        f = module.function(name, BIT, PTR, I64, attributes="noinline cold")
        frame, thread = f.parameters
        fail_if_abandoned(frame)
        # Thread 0 is the caller's own.
        with f.when(thread.equals(0)), f.when(~poll(frame)):
            f.store(f.constant(1), word(frame, layout.ABANDONED))
            f.ret(0)
        f.ret(1)
    return name
