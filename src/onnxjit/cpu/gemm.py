"""Matrix products and convolutions: blocking for the caches, packing, and the epilogue.

A block of the right operand stays in the second-level cache while tiles of rows pass over it, and
the next block is prefetched meanwhile. The left operand is read where it lies.
"""

from dataclasses import dataclass

from onnxjit.cpu import tiles
from onnxjit.cpu.arithmetic import memory_kind
from onnxjit.cpu.loops import emit_run
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Task, part
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.cpu.tiles import Tile
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, ceil_div, grouped, larger, smaller
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Gemm, Store, extent, trips
from onnxjit.kernels.scalar import Buffer, Choose, Literal, Load, Product
from onnxjit.native.target import Target
from onnxjit.native.values import PTR, U8, Value

_DEEPEST_BLOCK = 2304
"""Bytes of each left row in one block of depth: a tile's rows must stay in the first cache."""

_WIDEST_BLOCK = 256
_TALLEST_BLOCK = 192

_MULTIPLIES_PER_OPERATION = 3
"""How many of a product's multiplications take as long as one step of a pointwise loop."""


@dataclass(frozen=True, eq=False)
class Packed(Load):
    """A constant right operand, already in the panels of `tile`. `offset` picks the batch's."""

    tile: Tile | None = None


def tile_for(gemm: Gemm, target: Target) -> Tile:
    if isinstance(gemm.right, Packed) and gemm.right.tile:
        return gemm.right.tile
    return tiles.choose_tile(
        target, gemm.left.dtype, gemm.right.dtype, gemm.dtype, extent(gemm.column)
    )


def _evenly(total: Dim, most: Dim) -> Dim:
    """The size of each part, when `total` is cut into the fewest equal parts of at most `most`."""
    return grouped(ceil_div(total, larger(grouped(ceil_div(total, most)), 1)))


