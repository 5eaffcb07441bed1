"""Exact products of bytes, summed in 16 bits wherever the numbers prove that they fit.

Without a dot product for bytes, x86 is twice as fast on 16-bit sums as on 32-bit ones. Real
activations crowd around a centre, so each row is split as `centre + deviation`. For each piece of
depth, Cauchy-Schwarz bounds the sums of deviations times weights by their two norms. A piece that
fails the test is summed in 32 bits.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxjit.cpu import dots, tiles
from onnxjit.cpu.blocks import Method
from onnxjit.cpu.gemm import address, copy_run
from onnxjit.cpu.schedule import Scratch, Span, Task
from onnxjit.cpu.site import Site
from onnxjit.cpu.tiles import Tile
from onnxjit.ir import dims
from onnxjit.ir.dtypes import INT8, INT32, UINT8, UINT16, Array
from onnxjit.kernels.program import Gemm, extent, trips
from onnxjit.native.function import Module, Variable
from onnxjit.native.target import Target
from onnxjit.native.values import I8, I16, I32, I64, PTR, U8, U16, U32, Value, intrinsic

_PIECE = 64
_STEPS = _PIECE // 4
_UNROLL = 4

_BIAS = 128
"""The instruction wants one unsigned operand, so weights are stored with this added."""

_LARGEST_PAIR = 127
"""Two deviations whose sizes add up to no more are bytes, and their products cannot saturate."""

_FEWEST_COLUMNS = 96
"""Fewer do not repay testing the rows."""

_ENTRY_BYTES = 8
"""For each piece and row: what cancels the bias in two 16-bit sums, and in one 32-bit sum."""


@dataclass(frozen=True)
class Plan:
    """The weights are a limit for each piece, then panels: their columns' sums, and their steps.

    A step is four bytes of depth for each column, which make two pairs. A limit is the largest sum
    of squared deviations that the first pairs of a piece, or its second pairs, may meet.
    """

    tile: Tile
    pieces: int

    @property
    def limits_bytes(self) -> int:
        return -(-self.pieces * 2 // 64) * 64

    @property
    def panel_bytes(self) -> int:
        return (1 + self.pieces * _STEPS) * self.tile.step_bytes


def plan_for(gemm: Gemm, target: Target) -> Plan | None:
    depth, columns = dims.typical(trips((*gemm.taps, gemm.run))), extent(gemm.column)
    if (gemm.left.dtype, gemm.right.dtype, gemm.dtype) != (UINT8, INT8, INT32) or gemm.scales:
        return None
    pieces = -(-depth // _PIECE)
    mostly_padding = 4 * depth < 3 * pieces * _PIECE or depth < _PIECE
    if not dots.has_only_short_sums(target) or mostly_padding:
        return None
    tile = Tile(UINT8, UINT8, INT32, 4, target.lanes(), 6, target.registers // 8, _STEPS)
    return Plan(tile, pieces) if dims.typical(columns) >= _FEWEST_COLUMNS else None


def pack(weights: Array, plan: Plan) -> Array:
    """From int8 `[batch, depth, columns]`."""
    (batch, depth, columns), width = weights.shape, plan.tile.width
    weights = np.pad(weights, [(0, 0), (0, plan.pieces * _PIECE - depth), (0, -columns % width)])
    pairs = weights.reshape(batch, plan.pieces, _STEPS, 2, 2, -1)
    norms = np.square(pairs, dtype=np.int16).sum((2, 4), dtype=INT32).max((2, 3))
    limits = np.zeros((batch, plan.limits_bytes // 2), UINT16)
    limits[:, : plan.pieces] = np.minimum(32767**2 // np.maximum(norms, 1), 65534)
    quads = (weights.view(UINT8) ^ _BIAS).reshape(batch, -1, 4, weights.shape[2])
    steps = np.stack(list(np.moveaxis(quads, 2, 0)), axis=-1).view(INT32)[..., 0]
    steps = np.concatenate([weights.sum(1, dtype=INT32, keepdims=True), steps], axis=1)
    panels = steps.reshape(batch, steps.shape[1], -1, width).swapaxes(1, 2).reshape(batch, -1)
    return np.concatenate([limits.view(UINT8), panels.view(UINT8)], axis=1)


class Shorts(Method):
    tallest = 96

    def __init__(self, gemm: Gemm, plan: Plan, target: Target, scratch: Scratch) -> None:
        self.plan, tile = plan, plan.tile
        super().__init__(gemm, tile, extent(gemm.row), plan.pieces * _PIECE // 3)
        self.widest = self.panels
        self.block_panels = max(
            min(target.cache_bytes // 4 // plan.panel_bytes, 256 // tile.width), 1
        )
        self.row_bytes = self.block_panels * tile.width * 4
        self.sums = scratch.take(tile.rows * self.row_bytes)
        self.line = scratch.take((plan.pieces + 1) * _PIECE)
        self.left = scratch.take(self.tallest // tile.rows * _Left.size(plan))

    def emit(self, site: Site, task: Task, rows: Span, panels: Span) -> None:
        f, plan, tile = site.f, self.plan, self.tile
        limits, sums = address(site, self.gemm.right, 0), task.memory(site, self.sums)
        name = f"shorts_{plan.pieces}"
        tiles.define_for_each_height(
            f.module, name, tile, _PARAMETERS, partial(_define, site.target, plan)
        )
        for block in panels.pieces(self.block_panels):
            start = limits.moved(plan.limits_bytes).moved(block.start * plan.panel_bytes)
            following = start.moved(block.length * plan.panel_bytes)
            right = tiles.Right(
                start,
                f.constant(plan.panel_bytes),
                block.length,
                1,
                plan.pieces * _STEPS,
                following,
            )
            for lines in rows.pieces(tile.rows):
                number = (lines.start - rows.start) / tile.rows
                left = task.memory(site, self.left).moved(number * _Left.size(plan))
                with f.when(block.start.equals(panels.start)):
                    self._split_rows(site, task, lines, limits, left)
                ahead = tiles.share_of_prefetching(tile, lines, rows, right)
                into = sums, self.row_bytes, self.streams(site, lines.start, block)
                f.run(name, lines.length, left, start, block.length, *ahead, *into)
                with f.loop(*lines) as row:
                    finished = sums.moved((row - lines.start) * self.row_bytes)
                    self.finish(site.at(self.gemm.row, row), finished, block)

    def _split_rows(self, site: Site, task: Task, rows: Span, limits: Value, left: Value) -> None:
        f, gemm, line = site.f, self.gemm, task.memory(site, self.line)
        run, depth = site.dim(extent(gemm.run)), site.dim(trips((*gemm.taps, gemm.run)))
        f.clear(_Left(self.plan, left).failures, f.constant(self.plan.pieces))
        with f.loop(*rows) as row:
            with f.loop(0, site.dim(trips(gemm.taps))) as tap:
                inner = site.at(gemm.row, row).at_position(gemm.taps, tap)
                copy_run(inner, gemm, UINT8, line.moved(tap * run), Span.up_to(run))
            splitter = _splitter(f.module, self.plan)
            f.run(splitter, line, depth, limits, left, row - rows.start)


@dataclass(frozen=True)
class _Left:
    """Where the parts of a tile's rows are. Those for each piece hold the rows side by side."""

    plan: Plan
    start: Value

    @staticmethod
    def size(plan: Plan) -> int:
        rows = plan.tile.rows
        return -(-(plan.pieces * (rows * (3 * _PIECE + _ENTRY_BYTES) + 1) + rows * 4) // 64) * 64

    def _at(self, before: int, size: int, piece: Value, row: Value | int) -> Value:
        rows = self.plan.tile.rows
        first = self.start.moved(self.plan.pieces * rows * before)
        return first.moved(piece * (rows * size)).moved(row * size)

    def narrow(self, piece: Value, row: Value | int) -> Value:
        """The deviations as bytes."""
        return self._at(0, _PIECE, piece, row)

    def wide(self, piece: Value, row: Value | int) -> Value:
        """The deviations in 16 bits: those at even depths, then those at odd ones."""
        return self._at(_PIECE, 2 * _PIECE, piece, row)

    def entry(self, piece: Value, row: Value | int) -> Value:
        return self._at(3 * _PIECE, _ENTRY_BYTES, piece, row)

    @property
    def centres(self) -> Value:
        return self.entry(self.start.function.constant(self.plan.pieces), 0)

    @property
    def failures(self) -> Value:
        return self.centres.moved(self.plan.tile.rows, I32)


def _splitter(module: Module, plan: Plan) -> str:
    """`split(codes, depth, limits, left, row)` fills in a row. It pads `codes` to whole pieces."""
    name = f"split_{plan.pieces}"
    if name in module.functions:
        return name
    f = module.function(name, None, PTR, I64, PTR, PTR, I64, attributes="noinline")
    codes, depth, limits, start, row = f.parameters
    left, first = _Left(plan, start), f.load(codes, U8, _PIECE).to(I32)
    centre = f.call_pure(f"llvm.vector.reduce.add.v{_PIECE}i32", I32, 1, first) >> 6
    f.store(centre, left.centres.moved(row, I32))
    f.store(centre.to(U8).spread(_PIECE), codes.moved(depth))
    with f.loop(0, plan.pieces) as piece:
        pairs = f.load(codes.moved(piece * _PIECE), U16, _PIECE // 2)
        even, odd = ((x.to(I16) - centre.to(I16)) for x in (pairs & 255, pairs >> 8))
        f.store(pairs.bits_as(U8) - centre.to(U8), left.narrow(piece, row))
        f.store(even, left.wide(piece, row))
        f.store(odd, left.wide(piece, row).moved(_PIECE))
        sums, squares = even + odd, even * even + odd * odd
        too_large = even.at_least(-even) + odd.at_least(-odd) > _LARGEST_PAIR
        squares |= 0 - too_large.to(I16)
        while sums.lanes > 2:
            halves = range(sums.lanes // 2), range(sums.lanes // 2, sums.lanes)
            sums = sums.shuffled(halves[0]) + sums.shuffled(halves[1])
            squares = intrinsic("uadd.sat", *map(squares.shuffled, halves))
        f.store(sums * -_BIAS, left.entry(piece, row))
        f.store((sums.lane(0) + sums.lane(1)).to(I32) * -_BIAS, left.entry(piece, row).moved(4))
        largest = squares.to(U16).lane(0).at_least(squares.to(U16).lane(1))
        fails, flag = largest > f.load(limits.moved(piece, U16), U16), left.failures.moved(piece)
        f.store(f.load(flag, U8) | fails.to(U8), flag)
    return name


_PARAMETERS = (PTR, PTR, I64, PTR, I64, PTR, I64, PTR)


def _define(target: Target, plan: Plan, module: Module, name: str, rows: int) -> None:
    f = module.function(name, None, *_PARAMETERS, attributes="noinline")
    start, right, panels, ahead, ahead_bytes, sums, row_bytes, streams = f.parameters
    tile, lanes, left = plan.tile, plan.tile.lanes, _Left(plan, start)
    cells = [(row, vector) for row in range(rows) for vector in range(tile.vectors)]

    def step_of(steps: Value) -> list[Value]:
        return [f.load(steps.moved(v * lanes, U32), U16, 2 * lanes) for v in range(tile.vectors)]

    def add(totals: dict[tuple[int, int], Variable], row: int, terms: list[Value]) -> None:
        # With a row's multiplications side by side, fewer additions take the multipliers' ports.
        for vector, term in enumerate([dots.settled(target, term) for term in terms]):
            totals[row, vector].set(dots.settled(target, totals[row, vector].get() + term))

    def in_16_bits(piece: Value, steps: Value) -> dict[tuple[int, int], Value]:
        firsts = [f.load(left.entry(piece, r), I32).spread(lanes).bits_as(I16) for r in range(rows)]
        totals = {(r, v): Variable(firsts[r]) for r, v in cells}
        with f.loop(0, _STEPS, _UNROLL) as index:
            for step in range(_UNROLL):
                weights = step_of(
                    steps.moved(index * tile.step_bytes).moved(step * tile.step_bytes)
                )
                for row in range(rows):
                    place = left.narrow(piece, 0).moved(index, I32).moved(row * _PIECE + 4 * step)
                    deviations = f.load(place, I32).spread(lanes).bits_as(I8)
                    add(
                        totals,
                        row,
                        [dots.short_sums(target, w.bits_as(U8), deviations) for w in weights],
                    )
            for _ in range(tile.prefetches * _UNROLL // _STEPS):
                f.prefetch(fetch.get(), locality=2)
                fetch.set(fetch.get().moved(ahead_bytes))
        return {cell: dots.widened_sums(target, total.get()) for cell, total in totals.items()}

    def in_32_bits(piece: Value, steps: Value) -> dict[tuple[int, int], Value]:
        firsts = [f.load(left.entry(piece, r).moved(4), I32).spread(lanes) for r in range(rows)]
        totals = {(r, v): Variable(firsts[r]) for r, v in cells}
        for odd in (0, 1):
            with f.loop(0, _STEPS) as index:
                pairs = step_of(steps.moved(index * tile.step_bytes))
                weights = [(w >> 8 if odd else w << 8 >> 8).to(I16) for w in pairs]
                for row in range(rows):
                    place = left.wide(piece, 0).moved(index, I32).moved((2 * row + odd) * _PIECE)
                    deviations = f.load(place, I32).spread(lanes).bits_as(I16)
                    add(totals, row, [dots.pair_sums(target, w, deviations) for w in weights])
        return {cell: total.get() for cell, total in totals.items()}

    with f.loop(0, panels) as number:
        panel, corner = right.moved(number * plan.panel_bytes), sums.moved(number * tile.width, I32)
        places = {(r, v): corner.moved(row_bytes * r).moved(v * lanes, I32) for r, v in cells}
        fetch, column_sums = Variable(ahead.moved(number * plan.panel_bytes)), step_of(panel)
        tiles.prefetch_streams(tile, streams, rows, number)
        for (row, vector), place in places.items():
            centre = f.load(left.centres.moved(row, I32), I32)
            f.store(column_sums[vector].bits_as(I32) * centre, place)
        with f.loop(0, plan.pieces) as piece:
            steps = panel.moved((piece * _STEPS + 1) * tile.step_bytes)
            for fits in f.either(f.load(left.failures.moved(piece), U8).equals(0)):
                for cell, total in (in_16_bits if fits else in_32_bits)(piece, steps).items():
                    f.store(f.load(places[cell], I32, lanes) + total, places[cell])
