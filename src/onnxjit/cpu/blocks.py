"""What all matrix products share: cutting the result into blocks for threads, and the epilogue."""

from abc import ABC, abstractmethod

from onnxjit.cpu.arithmetic import memory_kind
from onnxjit.cpu.loops import emit_run
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Span, Task, part
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.cpu.tiles import Tile
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, ceil_div, grouped, smaller
from onnxjit.kernels.program import Gemm, extent
from onnxjit.kernels.scalar import Buffer, Load, Product
from onnxjit.native.values import Value

_MULTIPLIES_PER_OPERATION = 3
"""How many of a product's multiplications take as long as one step of a pointwise loop."""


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

    def finish(self, site: Site, sums: Value, panels: Span) -> None:
        """The epilogue for the site's row, whose finished sums for `panels` start at `sums`."""
        gemm, width = self.gemm, self.tile.width
        row = Buffer(gemm.dtype, ())
        product = Load(gemm.dtype, row, gemm.column)
        store = gemm.epilogue.mapped(lambda x: product if isinstance(x, Product) else x)
        columns = panels.scaled(width, site.dim(extent(gemm.column)))
        site = site.using({row: sums.moved(-columns.start, memory_kind(gemm.dtype))})
        emit_run(site, store, gemm.column, columns, aligned=width)


def schedule_blocks(method: Method, scratch: Scratch, machine: Machine) -> Schedule:
    gemm, height = method.gemm, method.tile.rows
    batch, threads = extent(gemm.batch), machine.tasks(method.work, machine.threads)
    row_tiles = grouped(ceil_div(method.rows, height))
    down = grouped(ceil_div(row_tiles, method.tallest // height))
    across = grouped(ceil_div(method.panels, method.widest))

    def body(site: Site, task: Task) -> None:
        sizes = batch, down, across, row_tiles, method.panels, threads
        tall, wide = _balance(*map(site.dim, sizes))
        with site.f.loop(*task.share(site.dim(batch) * tall * wide)) as block:
            strip = unsigned_quotient(block, wide)
            matrix = unsigned_quotient(strip, tall)
            tiles = part(strip - matrix * tall, tall, site.dim(row_tiles))
            panels = part(block - strip * wide, wide, site.dim(method.panels))
            rows = tiles.scaled(height, site.dim(method.rows))
            method.emit(site.at(gemm.batch, matrix), task, rows, panels)

    shares = grouped(ceil_div(smaller(batch * down * across, 16 * machine.threads), threads))
    tasks = dims.choose(dims.below(1, threads), shares * threads, 1)
    size = batch * extent(gemm.row) * extent(gemm.column)
    return Schedule(size, tasks, body, scratch.size, method.needs_finite)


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
    even = (panels >= threads * 8) | rounded(panels).equals(panels)
    by_panels = down.equals(1) & (even | (row_tiles < threads))
    tall = (plenty | by_panels).select(down, rounded(down).at_most(row_tiles))
    return tall, (~plenty & by_panels).select(rounded(across).at_most(panels), across)
