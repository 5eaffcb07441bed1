"""Schedules for loop nests: pointwise work, reductions, rows, scatters and scans."""

from collections.abc import Iterable
from functools import reduce

from onnxjit.cpu import arithmetic
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Span, Task
from onnxjit.cpu.site import Site, unsigned_quotient, widest_regular
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import is_float
from onnxjit.ir.scalars import FLOAT_FUNCTIONS
from onnxjit.kernels import nests, scalar
from onnxjit.kernels import program as k
from onnxjit.kernels.interior import Interior, find_interior
from onnxjit.kernels.plateau import find_plateau
from onnxjit.kernels.program import extent, trips
from onnxjit.kernels.scalar import Apply, Fold, Scalar
from onnxjit.native.target import Target
from onnxjit.native.values import BIT, Value

_CHUNK = 2048
"""A long innermost loop is shared among threads in pieces of this many elements."""

_LONG_FOLD, _COLUMNS = 128, 128
"""Where each element takes that many operations, as in a fold down columns, pieces are smaller."""

_LONGEST_SUM = 8192
_GROUP_ELEMENTS = 2048
_LARGEST_GROUP = 16
_SCANS_ABREAST = 64


def cost(*values: Scalar) -> int:
    """Roughly the instructions for one evaluation."""
    heavy = (isinstance(x, Apply) and x.function in FLOAT_FUNCTIONS for x in scalar.walk(*values))
    return sum(12 if is_heavy else 1 for is_heavy in heavy)


def work(store: k.Store) -> Dim:
    fold = store.fold
    inner = trips(fold.loops) * cost(fold.body) if fold else 0
    return trips(store.loops) * (inner + cost(store.value))


