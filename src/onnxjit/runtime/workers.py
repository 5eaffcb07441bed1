"""Starts the worker threads, whose code `runtime.pool` generates."""

import ctypes
import os
from collections.abc import Iterator
from functools import cache

import numpy as np

from onnxjit.native.jit import Library, python_symbols

SHARE = "onnxjit_share"
"""`share(pool, kernel, frame, arguments, tasks, idle)` calls `kernel(frame, arguments, task, tasks,
thread)` for each task, and returns when all are done. While it waits for other threads it keeps
calling `idle(frame, 0)`, unless that is null."""

# A pool is an array of words. What different threads write lies on different cache lines.
LINE = 16
THREADS, BUSY, DONE, SEATS = range(0, 4 * LINE, LINE)
# Each thread has a seat. The low half of its range is the next task, and the high half is the end.
# A copy of the job shares that cache line, so it arrives together with the range.
RANGE, KERNEL, FRAME, ARGUMENTS, TASKS = range(5)
ASLEEP, LOCK, POOL, NUMBER = range(8, 12)


def _keep_forever(thing: object) -> None:
    """Workers outlive the interpreter, so their code and their pool must too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)


class Pool:
    def __init__(self, code: bytes, imports: tuple[str, ...], threads: int) -> None:
        self.library = Library(code, python_symbols(imports), [SHARE, "worker"])
        _keep_forever(self.library)
        memory = np.zeros(SEATS + (threads + 1) * LINE, np.int64)
        self._words = memory[-memory.ctypes.data // 8 % LINE :]
        self._threads = threads
        self.address: int = self._words.ctypes.data
        _keep_forever(memory)
        self._start()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._words[:] = 0
        self._words[THREADS] = self._threads
        for thread, seat in self._seats():
            lock = _new_lock()
            _acquire(lock, 1)
            self._words[[seat + LOCK, seat + POOL, seat + NUMBER]] = lock, self.address, thread
            _start_thread(self.library["worker"], self.address + 8 * seat)

    def _seats(self) -> Iterator[tuple[int, int]]:
        return ((thread, SEATS + thread * LINE) for thread in range(1, self._threads))


@cache
def shared_pool(code: bytes, imports: tuple[str, ...], threads: int) -> Pool:
    """Sessions with the same thread count share workers, so that they do not spin at each other."""
    return Pool(code, imports, threads)
