"""Worker threads, which share the tasks of one kernel at a time.

Each thread starts on its own stretch of the tasks, so it tends to meet data that is already in its
cache, and then steals. The caller steals too, so it never waits for a worker that is asleep,
descheduled or lost in a fork. A caller that finds the pool busy does all its tasks itself.

A thread reads the job only after claiming a task, since until that task is done the job cannot
change. Workers are native threads that never touch Python.
"""

import ctypes
import os
from collections.abc import Iterator
from functools import cache

import numpy as np

from onnxjit.native.emit import compile_module
from onnxjit.native.function import Function, Module, Variable
from onnxjit.native.jit import YIELD, Library, python_symbols
from onnxjit.native.target import Target, host_target
from onnxjit.native.values import I32, I64, PTR, Number, Value

SHARE = "onnxjit_share"
"""`share(pool, kernel, frame, arguments, tasks)` calls `kernel(frame, arguments, task, tasks,
thread)` for each task, and returns when all are done."""

# A pool is an array of words. What different threads write lies on different cache lines.
_LINE = 16
_KERNEL, _FRAME, _ARGUMENTS, _TASKS, _THREADS = range(5)
_BUSY, _DONE, _SEATS = _LINE, 2 * _LINE, 3 * _LINE
# Each thread has a seat. The low half of its range is the next task, and the high half is the end.
_RANGE, _ASLEEP, _LOCK, _POOL, _NUMBER = 0, 8, 9, 10, 11

_SPINS_PER_YIELD = 512
_YIELDS_BEFORE_SLEEP = 48


def _word(base: Value, index: Number) -> Value:
    return base.moved(index, I64)


def _seat(pool: Value, thread: Value) -> Value:
    return _word(pool, thread * _LINE + _SEATS)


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
    threads, done = f.load(_word(pool, _THREADS), I64), Variable(f.constant(0))
    with f.loop(thread, thread + threads) as turn:
        claims = _word(_seat(pool, (turn < threads).select(turn, turn - threads)), _RANGE)
        with f.forever() as leave:
            leave.when(~_has_task(_peek(claims)))
            claim = _update("add", claims, f.constant(1))
            leave.when(~_has_task(claim))
            kernel, frame, arguments = (
                f.load(_word(pool, i), PTR) for i in (_KERNEL, _FRAME, _ARGUMENTS)
            )
            f.run(
                kernel,
                frame,
                arguments,
                claim & 0xFFFFFFFF,
                f.load(_word(pool, _TASKS), I64),
                thread,
            )
            done.set(done.get() + 1)
    with f.when(done.get() > 0):
        _update("add", _word(pool, _DONE), done.get())


def _define_share(module: Module, target: Target) -> None:
    f = module.function(SHARE, None, PTR, PTR, PTR, PTR, I64)
    pool, kernel, frame, arguments, tasks = f.parameters
    with f.when(_update("xchg", _word(pool, _BUSY), f.constant(1)).differs(0)):
        with f.loop(0, tasks) as task:
            f.run(kernel, frame, arguments, task, tasks, 0)
        f.ret()
    for index, value in zip((_KERNEL, _FRAME, _ARGUMENTS, _TASKS), f.parameters[1:]):
        f.store(value, _word(pool, index))
    finished = _peek(_word(pool, _DONE)) + tasks
    threads = f.load(_word(pool, _THREADS), I64)
    with f.loop(0, threads) as thread:
        seat = _seat(pool, thread)
        start, end = ((tasks * i + threads - 1) / threads for i in (thread, thread + 1))
        _publish(_word(seat, _RANGE), end << 32 | start)
        with f.when(_peek(_word(seat, _ASLEEP)).differs(0) & (start < end)):
            _publish(_word(seat, _ASLEEP), f.constant(0))
            f.run("PyThread_release_lock", f.load(_word(seat, _LOCK), PTR))
    f.run("help", pool, 0)
    spins = Variable(f.constant(0))
    with f.forever() as leave:
        leave.when(_peek(_word(pool, _DONE)).equals(finished))
        _spin(f, target, spins)
    _publish(_word(pool, _BUSY), f.constant(0))


def _define_worker(module: Module, target: Target) -> None:
    f = module.function("worker", None, PTR)
    (seat,) = f.parameters
    pool, thread = f.load(_word(seat, _POOL), PTR), f.load(_word(seat, _NUMBER), I64)
    spins = Variable(f.constant(0))
    with f.forever():
        for busy in f.either(_has_task(_peek(_word(seat, _RANGE)))):
            if busy:
                f.run("help", pool, thread)
                spins.set(0)
            else:
                _spin(f, target, spins)
        with f.when(spins.get() > _SPINS_PER_YIELD * _YIELDS_BEFORE_SLEEP):
            _publish(_word(seat, _ASLEEP), f.constant(1))
            f.call(
                "PyThread_acquire_lock", I32, f.load(_word(seat, _LOCK), PTR), f.constant(1, I32)
            )
            spins.set(0)


def _keep_forever(thing: object) -> None:
    """Workers outlive the interpreter, so their code and their pool must too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@cache
def library() -> Library:
    module, target = Module(), host_target()
    _define_help(module)
    _define_share(module, target)
    _define_worker(module, target)
    imports = python_symbols(module.declarations)
    loaded = Library(compile_module(module, target), imports, [SHARE, "worker"])
    _keep_forever(loaded)
    return loaded


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class Pool:
    def __init__(self, threads: int) -> None:
        memory = np.zeros(_SEATS + (threads + 1) * _LINE, np.int64)
        self._words = memory[-memory.ctypes.data // 8 % _LINE :]
        self._threads = threads
        self.address: int = self._words.ctypes.data
        _keep_forever(memory)
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._words[:] = 0
        self._words[_THREADS] = self._threads
        for thread, seat in self._seats():
            lock = _new_lock()
            _acquire(lock, 1)
            self._words[[seat + _LOCK, seat + _POOL, seat + _NUMBER]] = lock, self.address, thread
            _start_thread(library()["worker"], self.address + 8 * seat)

    def _seats(self) -> Iterator[tuple[int, int]]:
        return ((thread, _SEATS + thread * _LINE) for thread in range(1, self._threads))


@cache
def shared_pool(threads: int) -> Pool:
    """Sessions with the same thread count share workers, so that they do not spin at each other."""
    return Pool(threads)
