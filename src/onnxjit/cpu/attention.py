"""Attention, a few query rows at a time: their scores never leave the cache."""

from onnxjit.cpu.gemm import Multiplier, Packed
from onnxjit.cpu.loops import RowStages
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Task, part
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import ceil_div, grouped, larger, smaller
from onnxjit.kernels.program import Attention, extent
from onnxjit.native.values import Value

_ROWS = 24
"""A multiple of every tile's height."""


def schedule_attention(kernel: Attention, machine: Machine) -> Schedule:
    scratch = Scratch()
    scores, mix = (
        Multiplier(gemm, machine.target, scratch, _ROWS) for gemm in (kernel.scores, kernel.mix)
    )
    stages = RowStages(kernel.rows, scratch)
    packed_at = [
        scratch.take(0 if isinstance(m.gemm.right, Packed) else m.panels * m.panel_bytes)
        for m in (scores, mix)
    ]
    heads, rows = extent(kernel.scores.batch), extent(kernel.scores.row)
    lengths = {
        kernel.private[0]: extent(kernel.scores.column),
        kernel.private[-1]: extent(kernel.mix.run),
    }
    row_bytes = {buffer: length * buffer.dtype.itemsize for buffer, length in lengths.items()}
    private_at = {buffer: scratch.take(_ROWS * size) for buffer, size in row_bytes.items()}
    blocks = grouped(ceil_div(rows, _ROWS))
    threads = machine.tasks(scores.work + mix.work + stages.work, machine.threads)
    # Each cut of a head packs its keys and values again, so cut only to even out the threads.
    uneven = dims.below(0, heads % threads) * dims.below(heads, 8 * threads)
    cuts = grouped(larger(smaller(dims.choose(uneven, threads, 1), blocks), 1))

    def multiply(
        site: Site, task: Task, by: Multiplier, right: Value, lines: tuple[Value, Value]
    ) -> None:
        panels, most = site.dim(by.panels), site.dim(by.block_panels)
        with site.f.loop(0, panels, most) as first:
            by.emit(site, task.scratch, right, lines, (first, (first + most).at_most(panels)))

    def body(site: Site, task: Task) -> None:
        f = site.f
        with f.loop(*task.share(site.dim(heads * cuts))) as piece:
            head = unsigned_quotient(piece, site.dim(cuts))
            site = site.at(kernel.scores.batch, head)
            keys, values = (
                m.pack(site, task.scratch.moved(site.dim(at)), f.constant(0), site.dim(m.panels))
                for m, at in zip((scores, mix), packed_at)
            )
            with f.loop(
                *part(piece - head * site.dim(cuts), site.dim(cuts), site.dim(blocks))
            ) as block:
                lines = block * _ROWS, (block * _ROWS + _ROWS).at_most(site.dim(rows))
                first, last = (head * site.dim(rows) + line for line in lines)
                inner = site.using(
                    {
                        buffer: task.scratch.moved(
                            site.dim(at) - first * site.dim(row_bytes[buffer])
                        )
                        for buffer, at in private_at.items()
                    }
                )
                multiply(inner, task, scores, keys, lines)
                stages.emit(inner, task.scratch, first, last)
                multiply(inner, task, mix, values, lines)

    tasks = dims.choose(dims.below(1, threads), smaller(heads * cuts, 16 * machine.threads), 1)
    return Schedule(heads * rows * extent(kernel.mix.column), tasks, body, scratch.size)
