"""Sorting and top-k, as one heap: it keeps the best so far, with the worst of them on top."""

from collections.abc import Callable

from onnxjit.cpu.arithmetic import from_memory, memory_kind
from onnxjit.cpu.schedule import Machine, Schedule, Task
from onnxjit.cpu.site import Site
from onnxjit.kernels.program import Sort
from onnxjit.native.function import Variable
from onnxjit.native.values import I64, Value

Order = Callable[[Value, Value], Value]
"""Whether the element at one position sorts before that at another."""


def schedule_sort(kernel: Sort, machine: Machine) -> Schedule:
    def body(site: Site, task: Task) -> None:
        f, kind = site.f, memory_kind(kernel.keys.dtype)
        length, count = site.dim(kernel.length), site.dim(kernel.count)
        with f.loop(*task.share(site.dim(kernel.rows))) as row:
            keys = site.pointer(kernel.keys).moved(row * length, kind)
            heap = site.pointer(kernel.order).moved(row * count, I64)

            def precedes(i: Value, j: Value) -> Value:
                a, b = (
                    from_memory(f.load(keys.moved(n, kind), kind), kernel.keys.dtype, site.target)
                    for n in (i, j)
                )
                a, b = (b, a) if kernel.descending else (a, b)
                return _is_less(a, b) | (~_is_less(b, a) & (i < j))

            with f.loop(0, count) as filled:
                place = count - 1 - filled
                _sink(heap, count, place, place, precedes)
            with f.loop(count, length) as candidate, f.when(precedes(candidate, f.load(heap, I64))):
                _sink(heap, count, f.constant(0), candidate, precedes)
            with f.loop(1, count) as taken:
                last = heap.moved(count - taken, I64)
                displaced = f.load(last, I64)
                f.store(f.load(heap, I64), last)
                _sink(heap, count - taken, f.constant(0), displaced, precedes)

    work = kernel.rows * (kernel.length * 16 + kernel.count * 400)
    return Schedule(kernel.rows * kernel.count, machine.tasks(work, kernel.rows), body)


def _is_less(a: Value, b: Value) -> Value:
    return (a < b) | (a.equals(a) & b.differs(b)) if a.kind.floating else a < b


def _sink(heap: Value, size: Value, start: Value, item: Value, precedes: Order) -> None:
    """Puts `item` in the hole at `start`, or as far below it as it belongs."""
    f = heap.function
    hole = Variable(start)
    with f.forever() as leave:
        first = hole.get() * 2 + 1
        leave.when(first >= size)
        second = (first + 1).at_most(size - 1)
        a, b = (f.load(heap.moved(child, I64), I64) for child in (first, second))
        second_is_worse = precedes(a, b)
        worse = second_is_worse.select(b, a)
        leave.when(precedes(worse, item))
        f.store(worse, heap.moved(hole.get(), I64))
        hole.set(second_is_worse.select(second, first))
    f.store(item, heap.moved(hole.get(), I64))
