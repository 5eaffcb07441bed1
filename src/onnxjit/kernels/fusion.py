"""Joins kernels: pointwise work into epilogues, stages into rows, and rows between two products.

A kernel never moves ahead of a check, since it may need that check to have passed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from onnxjit.kernels import program as k
from onnxjit.kernels.epilogues import with_epilogue
from onnxjit.kernels.rows import as_chain, as_feed_forward, as_rows, is_row_fold
from onnxjit.kernels.scalar import Buffer
from onnxjit.kernels.spread import spread_operands

_FURTHEST_SIBLING = 6


def fuse(program: k.Program) -> None:
    for join in (_join_epilogue, _join_rows, _join_attention, _join_products):
        _sweep(program.steps, _Uses(program), join)
    _join_siblings(program.steps)
    spread_operands(program.steps)
    uses = _Uses(program)
    for step in k.every_step(program.steps):
        if isinstance(step, k.Launch) and isinstance(step.kernel, k.Rows):
            step.kernel = replace(step.kernel, private=uses.private_to(step))


class _Uses:
    def __init__(self, program: k.Program) -> None:
        steps = list(k.every_step(program.steps))
        self.readers = Counter(buffer for step in steps for buffer in set(step.reads()))
        self.readers.update(buffer for buffer, _ in program.outputs)
        self.writers = Counter(buffer for step in steps for buffer in step.writes())
        self.writers.update(program.inputs.values())

    def private_to(self, *steps: k.Step) -> tuple[Buffer, ...]:
        """What these steps write and read, and no others do."""
        inside = Counter(buffer for step in steps for buffer in set(step.reads()))
        written = (buffer for step in steps for buffer in step.writes())
        return tuple(
            x for x in written if 0 < self.readers[x] == inside[x] and self.writers[x] == 1
        )


class _Sweep:
    """The steps of one body so far, with the kernels that are still free to move."""

    def __init__(self, uses: _Uses) -> None:
        self.uses = uses
        self.steps: dict[k.Step, list[Buffer]] = {}
        self.makers: dict[Buffer, k.Launch] = {}
        self.consumed: set[k.Step] = set()

    def movable_makers(self, step: k.Step) -> list[k.Launch]:
        """The kernels that feed `step` and have fed nothing else yet."""
        makers = {self.makers[x] for x in step.reads() if x in self.makers} - self.consumed
        order = {buffer: position for position, buffer in enumerate(step.reads())}
        whole = [m for m in makers if all(self.uses.writers[x] == 1 for x in m.writes())]
        return sorted(whole, key=lambda m: min(order.get(x, len(order)) for x in m.writes()))

    def add(self, step: k.Step) -> None:
        reads = self.steps[step] = step.reads()
        inner = (x for body in step.bodies() for s in k.every_step(body) for x in s.reads())
        self.consumed.update(self.makers[x] for x in (*reads, *inner) if x in self.makers)
        if isinstance(step, k.Launch):
            self.makers.update(dict.fromkeys(step.writes(), step))
        elif isinstance(step, k.Move | k.Assign):
            # What a kernel reads may change here.
            self.makers.clear()

    def joined(self, kernel: k.Kernel, *parts: k.Launch) -> k.Launch:
        """A launch of `kernel` in place of `parts`, of which the last is not yet added."""
        step = k.Launch(kernel, tuple({name: 0 for part in parts for name in part.origins}))
        for part in parts:
            self.steps.pop(part, None)
            self.uses.readers.subtract(set(part.reads()))
            for buffer in part.writes():
                self.makers.pop(buffer, None)
        self.uses.readers.update(set(step.reads()))
        return step


Join = Callable[[_Sweep, k.Launch], k.Launch | None]


def _sweep(steps: list[k.Step], uses: _Uses, join: Join) -> None:
    sweep = _Sweep(uses)
    for step in steps:
        for body in step.bodies():
            _sweep(body, uses, join)
        while isinstance(step, k.Launch) and (fused := join(sweep, step)):
            step = fused
        sweep.add(step)
    steps[:] = sweep.steps


def _join_epilogue(sweep: _Sweep, step: k.Launch) -> k.Launch | None:
    if not isinstance(step.kernel, k.Store):
        return None
    for maker in sweep.movable_makers(step):
        if sweep.uses.private_to(maker, step) and (
            kernel := with_epilogue(maker.kernel, step.kernel)
        ):
            return sweep.joined(kernel, maker, step)
    return None


def _join_rows(sweep: _Sweep, step: k.Launch) -> k.Launch | None:
    for maker in sweep.movable_makers(step):
        if kernel := as_rows(maker.kernel, step.kernel):
            return sweep.joined(kernel, maker, step)
    return None


def _join_attention(sweep: _Sweep, step: k.Launch) -> k.Launch | None:
    if not isinstance(step.kernel, k.Gemm):
        return None
    for middle in sweep.movable_makers(step):
        for first in {sweep.makers[x] for x in middle.reads() if x in sweep.makers} - {middle}:
            between = (*first.writes(), *middle.writes())
            if set(sweep.uses.private_to(first, middle, step)) != set(between):
                continue
            if kernel := as_chain(first.kernel, middle.kernel, step.kernel):
                return sweep.joined(kernel, first, middle, step)
    return None


def _join_products(sweep: _Sweep, step: k.Launch) -> k.Launch | None:
    for maker in sweep.movable_makers(step):
        if sweep.uses.private_to(maker, step) and (
            kernel := as_feed_forward(maker.kernel, step.kernel)
        ):
            return sweep.joined(kernel, maker, step)
    return None


def _join_siblings(steps: list[k.Step]) -> None:
    """Moves a reduction up into a recent kernel that already goes through the same rows."""
    kept: list[k.Step] = []
    for step in steps:
        for body in step.bodies():
            _join_siblings(body)
        if not (isinstance(step, k.Launch) and is_row_fold(step.kernel) and _move_up(step, kept)):
            kept.append(step)
    steps[:] = kept


def _move_up(step: k.Launch, earlier: list[k.Step]) -> bool:
    reads = set(step.reads())
    rows = {buffer for buffer in reads if buffer.role != "constant"}
    for other in earlier[: -_FURTHEST_SIBLING - 1 : -1]:
        if not isinstance(other, k.Launch):
            return False
        related = not rows.isdisjoint([*other.reads(), *other.writes()])
        if related and (kernel := as_rows(other.kernel, step.kernel)):
            other.kernel, other.origins = kernel, tuple(dict.fromkeys(other.origins + step.origins))
            return True
        if not reads.isdisjoint(other.writes()):
            return False
    return False