def widths(target: Target, loop: Symbol, *values: Scalar, aligned: int = _CHUNK) -> list[int]:
    """Vector widths that divide `aligned`. Several registers at once hide long latencies."""
    most = aligned & -aligned
    lanes = min(target.lanes(max(4, min(x.dtype.itemsize for x in scalar.walk(*values)))), most)
    irregular = any(loop in y.index.symbols for x in scalar.loads(*values) for y in x.lookups)
    registers = 1 if irregular else 4 if cost(*values) < 12 else 2
    if isinstance(size := extent(loop), int):
        most = min(most, max(size, lanes))
    choices = [lanes * count for count in (4, 2, 1) if count <= min(registers, most // lanes)]
    return [widest_regular(loop, scalar.all_dims(*values), choices), lanes]


def emit_run(
    site: Site, store: k.Store, loop: Symbol, span: Span | None = None, aligned: int = _CHUNK
) -> None:
    """The store along one loop, in vectors. A `span` of it starts at a multiple of `aligned`."""
    plateau = find_plateau(store, loop)
    if plateau is None:
        _emit_vectors(site, store, loop, span, aligned)
        return
    start, stop = span or Span.up_to(site.dim(extent(loop)))
    level, holds = site, site.f.constant(1, BIT)
    for step, symbol in plateau.steps.items():
        first, last = (level.at(loop, end).dim(step) for end in (start, stop - 1))
        level, holds = level.at(symbol, first), holds & first.equals(last)
    for flat in site.f.either(holds):
        _emit_vectors(level, plateau.store if flat else store, loop, span, aligned)


def _emit_vectors(
    site: Site, store: k.Store, loop: Symbol, span: Span | None, aligned: int
) -> None:
    choices = widths(site.target, loop, store.target, store.value, aligned=aligned)
    if interior := find_interior(store, loop):
        span = span or Span.up_to(site.dim(extent(loop)))
        _emit_around(site, store, interior, loop, span, choices[-1])
        return
    for lanes in site.vectors(loop, choices, *(span or ())):
        lanes.store(store.target, lanes.value(store.value))


def _emit_around(
    site: Site, store: k.Store, interior: Interior, loop: Symbol, span: Span, lanes: int
) -> None:
    """The whole vectors of the interior, then what lies before and after them."""
    f = site.f
    stop = site.dim(interior.stop).at_most(span.stop).at_least(span.start) & -lanes
    start = (site.dim(interior.start).at_least(span.start) + (lanes - 1) & -lanes).at_most(stop)
    with f.when(start < stop), f.loop(start, stop, lanes) as first:
        inner = site.vector(loop, first, lanes)
        inner.store(interior.store.target, inner.value(interior.store.value))
    with f.loop(0, 2) as side:
        edge = Span(*map(side.equals(0).select, (span.start, start), (stop, span.stop)))
        for inner in site.vectors(loop, [lanes], *edge):
            inner.store(store.target, inner.value(store.value))


def emit_store(site: Site, store: k.Store, loops: k.Loops) -> None:
    """The store over the last of its loops, which `site` leaves open."""
    fold = store.fold
    if fold and nests.folds_along_rows(store):
        for inner in site.nest(loops):
            inner.store(store.target, inner.value(store.value, {fold: fold_along_row(inner, fold)}))
    elif loops:
        for inner in site.nest(loops[:-1]):
            emit_run(inner, store, loops[-1])
    else:
        site.store(store.target, site.value(store.value))


def fold_along_row(site: Site, fold: Fold) -> Value:
    *outer, loop = fold.loops
    size, lanes = extent(loop), widths(site.target, loop, fold.body)[-1]
    rounds = fold.combiner == "add" and is_float(fold.dtype)
    if not rounds or dims.at_most(trips(fold.loops), _LONGEST_SUM) == 1:
        return arithmetic.join_lanes(fold.combiner, _fold_stretch(site, fold, tuple(outer), None))
    # Summing long rows in stretches keeps late terms from being rounded away.
    total = site.new_total(fold, lanes)
    for inner in site.nest(tuple(outer)):
        for span in Span.up_to(site.dim(size)).pieces(_LONGEST_SUM):
            total.set(total.get() + _fold_stretch(inner, fold, (), span))
    return arithmetic.join_lanes("add", total.get())


def _fold_stretch(site: Site, fold: Fold, outer: k.Loops, span: Span | None) -> Value:
    """A vector of partial results, over `outer` and a span of the fold's last loop."""
    loop = fold.loops[-1]
    wide, lanes = widths(site.target, loop, fold.body)
    totals = {count: site.new_total(fold, count) for count in (wide, lanes)}
    for line in site.nest(outer):
        for inner in line.vectors(loop, [wide, lanes], *(span or ()), masked_tail=True):
            inner.accumulate(fold, totals[inner.lanes], masked=True)
    total = arithmetic.join_lanes(fold.combiner, totals[wide].get(), lanes)
    if wide == lanes or extent(loop) % wide == 0:
        return total
    return arithmetic.join(fold.combiner, total, totals[lanes].get())


def schedule_store(store: k.Store, machine: Machine) -> Schedule:
    loops, by_rows = store.loops, nests.folds_along_rows(store)
    # Threads share the outer loops, flattened. Inner ones stay loops while they are short.
    shared = len(loops) - (bool(loops) and not by_rows)
    each = dims.typical(work(store)) // max(dims.typical(trips(loops)), 1)
    last = extent(loops[-1]) if loops else 1
    size = _COLUMNS if each >= _LONG_FOLD else _CHUNK
    chunked = not by_rows and not (isinstance(last, int) and last <= size)
    while (
        shared > 1
        and not chunked
        and isinstance(inner := trips(loops[shared - 1 :]), int)
        and inner * each <= 4 * _CHUNK
    ):
        shared -= 1
    chunks = dims.grouped(dims.ceil_div(last, size)) if chunked else 1
    units = trips(loops[:shared]) * chunks

    def body(site: Site, task: Task) -> None:
        with site.f.loop(*task.share(site.dim(units))) as unit:
            position = unsigned_quotient(unit, site.dim(chunks))
            inner = site.at_position(loops[:shared], position)
            if not chunked:
                emit_store(inner, store, loops[shared:])
            else:
                chunk = unit - position * site.dim(chunks)
                span = Span(chunk, chunk + 1).scaled(size, site.dim(last))
                emit_run(inner, store, loops[-1], span, aligned=size)

    return Schedule(trips(loops), machine.tasks(work(store), units), body)


class RowStages:
    """The stages of a `Rows` kernel, with its private buffers in scratch memory.

    Short rows go through each stage in groups, so that one row's waits overlap another's work.
    """

    def __init__(self, kernel: k.Rows, scratch: Scratch) -> None:
        self.row = kernel.row
        self.stages = [nests.tidy(stage, coalesce=True) for stage in kernel.stages]
        self.work = extent(self.row) * dims.total(map(work, self.stages))
        lengths = {stage.target.buffer: trips(stage.loops) for stage in self.stages}
        self.row_bytes = {x: lengths[x] * x.dtype.itemsize for x in kernel.private}
        folded = (trips(stage.fold.loops) for stage in self.stages if stage.fold)
        longest = reduce(dims.larger, (*lengths.values(), *folded), dims.total([1]))
        self.group = dims.grouped(dims.clamp(_GROUP_ELEMENTS // longest, 1, _LARGEST_GROUP))
        self.offsets = {x: scratch.take(self.group * size) for x, size in self.row_bytes.items()}

    def emit(self, site: Site, task: Task, rows: Span) -> None:
        f, written = site.f, [stage.target.buffer for stage in self.stages]
        for group in rows.pieces(site.dim(self.group)) if self.stages else ():
            held = site.using(
                {
                    x: task.memory(site, self.offsets[x]).moved(-group.start * site.dim(size))
                    for x, size in self.row_bytes.items()
                }
            )
            for stage in self.stages:
                inner = held.using({x: f.pinned(held.pointer(x)) for x in written})
                with f.loop(*group) as row:
                    emit_store(inner.at(self.row, row), stage, stage.loops)


def schedule_rows(kernel: k.Rows, machine: Machine) -> Schedule:
    scratch, count = Scratch(), extent(kernel.row)
    stages = RowStages(kernel, scratch)

    def body(site: Site, task: Task) -> None:
        stages.emit(site, task, task.share(site.dim(count)))

    return Schedule(count, machine.tasks(stages.work, count), body, scratch.size)


def scatters_runs(kernel: k.Scatter) -> bool:
    """Whether the last loop writes side by side, so that its lanes cannot collide."""
    loops, target = kernel.store.loops, kernel.store.target
    return (
        bool(loops)
        and dims.stride(target.offset, loops[-1]) == 1
        and all(loops[-1] not in lookup.index.symbols for lookup in target.lookups)
    )


def schedule_scatter(kernel: k.Scatter, machine: Machine) -> Schedule:
    loops, target, value = kernel.store.loops, kernel.store.target, kernel.store.value
    contiguous = scatters_runs(kernel)

    def body(site: Site, task: Task) -> None:
        for outer in site.nest(loops[:-1] if contiguous else loops):
            for inner in outer.vectors(loops[-1], [site.target.lanes()]) if contiguous else [outer]:
                update = inner.value(value)
                if kernel.combiner:
                    update = arithmetic.apply(
                        kernel.combiner, inner.load(target, {}, steady=False), update
                    )
                inner.store(target, update)

    return Schedule(trips(loops) * target.buffer.size, 1, body)


def schedule_scan(kernel: k.Scan, machine: Machine) -> Schedule:
    store = kernel.store
    outer, last = store.loops[:-1], store.loops[-1]
    fold = Fold(store.value.dtype, kernel.combiner, (last,), store.value)

    # Scans that lie side by side in memory each take a lane.
    abreast = bool(outer) and dims.stride(store.target.offset, outer[-1]) == 1
    chunks = dims.grouped(dims.ceil_div(extent(outer[-1]), _SCANS_ABREAST)) if abreast else 1
    shared = (*outer[:-1], dims.index("chunk", chunks)) if abreast else outer

    def lanes(site: Site) -> Iterable[Site]:
        if not abreast:
            return [site]
        chunk, across = site.dim(shared[-1]), outer[-1]
        span = Span(chunk, chunk + 1).scaled(_SCANS_ABREAST, site.dim(extent(across)))
        return site.vectors(
            across, widths(site.target, across, store.value, aligned=_SCANS_ABREAST), *span
        )

    def body(site: Site, task: Task) -> None:
        with site.f.loop(*task.share(site.dim(trips(shared)))) as position:
            for some in lanes(site.at_position(shared, position)):
                total = some.new_total(fold, some.lanes)
                for inner in some.nest((last,)):
                    inner.accumulate(fold, total, masked=False)
                    inner.store(store.target, total.get())

    return Schedule(trips(store.loops), machine.tasks(work(store) * 8, trips(shared)), body)