class Multiplier:
    """Emits a product, for any rectangle of its rows and panels."""

    def __init__(self, gemm: Gemm, target: Target, scratch: Scratch, tallest: Dim) -> None:
        self.gemm, self.tile = gemm, (tile := tile_for(gemm, target))
        self.taps = trips(gemm.taps)
        self.steps = grouped(ceil_div(extent(gemm.run), tile.group))
        self.panels = grouped(ceil_div(extent(gemm.column), tile.width))
        self.panel_bytes = self.taps * self.steps * tile.step_bytes
        group_bytes = tile.group * tile.left.itemsize
        deepest = _DEEPEST_BLOCK // group_bytes
        self.block_steps = larger(grouped(ceil_div(_evenly(self.steps, deepest), 16)) * 16, 16)
        self.block_taps = _evenly(self.taps, larger(deepest // larger(self.steps, 1), 1))
        slice_bytes = self.block_taps * smaller(self.block_steps, self.steps) * tile.step_bytes
        fitting = target.cache_bytes // 4 // larger(slice_bytes, 1)
        self.block_panels = dims.clamp(fitting, 1, _WIDEST_BLOCK // tile.width)
        self.one_block = (self.block_taps, dims.at_most(self.steps, self.block_steps)) == (
            self.taps,
            1,
        )
        self.row_bytes = self.block_panels * tile.width * tile.sums.itemsize
        self.sums_at = scratch.take((tile.rows if self.one_block else tallest) * self.row_bytes)
        self.starts_at = scratch.take(self.block_taps * tile.rows * 8)
        self.copy_bytes = self.block_steps * group_bytes
        copied = 0 if self._reads_in_place() else self.block_taps * tile.rows
        self.copies_at = scratch.take(copied * self.copy_bytes)

    def _reads_in_place(self) -> bool:
        left, run = self.gemm.left, extent(self.gemm.run)
        if isinstance(left, Choose):
            zero = isinstance(left.if_false, Literal) and left.if_false.value == 0
            if not (zero and isinstance(run, int)):
                return False
            left = left.if_true
        plain = isinstance(left, Load) and not left.lookups
        return plain and left.dtype == self.tile.left and run % self.tile.group == 0

    def pack(self, site: Site, into: Value, first: Value, last: Value) -> Value:
        """Where panel 0 of the right operand is, once `first` to `last` have been packed `into`."""
        gemm, tile, f = self.gemm, self.tile, site.f
        if isinstance(gemm.right, Packed):
            return site.pointer(gemm.right.buffer).moved(
                site.dim(gemm.right.offset * tile.right.itemsize)
            )
        base = into.moved(-first * site.dim(self.panel_bytes))
        panel = Buffer(tile.right, ())
        run, column, size = gemm.run, gemm.column, site.dim(extent(gemm.column))
        step = dims.flatten(gemm.taps, map(extent, gemm.taps)) * self.steps + run // tile.group
        place = (step * tile.width + column) * tile.group + run % tile.group
        store = Store((), Load(tile.right, panel, place), scalar.cast(gemm.right, tile.right))
        with f.loop(first, last) as number:
            start, left = base.moved(number * site.dim(self.panel_bytes)), number * tile.width
            right = (left + tile.width).at_most(size)
            # Stale bytes in the unused columns could be denormals, which are slow.
            with f.when(
                (right - left < tile.width)
                | site.condition(dims.below(0, extent(run) % tile.group))
            ):
                f.clear(start, site.dim(self.panel_bytes))
            shifted = start.moved(-left * tile.group, memory_kind(tile.right))
            for inner in site.using({panel: shifted}).nest((*gemm.taps, run)):
                emit_run(inner, store, column, left, right, most=1)
        return base

    def emit(
        self,
        site: Site,
        scratch: Value,
        right: Value,
        rows: tuple[Value, Value],
        panels: tuple[Value, Value],
    ) -> None:
        """The product and its epilogue, for at most `block_panels` panels."""
        f, tile, gemm = site.f, self.tile, self.gemm
        taps, steps, panel_bytes = map(site.dim, (self.taps, self.steps, self.panel_bytes))
        block_taps, block_steps, row_bytes = map(
            site.dim, (self.block_taps, self.block_steps, self.row_bytes)
        )
        right = right.moved(panels[0] * panel_bytes)
        count = panels[1] - panels[0]
        tile_count = unsigned_quotient(rows[1] - rows[0] + (tile.rows - 1), tile.rows)
        with (
            f.loop(0, taps.at_least(1), block_taps.at_least(1)) as tap,
            f.loop(0, steps.at_least(1), block_steps) as step,
        ):
            tap_count, step_count = (
                (taps - tap).at_most(block_taps),
                (steps - step).at_most(block_steps),
            )
            block = right.moved((tap * steps + step) * tile.step_bytes)
            is_last = (tap + tap_count >= taps) & (step + step_count >= steps)
            size = tap_count * step_count * tile.step_bytes
            following = is_last.select(right.moved(count * panel_bytes), block.moved(size))
            fetches = tap_count * tile.prefetch_count(step_count)
            stride = (unsigned_quotient(size, fetches * tile_count) + 1).at_most(64)
            with f.loop(0, tile_count) as number:
                top = rows[0] + number * tile.rows
                height = (rows[1] - top).at_most(tile.rows)
                starts = scratch.moved(site.dim(self.starts_at))
                self._point_at_rows(
                    site, scratch, (top, height), (tap, tap_count), (step, step_count)
                )
                sums = scratch.moved(site.dim(self.sums_at))
                sums = sums if self.one_block else sums.moved(number * tile.rows * row_bytes)
                ahead = following.moved(number * fetches * stride)
                operands = starts, tap_count, step_count, block, panel_bytes, count
                tiles.multiply(
                    f,
                    site.target,
                    tile,
                    height,
                    *operands,
                    sums,
                    row_bytes,
                    tap | step,
                    ahead,
                    stride,
                )
                with f.when(is_last), f.loop(0, height) as row:
                    self._finish(site.at(gemm.row, top + row), sums.moved(row * row_bytes), panels)

    def _point_at_rows(
        self,
        site: Site,
        scratch: Value,
        rows: tuple[Value, Value],
        taps: tuple[Value, Value],
        steps: tuple[Value, Value],
    ) -> None:
        """Fills in the tile's table of pointers. Each range is a start and a count."""
        f, tile, gemm = site.f, self.tile, self.gemm
        kind, first = memory_kind(tile.left), steps[0] * tile.group
        with f.loop(0, rows[1]) as row, f.loop(0, taps[1]) as tap:
            inner = site.at(gemm.row, rows[0] + row).at_position(gemm.taps, taps[0] + tap)
            entry = tap * tile.rows + row
            if self._reads_in_place():
                start = self._start_in_place(inner).moved(first, kind)
            else:
                start = scratch.moved(site.dim(self.copies_at) + entry * site.dim(self.copy_bytes))
                copy = Buffer(tile.left, ())
                store = Store(
                    (), Load(tile.left, copy, gemm.run), scalar.cast(gemm.left, tile.left)
                )
                last = (first + steps[1] * tile.group).at_most(site.dim(extent(gemm.run)))
                emit_run(
                    inner.using({copy: start.moved(-first, kind)}),
                    store,
                    gemm.run,
                    first,
                    last,
                    most=1,
                )
            f.store(start, scratch.moved(site.dim(self.starts_at)).moved(entry, PTR))

    def _start_in_place(self, site: Site) -> Value:
        left, run = self.gemm.left, self.gemm.run
        load = left.if_true if isinstance(left, Choose) else left
        assert isinstance(load, Load)
        start = site.pointer(load.buffer).moved(
            site.at(run, 0).dim(load.offset), memory_kind(load.dtype)
        )
        if not isinstance(left, Choose):
            return start
        zeros = site.f.table([0] * (dims.typical(extent(run)) * load.dtype.itemsize), U8)
        return site.condition(left.condition).select(start, zeros)

    def _finish(self, site: Site, sums: Value, panels: tuple[Value, Value]) -> None:
        gemm, width = self.gemm, self.tile.width
        row = Buffer(gemm.dtype, ())
        product = Load(gemm.dtype, row, gemm.column)
        store = gemm.epilogue.mapped(lambda x: product if isinstance(x, Product) else x)
        left, right = panels[0] * width, (panels[1] * width).at_most(site.dim(extent(gemm.column)))
        site = site.using({row: sums.moved(-left, memory_kind(gemm.dtype))})
        emit_run(site, store, gemm.column, left, right, most=self.tile.vectors & -self.tile.vectors)

    @property
    def work(self) -> Dim:
        gemm = self.gemm
        # Even a single row has to read all of the right operand.
        products = (
            (extent(gemm.row) + 2) * self.panels * self.tile.width * (self.taps * self.steps + 16)
        )
        return extent(gemm.batch) * grouped(products // _MULTIPLIES_PER_OPERATION)


def round_up(count: Dim, multiple: Dim) -> Dim:
    return grouped(ceil_div(count, multiple)) * multiple


def schedule_gemm(gemm: Gemm, machine: Machine) -> Schedule:
    scratch = Scratch()
    tile = tile_for(gemm, machine.target)
    multiplier = Multiplier(gemm, machine.target, scratch, _TALLEST_BLOCK)
    packed_at = scratch.take(
        0 if isinstance(gemm.right, Packed) else multiplier.block_panels * multiplier.panel_bytes
    )
    batch, rows, panels = extent(gemm.batch), extent(gemm.row), multiplier.panels
    threads = smaller(machine.tasks(multiplier.work, machine.threads), machine.threads)
    row_tiles = grouped(ceil_div(rows, tile.rows))
    down = grouped(ceil_div(row_tiles, _TALLEST_BLOCK // tile.rows))
    across = grouped(ceil_div(panels, multiplier.block_panels))

    def body(site: Site, task: Task) -> None:
        f = site.f
        tall, wide = _balance(*map(site.dim, (batch, down, across, row_tiles, panels, threads)))
        with f.loop(*task.share(site.dim(batch) * tall * wide)) as block:
            strip = unsigned_quotient(block, wide)
            matrix = unsigned_quotient(strip, tall)
            top, bottom = part(strip - matrix * tall, tall, site.dim(row_tiles))
            columns = part(block - strip * wide, wide, site.dim(panels))
            inner = site.at(gemm.batch, matrix)
            right = multiplier.pack(inner, task.scratch.moved(site.dim(packed_at)), *columns)
            lines = top * tile.rows, (bottom * tile.rows).at_most(site.dim(rows))
            multiplier.emit(inner, task.scratch, right, lines, columns)

    tasks = dims.choose(
        dims.below(1, threads),
        round_up(smaller(batch * down * across, 16 * machine.threads), threads),
        1,
    )
    return Schedule(batch * rows * extent(gemm.column), tasks, body, scratch.size)


def _balance(
    batch: Value, down: Value, across: Value, row_tiles: Value, panels: Value, threads: Value
) -> tuple[Value, Value]:
    """How many blocks to cut the rows and the panels into, so that threads get equal shares.

    Cutting the panels is preferred while there is one block of rows, as each thread then reads
    only its own part of the weights.
    """

    def rounded(count: Value) -> Value:
        return unsigned_quotient(count + threads - 1, threads) * threads

    plenty = batch >= threads * 8
    by_panels = down.equals(1) & (
        (panels >= threads * 8) | (rounded(panels).equals(panels)) | (row_tiles < threads)
    )
    tall = (plenty | by_panels).select(down, rounded(down).at_most(row_tiles))
    return tall, (~plenty & by_panels).select(rounded(across).at_most(panels), across)
