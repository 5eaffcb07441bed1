"""Measures the most arithmetic and the most memory traffic that this machine can deliver."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

from onnxjit.native.emit import compile_module
from onnxjit.native.function import Module, Variable
from onnxjit.native.jit import Library, clock
from onnxjit.native.target import Target
from onnxjit.native.values import F32, I64, PTR, multiply_add
from onnxjit.runtime.memory import allocate

_CHAINS = 12
_ROUNDS = 4_000_000
_STREAMS = 4
_BYTES = 256 << 20


@dataclass(frozen=True)
class Ceilings:
    """Per second, over all the threads. Operations are float32 multiplications and additions."""

    operations: float
    bytes: float
    ticks: float


def _define(target: Target, module: Module) -> None:
    lanes = target.lanes()
    f = module.function("multiply", None, PTR, I64)
    memory, count = f.parameters
    totals = [Variable(f.load(memory.moved(i * lanes, F32), F32, lanes)) for i in range(_CHAINS)]
    factor = f.load(memory, F32).spread(lanes)
    with f.loop(0, count):
        for total in totals:
            total.set(multiply_add(factor, factor, total.get()))
    for i, total in enumerate(totals):
        f.store(total.get(), memory.moved(i * lanes, F32))

    f = module.function("read", None, PTR, I64)
    memory, count = f.parameters
    total = Variable(f.constant(0))
    with f.loop(0, count / _STREAMS, 64) as offset:
        for stream in range(_STREAMS):
            total.set(total.get() + f.load(memory.moved(count / _STREAMS * stream + offset), I64))
    f.store(total.get(), memory)

    f = module.function("clock", I64)
    f.ret(clock(f, target))


@cache
def measure(target: Target, threads: int) -> Ceilings:
    code, _ = compile_module(partial(_define, target), target)
    library = Library(code, {}, ["multiply", "read", "clock"])
    memory, share = allocate(_BYTES), _BYTES // threads // 4096 * 4096
    memory[:] = 0
    places = [memory.ctypes.data + thread * share for thread in range(threads)]

    def best_time(name: str, count: int) -> float:
        function: Callable[[int, int], None]
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library[name])
        times = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(12):
                start = time.perf_counter()
                list(pool.map(function, places, [count] * threads))
                times.append(time.perf_counter() - start)
        return min(times)

    operations = 2 * _CHAINS * target.lanes() * _ROUNDS
    ticks = ctypes.CFUNCTYPE(ctypes.c_int64)(library["clock"])
    start, first_tick = time.perf_counter(), ticks()
    rates = (
        threads * operations / best_time("multiply", _ROUNDS),
        threads * share / best_time("read", share),
    )
    return Ceilings(*rates, (ticks() - first_tick) / (time.perf_counter() - start))
