"""Two products, a few rows at a time, so that what lies between them never leaves the cache.

The names are attention's. A feed-forward block is one head, with constant keys and values.
"""

from onnxjit.cpu.attention import Attention
from onnxjit.cpu.decoding import OneToken, find_sharing
from onnxjit.cpu.gemm import Direct
from onnxjit.cpu.loops import RowStages, emit_store
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Span, Task, part
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import ceil_div, grouped, larger, smaller
from onnxjit.ir.dtypes import FLOAT32
from onnxjit.kernels.program import Chain, extent
from onnxjit.kernels.scalar import Packed
from onnxjit.kernels.softmax import find_softmax

_ROWS = 24
"""A multiple of every tile's height."""

_LONGEST_CUT = 1 << 25
"""In scores. Ctrl-C has to wait for the end of a cut."""

_FEWEST_PACKED_ROWS = 4
"""Fewer queries than this, as when decoding, do not repay packing the keys and values."""


def schedule_chain(kernel: Chain, machine: Machine) -> Schedule:
    scratch, gemms = Scratch(), (kernel.scores, kernel.mix)
    scores, mix = (Direct(gemm, machine.target, scratch, _ROWS, packs_all=True) for gemm in gemms)
    softmax = find_softmax(kernel)
    plain = all(x.tile.left == x.tile.right == FLOAT32 for x in (scores, mix))
    plain &= scores.one_block and not kernel.scores.taps
    attention = (
        Attention(scores, mix, softmax, machine.target, scratch) if softmax and plain else None
    )
    sharing = find_sharing(kernel, machine.target.lanes())
    one_token = None
    if softmax and sharing:
        one_token = OneToken(kernel, softmax, sharing, machine, scratch)
    stages = RowStages(kernel.rows, scratch)
    heads, rows = extent(kernel.scores.batch), extent(kernel.scores.row)
    lengths = {
        kernel.private[0]: extent(kernel.scores.column),
        kernel.private[-1]: extent(kernel.mix.run),
    }
    row_bytes = {buffer: length * buffer.dtype.itemsize for buffer, length in lengths.items()}
    private = {
        buffer: scratch.take(size if attention else _ROWS * size)
        for buffer, size in row_bytes.items()
    }
    blocks = grouped(ceil_div(rows, _ROWS))
    threads = machine.tasks(scores.work + mix.work + stages.work, machine.threads)
    # Each cut of a head packs its keys and values again, so cut only to even out the threads.
    uneven = dims.below(0, heads % threads) * dims.below(heads, 8 * threads)
    prepacked = [isinstance(gemm.right, Packed) for gemm in gemms]
    wanted = 8 * threads if all(prepacked) else dims.choose(uneven, threads, 1)
    wanted = larger(wanted, rows * extent(kernel.scores.column) // _LONGEST_CUT)
    cuts = grouped(larger(smaller(wanted, blocks), 1))
    packs = 1 if any(prepacked) else dims.at_most(_FEWEST_PACKED_ROWS, rows)

    def holding(site: Site, task: Task, lines: Span) -> tuple[Site, Span]:
        """A site where the private buffers have these rows of the head, and the rows' numbers."""
        first = site.dim(kernel.scores.batch * rows) + lines.start
        starts = {
            x: task.memory(site, at).moved(-first * site.dim(row_bytes[x]))
            for x, at in private.items()
        }
        return site.using(starts), Span(first, first + lines.length)

    def in_tiles(site: Site, task: Task, lines: Span) -> None:
        panels = [Span.up_to(site.dim(method.panels)) for method in (scores, mix)]
        keys, values = scores.pack(site, task, panels[0]), mix.pack(site, task, panels[1])
        for block in lines.pieces(_ROWS):
            inner, numbers = holding(site, task, block)
            for some in panels[0].pieces(site.dim(scores.widest)):
                scores.multiply(inner, task, keys, block, some)
            stages.emit(inner, task, numbers)
            for some in panels[1].pieces(site.dim(mix.widest)):
                mix.multiply(inner, task, values, block, some)

    def row_by_row(site: Site, task: Task, lines: Span) -> None:
        with site.f.loop(*lines) as row:
            inner, numbers = holding(site.at(kernel.scores.row, row), task, Span(row, row + 1))
            emit_store(inner, kernel.scores.as_fold(), (kernel.scores.column,))
            stages.emit(inner, task, numbers)
            emit_store(inner, kernel.mix.as_fold(), (kernel.mix.column,))

    tiled = attention.emit if attention else in_tiles

    def body(site: Site, task: Task) -> None:
        with site.f.loop(*task.share(site.dim(heads * cuts))) as piece:
            head = unsigned_quotient(piece, site.dim(cuts))
            cut = part(piece - head * site.dim(cuts), site.dim(cuts), site.dim(blocks))
            lines = cut.scaled(_ROWS, site.dim(rows))
            for packed in site.either(packs):
                (tiled if packed else row_by_row)(site.at(kernel.scores.batch, head), task, lines)

    tasks = dims.choose(dims.below(1, threads), smaller(heads * cuts, 16 * machine.threads), 1)
    size = heads * rows * extent(kernel.mix.column)
    if one_token is None:
        return Schedule(size, tasks, body, scratch.size)

    def either_body(site: Site, task: Task) -> None:
        for decodes in site.either(one_token.applies):
            (one_token.emit if decodes else body)(site, task)

    tasks = dims.choose(one_token.applies, one_token.tasks, grouped(tasks))
    closes = one_token.applies * dims.below(1, one_token.cuts)
    return Schedule(size, tasks, either_body, scratch.size, closes=closes)
