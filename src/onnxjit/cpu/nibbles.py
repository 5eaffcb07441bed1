"""Products of 8-bit activations and 4-bit weights that both have a scale for each block of depth.

Weights stay packed two to a byte, and are unpacked in registers.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxjit.cpu import dots, tiles
from onnxjit.cpu.blocks import Method
from onnxjit.cpu.gemm import address
from onnxjit.cpu.schedule import Scratch, Span, Task
from onnxjit.cpu.site import Site
from onnxjit.cpu.tiles import Tile
from onnxjit.ir import dims
from onnxjit.ir.dtypes import FLOAT32, INT8, UINT8, Array
from onnxjit.kernels.program import Gemm, extent, trips
from onnxjit.native.function import Module
from onnxjit.native.target import Target
from onnxjit.native.values import F32, I8, I32, I64, PTR, U8, U32, Value, multiply_add

_LONGEST_PIECE = 32
"""Sums of this many products still fit the 16-bit lanes that AVX2 adds them in."""

_WIDEST_BLOCK = 256
_AHEAD = 2048


@dataclass(frozen=True)
class Plan:
    """A panel is a record for each piece of depth: its nibbles, its scales, then any offsets.

    A weight is its nibble plus an offset. That is `offset`, or one for each record and column.
    """

    tile: Tile
    piece: int
    offset: int | None

    @property
    def record_bytes(self) -> int:
        return self.tile.width * (self.piece // 2 + 4 + (self.offset is None))


def pack(weights: Array, scales: Array, target: Target) -> tuple[Plan, Array]:
    """From int8 `[blocks, block size, columns]` and float32 `[blocks, columns]`."""
    lanes, piece = target.lanes(), min(weights.shape[1], _LONGEST_PIECE)
    tile = Tile(INT8, UINT8, FLOAT32, 8, lanes, *((4, 4) if target.registers == 32 else (4, 2)))
    lowest = int(weights.min())
    plan = Plan(tile, piece, lowest if int(weights.max()) - lowest < 16 else None)
    scales = np.repeat(scales, weights.shape[1] // piece, axis=0)
    # The weights usually lie column by column, and bytes are slow to transpose, so words are.
    weights = np.ascontiguousarray(weights.transpose(2, 0, 1)).reshape(-1, len(scales), piece)
    offsets = weights.min(2, keepdims=True) if plan.offset is None else np.int8(lowest)
    words = (weights - offsets).view(np.uint32)

    def in_panels(x: Array) -> Array:
        """`[columns, records, items]` as `[panels, records, bytes]`, with the columns innermost."""
        x = np.pad(x, [(0, -len(x) % tile.width), (0, 0), (0, 0)])
        x = np.moveaxis(x.reshape(-1, tile.width, *x.shape[1:]), 1, -1)
        return np.ascontiguousarray(x).reshape(*x.shape[:2], -1).view(UINT8)

    parts = [words[..., ::2] | words[..., 1::2] << 4, scales.T[..., None]]
    parts += [np.asarray(offsets)] if plan.offset is None else []
    return plan, np.concatenate(list(map(in_panels, parts)), axis=2)


class Nibbles(Method):
    tallest = 128

    def __init__(self, gemm: Gemm, plan: Plan, target: Target, scratch: Scratch) -> None:
        self.plan, tile = plan, plan.tile
        self.pieces = dims.index("piece", extent(gemm.run) // plan.piece)
        self.records = dims.typical(trips((*gemm.taps, self.pieces)))
        super().__init__(gemm, tile, extent(gemm.row), self.records * plan.piece // 2)
        self.panel_bytes = self.records * plan.record_bytes
        self.widest = max(
            min(target.cache_bytes // 4 // self.panel_bytes, _WIDEST_BLOCK // tile.width), 1
        )
        self.row_bytes = self.widest * tile.width * 4
        self.sums = scratch.take(tile.rows * self.row_bytes)
        self.left = scratch.take(self.records * tile.rows * (plan.piece + 8))

    def emit(self, site: Site, task: Task, rows: Span, panels: Span) -> None:
        f, gemm, plan = site.f, self.gemm, self.plan
        right = address(site, gemm.right, 0).moved(panels.start * self.panel_bytes)
        left, sums = task.memory(site, self.left), task.memory(site, self.sums)
        name = f"nibbles_{plan.piece}_{plan.offset is None}"
        tiles.define_for_each_height(
            f.module, name, plan.tile, _PARAMETERS, partial(_define, site.target, plan)
        )
        for lines in rows.pieces(plan.tile.rows):
            self._gather_rows(site, lines, left)
            f.run(
                name, lines.length, left, self.records, right, panels.length, sums, self.row_bytes
            )
            with f.loop(*lines) as row:
                self.finish(
                    site.at(gemm.row, row), sums.moved((row - lines.start) * self.row_bytes), panels
                )

    def _gather_rows(self, site: Site, rows: Span, into: Value) -> None:
        """For each record and row: its activations, their scale, and what the offset adds."""
        f, gemm, plan = site.f, self.gemm, self.plan
        assert gemm.scales is not None
        with f.loop(*rows) as row, f.loop(0, self.records) as record:
            inner = site.at(gemm.row, row).at_position((*gemm.taps, self.pieces), record)
            inner = inner.at(gemm.run, inner.dim(self.pieces * plan.piece))
            codes = f.load(address(inner, gemm.left, 0), I8, plan.piece)
            entry = into.moved((record * plan.tile.rows + (row - rows.start)) * (plan.piece + 8))
            total = f.call_pure(f"llvm.vector.reduce.add.v{plan.piece}i32", I32, 1, codes.to(I32))
            f.store(codes, entry)
            f.store(inner.value(gemm.scales[0]), entry.moved(plan.piece))
            f.store(
                total.to(F32) if plan.offset is None else total * plan.offset,
                entry.moved(plan.piece + 4),
            )


_PARAMETERS = (PTR, I64, PTR, I64, PTR, I64)


def _define(target: Target, plan: Plan, module: Module, name: str, rows: int) -> None:
    f = module.function(name, None, *_PARAMETERS, attributes="noinline")
    left, records, right, panels, sums, row_bytes = f.parameters
    tile, lanes, entry_bytes = plan.tile, plan.tile.lanes, plan.piece + 8
    cells = [(row, vector) for row in range(rows) for vector in range(tile.vectors)]
    with f.loop(0, panels) as panel:
        corner = sums.moved(panel * tile.width, F32)
        places = {(r, v): corner.moved(row_bytes * r).moved(v * lanes, F32) for r, v in cells}
        for place in places.values():
            f.store(f.constant(0, F32, lanes), place)
        with f.loop(0, records) as number:
            record = right.moved((panel * records + number) * plan.record_bytes)
            first = left.moved(number * (tile.rows * entry_bytes))
            entries = [first.moved(row * entry_bytes) for row in range(rows)]
            for line in range(0, plan.record_bytes, 64):
                f.prefetch(record.moved(_AHEAD + line))
            scales = record.moved(tile.width * plan.piece // 2)
            for (row, vector), total in _integer_sums(target, plan, record, entries).items():
                factors, place = entries[row].moved(plan.piece), places[row, vector]
                if plan.offset is None:
                    offsets = f.load(scales.moved(tile.width * 4 + vector * lanes), I8, lanes)
                    exact = multiply_add(
                        offsets.to(F32), f.load(factors.moved(4), F32), total.to(F32)
                    )
                else:
                    exact = (total + f.load(factors.moved(4), I32, steady=True)).to(F32)
                scale = f.load(scales.moved(vector * lanes, F32), F32, lanes, steady=True)
                scale *= f.load(factors, F32, steady=True)
                f.store(multiply_add(exact, scale, f.load(place, F32, lanes)), place)


def _integer_sums(
    target: Target, plan: Plan, record: Value, entries: list[Value]
) -> dict[tuple[int, int], Value]:
    """For each row and vector of columns, the sum of activations times nibbles over one record."""
    f, tile, lanes = record.function, plan.tile, plan.tile.lanes
    in_shorts = dots.has_only_short_sums(target)
    # A nibble is the same number whether its byte is signed or not.
    kind = U8 if in_shorts or dots.byte_instruction(target, UINT8, INT8) else I8
    totals: dict[tuple[int, int], Value] = {}
    for four in range(plan.piece // 4):
        start = record.moved(four // 2 * tile.width, U32)
        words = (f.load(start.moved(v * lanes, U32), U32, lanes) for v in range(tile.vectors))
        weights = [((word >> 4 if four % 2 else word) & 0x0F0F0F0F).bits_as(kind) for word in words]
        for row, entry in enumerate(entries):
            codes = f.load(entry.moved(4 * four), I32).spread(lanes).bits_as(I8)
            for vector, nibbles in enumerate(weights):
                if in_shorts:
                    sums = dots.short_sums(target, nibbles, codes)
                    total = totals[row, vector] + sums if four else sums
                else:
                    before = totals[row, vector] if four else f.constant(0, I32, lanes)
                    total = dots.dot(target, before, nibbles, codes)
                totals[row, vector] = dots.settled(target, total)
    return {cell: dots.widened_sums(target, x) if in_shorts else x for cell, x in totals.items()}
