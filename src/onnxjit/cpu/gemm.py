"""Matrix products and direct convolutions, blocked for the caches.

A block of the right operand stays in the second-level cache while tiles of rows pass over it, and
the next block is prefetched meanwhile. The left operand is read where it lies.
"""

from collections.abc import Iterator
from contextlib import nullcontext

from onnxjit.cpu import tiles
from onnxjit.cpu.arithmetic import memory_kind
from onnxjit.cpu.blocks import Method
from onnxjit.cpu.loops import emit_run
from onnxjit.cpu.schedule import Scratch, Span, Task
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.cpu.tiles import Tile
from onnxjit.cpu.transposes import SIDE, crossing_loads, emit_crossed
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol, ceil_div, grouped, larger, smaller
from onnxjit.ir.dtypes import UINT8, DType, widened
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Gemm, Store, extent, trips
from onnxjit.kernels.scalar import Buffer, Choose, Literal, Load, Packed, Scalar
from onnxjit.native.target import Target
from onnxjit.native.values import PTR, U8, Value

_DEEPEST_BLOCK = 2304
"""Bytes of each left row in one block of depth: a tile's rows must stay in the first cache."""

_WIDEST_BLOCK = 256
_FEW_ROWS = 32


def tile_for(gemm: Gemm, target: Target) -> Tile:
    if isinstance(gemm.right, Packed) and isinstance(gemm.right.layout, Tile):
        return gemm.right.layout
    left, right = (widened(x.dtype) for x in (gemm.left, gemm.right))
    return tiles.choose_tile(target, left, right, gemm.dtype, extent(gemm.column))


def is_in_memory(left: Scalar, run: Dim) -> bool:
    """Whether each run of `left` is a stretch of memory, or of padding."""
    if isinstance(left, Choose):
        fill = left.if_false
        plain = isinstance(fill, Literal) and (fill.value == 0 or fill.dtype == UINT8)
        return plain and isinstance(run, int) and isinstance(left.if_true, Load)
    return isinstance(left, Load) and not left.lookups


def address(site: Site, left: Scalar, run: Dim) -> Value:
    """Where `left` is, for one that `is_in_memory`."""
    if isinstance(left, Choose):
        assert isinstance(left.if_false, Literal)
        fill = site.f.table([left.if_false.value] * (dims.typical(run) * left.dtype.itemsize), U8)
        return site.condition(left.condition).select(address(site, left.if_true, run), fill)
    assert isinstance(left, Load)
    return site.pointer(left.buffer).moved(site.dim(left.offset), memory_kind(left.dtype))


def copy_run(
    site: Site, gemm: Gemm, dtype: DType, into: Value, run: Span, aligned: int = 64
) -> None:
    """Writes out a stretch of the left operand, for the site's row and tap."""
    copy = Buffer(dtype, ())
    # The store rounds to a 16-bit float by itself.
    store = Store((), Load(dtype, copy, gemm.run), scalar.cast(gemm.left, widened(dtype)))
    site = site.using({copy: into.moved(-run.start, memory_kind(dtype))})
    emit_run(site, store, gemm.run, run, aligned=aligned)


def _each_row_and_tap(
    site: Site, gemm: Gemm, rows: Span, taps: Span
) -> Iterator[tuple[Site, Value, Value]]:
    """Loops over both. Rows on one line of an image share the divisions that find that line."""
    f = site.f
    calls = (call for dim in scalar.all_dims(gemm.left) for call in dims.calls_in(dim))
    divisors = [x.args[1] for x in calls if x.function == "div" and x.args[0] is gemm.row]
    length = min(divisors, key=dims.typical, default=extent(gemm.row))
    line, pixel = Symbol("line"), dims.index("pixel", length)
    size = site.dim(length)
    first, last = (unsigned_quotient(row, size) for row in (rows.start, rows.stop - 1))
    with f.loop(first, last + 1) if divisors else nullcontext(f.constant(0)) as number:
        start, inner = number * size, site.at(line, number).at(gemm.row, line * length + pixel)
        pixels = (rows.start - start).at_least(0), (rows.stop - start).at_most(size)
        with f.loop(*taps) as tap, f.loop(*pixels) as x:
            yield inner.at_position(gemm.taps, tap).at(pixel, x), start + x, tap


