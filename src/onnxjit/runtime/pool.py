"""The code of the worker threads, which share the tasks of one kernel at a time.

Each thread starts on its own stretch of the tasks, so it tends to meet data that is already in its
cache, and then steals. The caller steals too, so it never waits for a worker that is asleep,
descheduled or lost in a fork. A caller that finds the pool busy does all its tasks itself.

A thread reads the job only after claiming a task, since until that task is done the job cannot
change. Workers are native threads that never touch Python.
"""

from functools import cache

from onnxjit.native.emit import compile_module
from onnxjit.native.function import Function, Module, Variable
from onnxjit.native.jit import YIELD
from onnxjit.native.target import Target
from onnxjit.native.values import BIT, I32, I64, PTR, Number, Value
from onnxjit.runtime import workers as w

_SPINS_PER_YIELD = 512
_YIELDS_BEFORE_SLEEP = 48


def _word(base: Value, index: Number) -> Value:
    return base.moved(index, I64)


def _seat(pool: Value, thread: Value) -> Value:
    return _word(pool, thread * w.LINE + w.SEATS)


def _peek(word: Value) -> Value:
    return word.function.effect(f"load atomic i64, {word} acquire, align 8", I64)


def _publish(word: Value, value: Value) -> None:
    word.function.statement(f"store atomic {value}, {word} release, align 8")


def _update(operation: str, word: Value, value: Value) -> Value:
    return word.function.effect(f"atomicrmw {operation} {word}, {value} acq_rel", I64)


def _has_task(claim: Value) -> Value:
    return (claim & 0xFFFFFFFF) < (claim >> 32)


def _spin(f: Function, target: Target, spins: Variable) -> None:
    if target.is_x86:
        f.run("llvm.x86.sse2.pause")
    elif target.isa == "neon":
        f.run("llvm.aarch64.isb", f.constant(15, I32))
    spins.set(spins.get() + 1)
    with f.when((spins.get() % _SPINS_PER_YIELD).equals(0)):
        f.call(YIELD, I32)


def _define_help(module: Module) -> None:
    f = module.function("help", None, PTR, I64)
    pool, thread = f.parameters
    threads = f.load(_word(pool, w.THREADS), I64)
    with f.loop(thread, thread + threads) as turn:
        seat, done = (
            _seat(pool, (turn < threads).select(turn, turn - threads)),
            Variable(f.constant(0)),
        )
        with f.forever() as leave:
            leave.when(~_has_task(_peek(_word(seat, w.RANGE))))
            claim = _update("add", _word(seat, w.RANGE), f.constant(1))
            leave.when(~_has_task(claim))
            kernel, frame, arguments = (
                f.load(_word(seat, i), PTR) for i in (w.KERNEL, w.FRAME, w.ARGUMENTS)
            )
            f.run(
                kernel,
                frame,
                arguments,
                claim & 0xFFFFFFFF,
                f.load(_word(seat, w.TASKS), I64),
                thread,
            )
            done.set(done.get() + 1)
        with f.when(done.get() > 0):
            _update("add", _word(pool, w.DONE), done.get())


def _define_share(module: Module, target: Target) -> None:
    f = module.function(w.SHARE, None, PTR, PTR, PTR, PTR, I64, PTR)
    pool, kernel, frame, arguments, tasks, idle = f.parameters
    with f.when(_update("xchg", _word(pool, w.BUSY), f.constant(1)).differs(0)):
        with f.loop(0, tasks) as task:
            f.run(kernel, frame, arguments, task, tasks, 0)
        f.ret()
    finished = _peek(_word(pool, w.DONE)) + tasks
    threads = f.load(_word(pool, w.THREADS), I64)
    with f.loop(0, threads) as thread:
        seat = _seat(pool, thread)
        start, end = ((tasks * i + threads - 1) / threads for i in (thread, thread + 1))
        for index, value in zip((w.KERNEL, w.FRAME, w.ARGUMENTS, w.TASKS), f.parameters[1:]):
            f.store(value, _word(seat, index))
        _publish(_word(seat, w.RANGE), end << 32 | start)
        with f.when(_peek(_word(seat, w.ASLEEP)).differs(0) & (start < end)):
            _publish(_word(seat, w.ASLEEP), f.constant(0))
            f.run("PyThread_release_lock", f.load(_word(seat, w.LOCK), PTR))
    f.run("help", pool, 0)
    spins = Variable(f.constant(0))
    with f.forever() as leave:
        leave.when(_peek(_word(pool, w.DONE)).equals(finished))
        with f.when(idle.differs(0)):
            f.call(idle, BIT, frame, 0)
        _spin(f, target, spins)
    _publish(_word(pool, w.BUSY), f.constant(0))


def _define_worker(module: Module, target: Target) -> None:
    f = module.function("worker", None, PTR)
    (seat,) = f.parameters
    pool, thread = f.load(_word(seat, w.POOL), PTR), f.load(_word(seat, w.NUMBER), I64)
    spins = Variable(f.constant(0))
    with f.forever():
        for busy in f.either(_has_task(_peek(_word(seat, w.RANGE)))):
            if busy:
                f.run("help", pool, thread)
                spins.set(0)
            else:
                _spin(f, target, spins)
        with f.when(spins.get() > _SPINS_PER_YIELD * _YIELDS_BEFORE_SLEEP):
            _publish(_word(seat, w.ASLEEP), f.constant(1))
            f.call(
                "PyThread_acquire_lock", I32, f.load(_word(seat, w.LOCK), PTR), f.constant(1, I32)
            )
            spins.set(0)


@cache
def compile_pool(target: Target) -> tuple[bytes, tuple[str, ...]]:
    """The object code, and the names that it imports."""

    def define(module: Module) -> None:
        _define_help(module)
        _define_share(module, target)
        _define_worker(module, target)

    return compile_module(define, target)
