"""Pools, and convolutions with few channels to a group. Neighbouring results share their loads.

A table has a pointer to each pixel that a block of results reads, or to a pixel of padding. All the
channels then run through it without a test.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from onnxjit.cpu.arithmetic import from_memory, memory_kind, register_kind
from onnxjit.cpu.dots import settled
from onnxjit.cpu.loops import work
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Span, Task
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol, ceil_div, grouped
from onnxjit.ir.dtypes import BOOL, is_float, widened
from onnxjit.kernels import nests, scalar
from onnxjit.kernels.contraction import NARROW_GROUPS
from onnxjit.kernels.program import Gemm, Loops, Store, extent, trips
from onnxjit.kernels.scalar import Buffer, Choose, Fold, Literal, Load, Scalar, is_constant
from onnxjit.native.function import Variable
from onnxjit.native.values import PTR, Value

_TOGETHER = 8
_MOST_TAPS = 11
_MOST_LINES = 128
_MOST_CHANNELS = 8192


@dataclass(frozen=True)
class Stencil:
    """`window` is what `fold` reads of the image: `load`, with or without padding around it.

    In a grouped convolution, each `group` of neighbouring results also folds its `members`.
    """

    store: Store
    fold: Fold
    window: Scalar
    load: Load
    group: int = 1
    members: Loops = ()

    @property
    def taps(self) -> Loops:
        return self.fold.loops[: len(self.fold.loops) - len(self.members)]


def grouped_as_stencil(gemm: Gemm) -> Store | None:
    """A convolution whose groups are too narrow for a tile, with one loop for all its channels."""
    filters, channels = extent(gemm.column), extent(gemm.run)
    narrow = filters in NARROW_GROUPS and dims.at_most(channels, max(NARROW_GROUPS)) == 1
    convolves = gemm.taps and extent(gemm.batch) != 1 and is_constant(gemm.right)
    if not (narrow and convolves and is_float(gemm.dtype)) or gemm.scales:
        return None
    folded, channel = gemm.as_fold(), dims.index("c", extent(gemm.batch) * filters)
    pixels, (target, value) = nests.without_divisions((gemm.row,), [folded.target, folded.value])
    assert isinstance(target, Load)
    apart = {gemm.batch: channel // filters, gemm.column: channel % filters}
    store = Store((), target, value).substituted((*pixels, channel), apart)
    return store if find_stencil(store) else None


def _group(fold: Fold, channel: Symbol) -> int | None:
    """How many neighbouring channels read the same pixels, if the fold's last loop walks those."""
    member = fold.loops[-1]
    for load, size in product(scalar.loads(fold.body), NARROW_GROUPS):
        rest = load.offset - (channel // size * extent(member) + member)
        if load.buffer.role != "constant" and not dims.symbols_in([rest]) & {channel, member}:
            return size
    return None


def find_stencil(store: Store) -> Stencil | None:
    """If it folds a short window of pixels, for each of the channels in its last loop."""
    fold = store.fold
    if fold is None or not fold.loops or len(store.loops) < 2:
        return None
    *_, pixel, channel = store.loops
    group = _group(fold, channel) if len(fold.loops) > 1 else None
    taps, members = (fold.loops[:-1], fold.loops[-1:]) if group else (fold.loops, ())
    if not group and nests.folds_along_rows(store):
        return None
    if fold.dtype == BOOL:  # Results wait in memory, where a vector of bits has no byte per lane.
        return None
    sizes = extent(taps[-1]), trips(taps[:-1]), extent(channel), trips(members)
    limits = _MOST_TAPS, _MOST_LINES, _MOST_CHANNELS, max(NARROW_GROUPS)
    if not all(isinstance(size, int) and 0 < size <= most for size, most in zip(sizes, limits)):
        return None
    moved = [x for x in scalar.walk(fold.body) if pixel in dims.symbols_in(x.dims())]
    padded = [x for x in scalar.walk(fold.body) if isinstance(x, Choose)]
    window = padded[0] if padded else moved[0] if moved else None
    load = window.if_true if isinstance(window, Choose) else window
    if window is None or not isinstance(load, Load) or {*moved, *padded} - {window, load}:
        return None
    if isinstance(window, Choose):
        fill, condition = window.if_false, window.condition
        if not isinstance(fill, Literal) or dims.symbols_in([condition]) & {channel, *members}:
            return None
        # The pixel of padding is raw memory, where a 16-bit float is spelt the same only if +0.
        if widened(fill.dtype) != fill.dtype and (fill.value != 0 or np.signbit(fill.value)):
            return None
        # The table cannot also serve a load of the same pixels without their padding.
        if pixel in scalar.replaced(fold.body, window, fill).symbols:
            return None
    if load.lookups or dims.typical(extent(pixel)) < _TOGETHER // 2:
        return None
    group = group or 1
    within = channel // group * trips(members) + dims.total(members)
    contiguous = not dims.symbols_in([load.offset - within]) & {channel, *members}
    whole = extent(channel) % group == 0
    return Stencil(store, fold, window, load, group, members) if contiguous and whole else None


def schedule_stencil(stencil: Stencil, machine: Machine) -> Schedule:
    store, fold = stencil.store, stencil.fold
    *outer, pixel, channel = store.loops
    blocks = grouped(ceil_div(extent(pixel), _TOGETHER))
    units, table, scratch = trips(tuple(outer)) * blocks, _Table(stencil), Scratch()
    block_bytes = dims.typical(table.size * extent(channel)) * stencil.load.dtype.itemsize
    strip = max(machine.target.cache_bytes // 2 // block_bytes, 1)
    place = scratch.take(table.size * 8)

    def body(site: Site, task: Task) -> None:
        f, kind = site.f, register_kind(fold.dtype)
        lanes, width = site.target.lanes(max(kind.bits // 8, 4)), site.dim(extent(pixel))
        pointers = task.memory(site, place)
        for row, number in _in_strips(task.share(site.dim(units)), site.dim(blocks), strip):
            line, first = site.at_position(tuple(outer), row), number * _TOGETHER
            table.fill(line, first, pointers)
            for inner in line.vectors(channel, [lanes]):
                results = f.stack(f"[{_TOGETHER} x {kind.spelled(inner.lanes)}]")
                for i, total in enumerate(table.fold(inner, pointers)):
                    f.store(total.get(), results.moved(i * inner.lanes, kind))
                with f.loop(first, (first + _TOGETHER).at_most(width)) as position:
                    folded = f.load(
                        results.moved((position - first) * inner.lanes, kind), kind, inner.lanes
                    )
                    here = inner.at(pixel, position)
                    here.store(store.target, here.value(store.value, {fold: folded}))

    return Schedule(trips(store.loops), machine.tasks(work(store), units), body, scratch.size)


def _in_strips(units: Span, blocks: Value, strip: int) -> Iterator[tuple[Value, Value]]:
    """Each row and block, down one strip of blocks at a time, so a window's lines stay cached."""
    f = blocks.function
    top, bottom = (unsigned_quotient(n, blocks) for n in (units.start, units.stop + blocks - 1))
    for some in Span.up_to(blocks).pieces(strip):
        with f.loop(top, bottom) as row:
            start, stop = (unit - row * blocks for unit in units)
            with f.loop(some.start.at_least(start), some.stop.at_most(stop)) as block:
                yield row, block


class _Table:
    """For each line of the window, an entry for each pixel. `uses` has its results and taps."""

    def __init__(self, stencil: Stencil) -> None:
        self.stencil, self.first = stencil, Symbol("first")
        self.pixel, self.channel = stencil.store.loops[-2:]
        self.lines, self.tap = stencil.taps[:-1], stencil.taps[-1]
        uses: dict[tuple[Dim, ...], list[tuple[int, int]]] = {}
        for i, j in product(range(_TOGETHER), range(dims.typical(extent(self.tap)))):
            at = {self.pixel: self.first + i, self.tap: j}
            read = tuple(dims.substitute(dim, at) for dim in scalar.all_dims(stencil.window))
            uses.setdefault(read, []).append((i, j))
        self.uses = list(uses.values())
        self.size = trips(self.lines) * len(uses)

    def _entry(self, line: Site, pointers: Value, number: int) -> Value:
        row = line.dim(dims.flatten(self.lines, map(extent, self.lines)) * len(self.uses))
        return pointers.moved(row, PTR).moved(number, PTR)

    def fill(self, site: Site, first: Value, pointers: Value) -> None:
        f, window, load = site.f, self.stencil.window, self.stencil.load
        fill = window.if_false if isinstance(window, Choose) else None
        channels = extent(self.channel) // self.stencil.group * trips(self.stencil.members)
        values = [fill.value if isinstance(fill, Literal) else 0] * dims.typical(channels)
        padding = f.table(values, memory_kind(load.dtype))
        left = site.dim(extent(self.pixel)) - first
        for loop in (self.channel, *self.stencil.members):
            site = site.at(loop, 0)
        for line in site.at(self.first, first).nest(self.lines):
            for number, ((i, j), *_) in enumerate(self.uses):
                here, real = line.at(self.pixel, self.first + i).at(self.tap, j), left > i
                if isinstance(window, Choose):
                    real &= here.condition(window.condition)
                pointer = real.select(here.address(load, {})[0], padding)
                f.store(pointer, self._entry(line, pointers, number))

    def fold(self, site: Site, pointers: Value) -> list[Variable]:
        fold, members = self.stencil.fold, self.stencil.members
        totals = [site.new_total(fold, site.lanes) for _ in range(_TOGETHER)]
        for line in site.nest(self.lines):
            for member, (number, uses) in product(
                range(dims.typical(trips(members))), enumerate(self.uses)
            ):
                pixel = self._read(
                    line, site.f.load(self._entry(line, pointers, number), PTR), member
                )
                here = line.at(members[0], member) if members else line
                for i, j in uses:
                    here.at(self.tap, j).accumulate(
                        fold, totals[i], masked=False, known={self.stencil.window: pixel}
                    )
                    totals[i].set(settled(site.target, totals[i].get()))
        return totals

    def _read(self, site: Site, pixel: Value, member: int) -> Value:
        """What each lane's channel takes from a pixel."""
        group, count = self.stencil.group, dims.typical(trips(self.stencil.members))
        dtype = self.stencil.load.dtype
        first = Load(dtype, Buffer(dtype, ()), self.channel // group * count)
        site = site.using({first.buffer: pixel})
        if not 1 < group < site.lanes:
            return site.value(replace(first, offset=first.offset + member))
        start = site.address(first, {})[0].lane(0)
        raw = site.f.load(start, memory_kind(dtype), site.lanes // group * count, steady=True)
        picked = raw.shuffled([lane // group * count + member for lane in range(site.lanes)])
        return from_memory(picked, dtype, site.target)
