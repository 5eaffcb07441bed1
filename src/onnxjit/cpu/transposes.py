"""Stores that read along one loop and write along another, in squares turned in registers."""

from onnxjit.cpu.arithmetic import memory_kind
from onnxjit.cpu.loops import cost, emit_run, work
from onnxjit.cpu.schedule import Machine, Schedule, Span, Task
from onnxjit.cpu.site import Site
from onnxjit.ir import dims
from onnxjit.ir.dims import Symbol, ceil_div, grouped
from onnxjit.ir.dtypes import BOOL, widened
from onnxjit.kernels import nests, scalar
from onnxjit.kernels.program import Store, extent, trips
from onnxjit.kernels.scalar import Choose, Load
from onnxjit.native.values import Value, from_lanes

SIDE = 8
_MOST_PLANES = 4
_PIXELS = 1024

_COSTLIEST = 40
"""A square repeats the store's code for each row."""

_BLOCK = 32
"""Squares are visited in blocks of this side, which use whole cache lines both ways."""


def crossing_loads(store: Store, down: Symbol, across: Symbol) -> list[Load]:
    """The loads that are contiguous along `down`, but not along `across`."""
    if any(isinstance(x, Choose | scalar.Fold) for x in scalar.walk(store.value)):
        return []
    if (
        cost(store.value) > _COSTLIEST
        or min(dims.typical(extent(loop)) for loop in (down, across)) < SIDE
    ):
        return []
    return [
        load
        for load in scalar.loads(store.value)
        if not load.lookups
        and load.dtype != BOOL
        and dims.stride(load.offset, down) == 1
        and dims.stride(load.offset, across) not in (0, 1)
    ]


def crossing_loop(store: Store) -> Symbol | None:
    return next((x for x in store.loops[:-1] if crossing_loads(store, x, store.loops[-1])), None)


def emit_crossed(
    site: Site, store: Store, down: Symbol, across: Symbol, rows: Span, columns: Span
) -> None:
    """The store over a rectangle of two loops. `columns` starts at a multiple of SIDE."""
    f, loads = site.f, crossing_loads(store, down, across)
    for lines in rows.pieces(SIDE):
        whole = lines.length.equals(SIDE).select(columns.stop & -SIDE, columns.start)
        # The branch keeps loads for the missing rows of a short strip from leaving the loop.
        with f.when(columns.start < whole), f.loop(columns.start, whole, SIDE) as left:
            squares = {load: _turned(site, load, down, across, lines.start, left) for load in loads}
            for line in range(SIDE):
                inner = site.at(down, lines.start + line).vector(across, left, SIDE)
                known: dict[scalar.Scalar, Value] = {
                    x: square[line] for x, square in squares.items()
                }
                inner.store(store.target, inner.value(store.value, known))
        with f.when(whole < columns.stop), f.loop(*lines) as row:
            emit_run(site.at(down, row), store, across, Span(whole, columns.stop), aligned=SIDE)


def _turned(
    site: Site, load: Load, down: Symbol, across: Symbol, top: Value, left: Value
) -> list[Value]:
    vectors = [site.at(across, left + i).vector(down, top, SIDE).value(load) for i in range(SIDE)]
    # Each round swaps one bit of the vector's number with that bit of the lane's.
    for bit in (4, 2, 1):
        low = [lane + (SIDE - bit) * bool(lane & bit) for lane in range(SIDE)]
        for i in (i for i in range(SIDE) if not i & bit):
            a, b = vectors[i], vectors[i + bit]
            vectors[i], vectors[i + bit] = a.shuffled(low, b), a.shuffled([n + bit for n in low], b)
    return vectors


def interleaves(store: Store) -> bool:
    """Whether it packs together a few planes, such as an image's colours."""
    if len(store.loops) < 2 or store.fold or store.target.dtype != widened(store.target.dtype):
        return False
    pixel, plane = store.loops[-2:]
    count = extent(plane)
    packed = [dims.stride(store.target.offset, loop) for loop in (pixel, plane)] == [count, 1]
    load = nests.leading_load(store.value, (pixel, plane))
    planar = load is not None and dims.stride(load.offset, pixel) == 1
    return isinstance(count, int) and count <= _MOST_PLANES and packed and planar


def schedule_interleaved(store: Store, machine: Machine) -> Schedule:
    *outer, pixel, plane = store.loops
    count, chunk = (
        dims.typical(extent(plane)),
        dims.index("chunk", grouped(ceil_div(extent(pixel), _PIXELS))),
    )
    units, kind = trips((*outer, chunk)), memory_kind(store.target.dtype)

    def body(site: Site, task: Task) -> None:
        with site.f.loop(*task.share(site.dim(units))) as unit:
            line = site.at_position((*outer, chunk), unit)
            span = Span(line.dim(chunk), line.dim(chunk + 1)).scaled(
                _PIXELS, site.dim(extent(pixel))
            )
            for inner in line.vectors(pixel, [SIDE], *span):
                lanes = inner.lanes
                planes = [
                    inner.at(plane, i).value(store.value).to(kind).spread(lanes)
                    for i in range(count)
                ]
                mixed = from_lanes(
                    [planes[i].lane(lane) for lane in range(lanes) for i in range(count)]
                )
                mask = (
                    None
                    if inner.mask is None
                    else inner.mask.shuffled([n // count for n in range(mixed.lanes)])
                )
                site.f.store(mixed, inner.at(plane, 0).address(store.target, {})[0], mask)

    return Schedule(trips(store.loops), machine.tasks(work(store), units), body)


def schedule_crossed(store: Store, down: Symbol, machine: Machine) -> Schedule:
    across = store.loops[-1]
    outer = tuple(loop for loop in store.loops[:-1] if loop is not down)
    tall, wide = (grouped(ceil_div(extent(loop), _BLOCK)) for loop in (down, across))
    blocks = dims.index("down", tall), dims.index("across", wide)
    units = trips(outer + blocks)

    def body(site: Site, task: Task) -> None:
        with site.f.loop(*task.share(site.dim(units))) as unit:
            inner = site.at_position(outer + blocks, unit)
            rows, columns = (
                Span(inner.dim(block), inner.dim(block + 1)).scaled(_BLOCK, site.dim(extent(loop)))
                for block, loop in zip(blocks, (down, across))
            )
            emit_crossed(inner, store, down, across, rows, columns)

    return Schedule(trips(store.loops), machine.tasks(work(store), units), body)
