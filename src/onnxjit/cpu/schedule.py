"""How a kernel is cut into tasks, and the code for one of them."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.native.target import Target
from onnxjit.native.values import Number, Value

_LEAST_WORK = 24_000
"""Simple operations on single elements that it takes to repay handing a task to another core."""

_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Machine:
    target: Target
    threads: int

    def tasks(self, work: Dim, units: Dim) -> Dim:
        """How many tasks to cut `units` into, if they hold this much work in all."""
        if self.threads == 1:
            return 1
        worthwhile = dims.smaller(work // _LEAST_WORK, self.threads * _TASKS_PER_THREAD)
        return dims.larger(dims.smaller(worthwhile, units), 1)


@dataclass(frozen=True)
class Task:
    index: Value
    count: Value
    scratch: Value

    def share(self, units: Value) -> tuple[Value, Value]:
        """This task's stretch of `units`."""
        return part(self.index, self.count, units)


def part(index: Value, count: Value, units: Number) -> tuple[Value, Value]:
    """Where part `index` starts and ends, when `units` are dealt evenly into `count` parts."""
    return unsigned_quotient(index * units, count), unsigned_quotient((index + 1) * units, count)


@dataclass(frozen=True)
class Schedule:
    """The kernel is skipped when `size` is 0. Each thread gets `scratch` bytes of its own."""

    size: Dim
    tasks: Dim
    body: Callable[[Site, Task], None]
    scratch: Dim = 0


class Scratch:
    """Lays out a thread's scratch memory."""

    def __init__(self) -> None:
        self.size: Dim = 0

    def take(self, size: Dim) -> Dim:
        """The offset of a new, aligned stretch of `size` bytes."""
        offset = self.size
        self.size += dims.grouped(dims.ceil_div(size, 64)) * 64
        return offset
