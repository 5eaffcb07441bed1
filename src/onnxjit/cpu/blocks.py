"""What all matrix products share: cutting the result into blocks for threads, and the epilogue."""

from abc import ABC, abstractmethod

from onnxjit.cpu.arithmetic import memory_kind
from onnxjit.cpu.loops import emit_run
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Span, Task, part
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.cpu.tiles import Tile
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, ceil_div, grouped, smaller
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Gemm, extent, trips
from onnxjit.kernels.scalar import Buffer, Load
from onnxjit.native.values import I64, PTR, Value

_MULTIPLIES_PER_OPERATION = 3
"""How many of a product's multiplications take as long as one step of a pointwise loop."""

_ROWS_PER_THREAD = 32
"""With so many, reading all the weights costs a thread less than fetching other threads' rows."""

_SMALL_OPERAND = 12_000


class Method(ABC):
    """A way to multiply. It takes blocks of up to `tallest` of its `rows` by `widest` panels."""

    tallest: int
    widest: Dim
    needs_finite = False

    def __init__(self, gemm: Gemm, tile: Tile, rows: Dim, depth: Dim) -> None:
        self.gemm, self.tile, self.rows = gemm, tile, rows
        self.panels = grouped(ceil_div(extent(gemm.column), tile.width))
        # Even a single row has to read all of the right operand.
        products = (rows + 2) * self.panels * tile.width * (depth + 16)
        self.work = extent(gemm.batch) * grouped(products // _MULTIPLIES_PER_OPERATION)

    @abstractmethod
    def emit(self, site: Site, task: Task, rows: Span, panels: Span) -> None:
        """The product and its epilogue, for one block."""

    def streams(self, site: Site, row: Value, panels: Span) -> Value:
        """What `tiles.prefetch_streams` needs to fetch the epilogue's memory, from `row` on."""
        f, gemm = site.f, self.gemm
        along = (
            x
            for x in (gemm.epilogue.target, *scalar.loads(gemm.epilogue.value))
            if gemm.row in x.symbols and dims.stride(x.offset, gemm.column) == 1 and not x.lookups
        )
        loads, table = list(along)[:2], f.stack("[6 x i64]")
        if not loads or loads[0] is not gemm.epilogue.target:
            return f.constant(0, PTR)
        corner = site.at(gemm.column, panels.start * self.tile.width)
        f.store(f.constant(0), table.moved(3, I64))
        for number, x in enumerate(loads):
            first, second = (corner.at(gemm.row, r).address(x, {})[0] for r in (row, row + 1))
            apart = second.to(I64) - first.to(I64)
            panel_bytes = f.constant(self.tile.width * x.dtype.itemsize)
            for place, word in enumerate((first, apart, panel_bytes)):
                f.store(word, table.moved(3 * number + place, I64))
        return table

    def finish(self, site: Site, sums: Value, panels: Span) -> None:
        """The epilogue for the site's row, whose finished sums for `panels` start at `sums`."""
        gemm, width = self.gemm, self.tile.width
        row = Buffer(gemm.dtype, ())
        store = gemm.finished(Load(gemm.dtype, row, gemm.column))
        columns = panels.scaled(width, site.dim(extent(gemm.column)))
        site = site.using({row: sums.moved(-columns.start, memory_kind(gemm.dtype))})
        emit_run(
            site, store, gemm.column, columns, aligned=64 if panels.start.number == 0 else width
        )


def schedule_blocks(method: Method, scratch: Scratch, machine: Machine) -> Schedule:
    gemm, height = method.gemm, method.tile.rows
    batch, threads = extent(gemm.batch), machine.tasks(method.work, machine.threads)
    row_tiles = grouped(ceil_div(method.rows, height))
    down = grouped(ceil_div(row_tiles, method.tallest // height))
    across = grouped(ceil_div(method.panels, method.widest))

    # Cutting a small right operand gains nothing, and loops over known columns are quicker.
    weights = trips((*gemm.taps, gemm.run, gemm.column))
    narrow = across == 1 and dims.at_most(weights, _SMALL_OPERAND) == 1

    def body(site: Site, task: Task) -> None:
        sizes = batch, down, across, row_tiles, method.rows, method.panels, threads
        tall, wide = _balance(*map(site.dim, sizes), may_cut_panels=not narrow)
        with site.f.loop(*task.share(site.dim(batch) * tall * wide)) as block:
            strip = unsigned_quotient(block, wide)
            matrix = unsigned_quotient(strip, tall)
            number, count = strip - matrix * tall, site.dim(method.rows)
            whole_tiles = part(number, tall, site.dim(row_tiles)).scaled(height, count)
            # With one strip for each thread, equal strips matter more than whole tiles.
            equal = (tall <= site.dim(threads)) & (count >= tall * _ROWS_PER_THREAD)
            rows = Span(*map(equal.select, part(number, tall, count), whole_tiles))
            panels = Span.up_to(site.dim(method.panels))
            if not narrow:
                panels = part(block - strip * wide, wide, panels.stop)
            method.emit(site.at(gemm.batch, matrix), task, rows, panels)

    shares = grouped(ceil_div(smaller(batch * down * across, 16 * machine.threads), threads))
    tasks = dims.choose(dims.below(1, threads), shares * threads, 1)
    size = batch * extent(gemm.row) * extent(gemm.column)
    return Schedule(size, tasks, body, scratch.size, method.needs_finite)


def _balance(
    batch: Value,
    down: Value,
    across: Value,
    row_tiles: Value,
    rows: Value,
    panels: Value,
    threads: Value,
    *,
    may_cut_panels: bool,
) -> tuple[Value, Value]:
    """How many blocks to cut the rows and the panels into, so that threads get equal shares.

    A thread that keeps its rows from kernel to kernel finds them in its own cache. With few rows,
    the panels are cut instead, and each thread reads only its own part of the weights.
    """

    def rounded(count: Value) -> Value:
        return unsigned_quotient(count + threads - 1, threads) * threads

    plenty = batch >= threads * 8
    if not may_cut_panels:
        return plenty.select(down, rounded(down).at_most(row_tiles)), down.like(1)
    even = (panels >= threads * 8) | rounded(panels).equals(panels)
    by_panels = (
        down.equals(1) & (rows < threads * _ROWS_PER_THREAD) & (even | (row_tiles < threads))
    )
    tall = (plenty | by_panels).select(down, rounded(down).at_most(row_tiles))
    return tall, (~plenty & by_panels).select(rounded(across).at_most(panels), across)
