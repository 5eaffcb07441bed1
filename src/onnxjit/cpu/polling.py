"""Lets Python handle Ctrl-C during a long run, at no cost to a short one.

Signal handlers run only in the interpreter, so generated code visits it a few times a second: in
loops, between large kernels, and between the tasks that a very large kernel is cut into.
"""

from onnxjit.cpu import loops
from onnxjit.cpu.frame import fail_if, word
from onnxjit.cpu.schedule import Schedule
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.kernels import program as k
from onnxjit.native.function import Module
from onnxjit.native.values import BIT, I32, I64, PTR, Value
from onnxjit.runtime import image as layout
from onnxjit.runtime.workers import SHARE

WATCHED_WORK = 1 << 24
"""A kernel with this many operations is worth a look at the clock."""

_TASK_WORK = 1 << 28
_MOST_CUTS = 1 << 16
_SEARCH_WORK = 256
"""Operations for each result of a sort or a tree."""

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
        case k.Sort() | k.Descend():
            return plan.size * _SEARCH_WORK
        case k.Scatter():
            return 0  # Its updates go in order, so it is one task.
    return k.operations(kernel) + plan.size


def poll(frame: Value) -> Value:
    """Visits Python if that is due. The result is false if Python raised an error."""
    if "poll_python" not in frame.function.module.functions:
        _define_poll(frame.function.module)
    return frame.function.call("poll_python", BIT, frame)


def start(site: Site, frame: Value, kernel: Value, words: Value, tasks: Dim, work: Dim) -> None:
    """Runs each task of a kernel. If Python raises an error, the current function fails."""
    shared = dims.below(1, tasks) != 0
    for short in site.either(dims.below(work, WATCHED_WORK)):
        if short:
            _run_tasks(frame, kernel, words, site.dim(tasks), shared)
        else:
            name = _define_watched(site.f.module, shared)
            fail_if(~site.f.call(name, BIT, frame, kernel, words, site.dim(tasks), site.dim(work)))


def _run_tasks(frame: Value, kernel: Value, words: Value, tasks: Value, shared: bool) -> None:
    f = frame.function
    for several in f.either(tasks > 1) if shared else [False]:
        if several:
            f.run(SHARE, f.load(word(frame, layout.POOL), PTR), kernel, frame, words, tasks)
        else:
            f.run(kernel, frame, words, 0, 1, 0)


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
            pool = f.load(word(frame, layout.POOL), PTR)
            f.run(SHARE, pool, f.address_of("watched_task"), frame, job, tasks)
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
    f.ret(f.call("service", BIT, frame, layout.POLL, 0, 0))


def _define_task(module: Module) -> None:
    f = module.function("watched_task", None, PTR, PTR, I64, I64, I64, attributes="noinline")
    frame, job, task, tasks, thread = f.parameters
    abandoned = word(frame, layout.ABANDONED)
    with f.when(f.load(abandoned, I64).equals(0)):
        kernel, words = (f.load(word(job, at), PTR) for at in (_KERNEL, _WORDS))
        f.run(kernel, frame, words, task, tasks, thread)
        # Thread 0 is the caller's own.
        with f.when(thread.equals(0)), f.when(~poll(frame)):
            f.store(f.constant(1), abandoned)