def _evenly(total: Dim, most: Dim) -> Dim:
    """The size of each part, when `total` is cut into the fewest equal parts of at most `most`."""
    return grouped(ceil_div(total, larger(grouped(ceil_div(total, most)), 1)))


class Direct(Method):
    """With `packs_all`, there is room for every panel of a right operand that is not constant.

    Blocks of depth are multiples of `grain` steps.
    """

    def __init__(
        self,
        gemm: Gemm,
        target: Target,
        scratch: Scratch,
        tallest: int,
        *,
        packs_all: bool = False,
        grain: int = 16,
    ) -> None:
        tile, run = tile_for(gemm, target), extent(gemm.run)
        self.taps, self.steps = trips(gemm.taps), grouped(ceil_div(run, tile.group))
        super().__init__(gemm, tile, extent(gemm.row), self.taps * self.steps)
        self.tallest = tallest
        self.panel_bytes = self.taps * self.steps * tile.step_bytes
        group_bytes = tile.group * tile.left.itemsize
        deepest = _DEEPEST_BLOCK // group_bytes
        self.block_steps = larger(grouped(ceil_div(_evenly(self.steps, deepest), grain)), 1) * grain
        self.block_taps = _evenly(self.taps, larger(deepest // larger(self.steps, 1), 1))
        slice_bytes = self.block_taps * smaller(self.block_steps, self.steps) * tile.step_bytes
        # Nothing prefetches the first block, so with few rows to hide that behind it is kept small.
        few = dims.at_most(extent(gemm.row), _FEW_ROWS) * dims.below(1, extent(gemm.row))
        fitting = dims.choose(few, target.cache_bytes // 16, target.cache_bytes // 4) // larger(
            slice_bytes, 1
        )
        self.widest = grouped(dims.clamp(fitting, 1, _WIDEST_BLOCK // tile.width))
        self.one_block = (
            self.block_taps == self.taps and dims.at_most(self.steps, self.block_steps) == 1
        )
        self.in_place = (
            is_in_memory(gemm.left, run) and gemm.left.dtype == tile.left and run % tile.group == 0
        )

        self.row_bytes = self.widest * tile.width * tile.sums.itemsize
        self.copy_bytes = self.block_steps * group_bytes
        self.sums = scratch.take((tile.rows if self.one_block else tallest) * self.row_bytes)
        self.starts = scratch.take(self.block_taps * tile.rows * 8)
        self.copies = scratch.take(
            0 if self.in_place else self.block_taps * tile.rows * self.copy_bytes
        )
        self.packed = scratch.take(self.packed_bytes(self.panels if packs_all else self.widest))

    def packed_bytes(self, panels: Dim) -> Dim:
        return 0 if isinstance(self.gemm.right, Packed) else panels * self.panel_bytes

    def emit(self, site: Site, task: Task, rows: Span, panels: Span) -> None:
        self.multiply(site, task, self.pack(site, task, panels), rows, panels)

    def pack(self, site: Site, task: Task, panels: Span) -> Value:
        """Where panel 0 of the right operand is, once `panels` have been packed."""
        gemm, tile, f = self.gemm, self.tile, site.f
        if isinstance(gemm.right, Packed):
            return address(site, gemm.right, 0)
        panel_bytes, run = site.dim(self.panel_bytes), gemm.run
        base = task.memory(site, self.packed).moved(-panels.start * panel_bytes)
        panel = Buffer(tile.right, ())
        step = dims.flatten(gemm.taps, map(extent, gemm.taps)) * self.steps + run // tile.group
        place = (step * tile.width + gemm.column) * tile.group + run % tile.group
        store = Store((), Load(tile.right, panel, place), scalar.cast(gemm.right, tile.right))
        with f.loop(*panels) as number:
            start = base.moved(number * panel_bytes)
            columns = Span(number, number + 1).scaled(tile.width, site.dim(extent(gemm.column)))
            # Stale bytes in the unused columns could be denormals, which are slow.
            ragged = site.condition(dims.below(0, extent(run) % tile.group))
            with f.when((columns.length < tile.width) | ragged):
                f.clear(start, panel_bytes)
            shifted = start.moved(-columns.start * tile.group, memory_kind(tile.right))
            for outer in site.using({panel: shifted}).nest(gemm.taps):
                if tile.width % SIDE == 0 and crossing_loads(store, run, gemm.column):
                    emit_crossed(
                        outer, store, run, gemm.column, Span.up_to(site.dim(extent(run))), columns
                    )
                    continue
                for inner in outer.nest((run,)):
                    emit_run(inner, store, gemm.column, columns, aligned=tile.lanes)
        return base

    def multiply(self, site: Site, task: Task, right: Value, rows: Span, panels: Span) -> None:
        f, tile = site.f, self.tile
        all_taps, all_steps = site.dim(self.taps), site.dim(self.steps)
        row_bytes = site.dim(self.row_bytes)
        # With no depth at all, one empty block still clears the sums.
        for taps in Span.up_to(all_taps).pieces(site.dim(self.block_taps), at_least_one=True):
            for steps in Span.up_to(all_steps).pieces(
                site.dim(self.block_steps), at_least_one=True
            ):
                is_last = (taps.stop >= all_taps) & (steps.stop >= all_steps)
                operand = self.block(site, right, panels, taps, steps, is_last)
                for lines in rows.pieces(tile.rows):
                    starts = self.point_at_rows(site, task, lines, taps, steps)
                    sums = task.memory(site, self.sums)
                    if not self.one_block:
                        sums = sums.moved((lines.start - rows.start) * row_bytes)
                    streams = is_last.select(self.streams(site, lines.start, panels), 0)
                    into = tiles.Sums(sums, row_bytes, taps.start | steps.start, streams)
                    tiles.multiply(site.target, tile, starts, lines, rows, operand, into)
                    with f.when(is_last), f.loop(*lines) as row:
                        finished = sums.moved((row - lines.start) * row_bytes)
                        self.finish(site.at(self.gemm.row, row), finished, panels)

    def block(
        self, site: Site, right: Value, panels: Span, taps: Span, steps: Span, is_last: Value
    ) -> tiles.Right:
        """A block of the right operand, given what `pack` gave."""
        panel_bytes, step_bytes = site.dim(self.panel_bytes), self.tile.step_bytes
        right = right.moved(panels.start * panel_bytes)
        start = right.moved((taps.start * site.dim(self.steps) + steps.start) * step_bytes)
        deeper = start.moved(taps.length * steps.length * step_bytes)
        following = is_last.select(right.moved(panels.length * panel_bytes), deeper)
        return tiles.Right(start, panel_bytes, panels.length, taps.length, steps.length, following)

    def point_at_rows(self, site: Site, task: Task, rows: Span, taps: Span, steps: Span) -> Value:
        """Fills in a tile's table of pointers, first copying what cannot be read in place."""
        f, tile, gemm = site.f, self.tile, self.gemm
        kind, table = memory_kind(tile.left), task.memory(site, self.starts)
        run = steps.scaled(tile.group, site.dim(extent(gemm.run)))
        for inner, row, tap in _each_row_and_tap(site, gemm, rows, taps):
            entry = (tap - taps.start) * tile.rows + (row - rows.start)
            if self.in_place:
                start = address(inner.at(gemm.run, 0), gemm.left, extent(gemm.run)).moved(
                    run.start, kind
                )
            else:
                start = task.memory(site, self.copies).moved(entry * site.dim(self.copy_bytes))
                copy_run(inner, gemm, tile.left, start, run, aligned=16 * tile.group)
            f.store(start, table.moved(entry, PTR))
        return table
