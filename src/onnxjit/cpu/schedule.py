"""How a kernel is cut into tasks, and the code for one of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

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
    finite: bool = True
    """Whether kernels may assume that numbers are finite, provided that they check."""
    bfloat16: bool = False
    """Whether products with constant weights may round their operands to bfloat16."""
    brief: bool = True
    """Whether kernels may assume that no row or sum takes long: see `cpu.polling`."""

    def tasks(self, work: Dim, units: Dim) -> Dim:
        """How many tasks to cut `units` into, if they hold this much work in all."""
        if self.threads == 1:
            return 1
        worthwhile = dims.smaller(work // _LEAST_WORK, self.threads * _TASKS_PER_THREAD)
        even = dims.larger(
            worthwhile // self.threads * self.threads, dims.smaller(worthwhile, self.threads)
        )
        return dims.larger(dims.smaller(even, units), 1)


class Span(NamedTuple):
    """The integers from `start` to below `stop`, at run time."""

    start: Value
    stop: Value

    @staticmethod
    def up_to(stop: Value) -> Span:
        return Span(stop.like(0), stop)

    @property
    def length(self) -> Value:
        return self.stop - self.start

    def scaled(self, factor: int, limit: Value) -> Span:
        """From a span of groups to the span of their members, of which there are `limit`."""
        return Span(self.start * factor, (self.stop * factor).at_most(limit))

    def pieces(self, size: Number, *, at_least_one: bool = False) -> Iterator[Span]:
        """A loop over consecutive parts of this span."""
        stop = self.stop.at_least(self.start + 1) if at_least_one else self.stop
        step = size.at_least(1) if isinstance(size, Value) else size
        with self.start.function.loop(self.start, stop, step) as first:
            yield Span(first, (first + step).at_most(self.stop))


@dataclass(frozen=True)
class Task:
    index: Value
    count: Value
    scratch: Value
    not_finite: Value
    common: Value
    """The first thread's scratch memory, where tasks may leave results for a closing call."""

    @property
    def is_closing(self) -> Value:
        return self.count.equals(0)

    def share(self, units: Value) -> Span:
        """This task's stretch of `units`."""
        return part(self.index, self.count, units)

    def memory(self, site: Site, offset: Dim) -> Value:
        """A stretch of this thread's scratch memory, from `Scratch.take`."""
        return self.scratch.moved(site.dim(offset))

    def report_not_finite(self) -> None:
        self.index.function.store(self.index.like(1), self.not_finite)


def part(index: Value, count: Value, units: Number) -> Span:
    """Part number `index`, when `units` are dealt evenly into `count` parts."""
    return Span(*(unsigned_quotient(i * units, count) for i in (index, index + 1)))


@dataclass(frozen=True)
class Schedule:
    """The kernel is skipped when `size` is 0. Each thread gets `scratch` bytes of its own."""

    size: Dim
    tasks: Dim
    body: Callable[[Site, Task], None]
    scratch: Dim = 0
    needs_finite: bool = False
    closes: Dim = 0
    """Whether `body` is called once more, after all the tasks."""


class Scratch:
    """Lays out a thread's scratch memory."""

    def __init__(self) -> None:
        self.size: Dim = 0

    def take(self, size: Dim) -> Dim:
        """The offset of a new, aligned stretch of `size` bytes."""
        offset = self.size
        self.size += dims.grouped(dims.ceil_div(size, 64)) * 64
        return offset
