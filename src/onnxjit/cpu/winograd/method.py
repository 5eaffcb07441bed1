"""Convolution with fewer multiplications, in patches that stay in the cache from start to end.

An infinity or a NaN would spread over its whole patch, so the kernel watches for them, and the
model then falls back to a variant that convolves directly. Bytes take the smallest transform,
which is exact in 16-bit integers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxjit.cpu import tiles
from onnxjit.cpu.blocks import Method
from onnxjit.cpu.gemm import address, is_in_memory
from onnxjit.cpu.schedule import Scratch, Span, Task
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.cpu.tiles import Tile
from onnxjit.cpu.winograd.matrices import Transform, cheapest
from onnxjit.cpu.winograd.transforms import recombiner, spreader
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, ceil_div, grouped
from onnxjit.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, Array
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Gemm, extent, trips
from onnxjit.kernels.scalar import Packed
from onnxjit.native.target import Target
from onnxjit.native.values import BIT, F32, PTR, Value

_FEWEST_CHANNELS = 16
_WIDEST_BLOCK = 64


@dataclass(frozen=True)
class Plan:
    """The layout of transformed weights: panels of `tile`, with one tap for each product."""

    tile: Tile
    transforms: tuple[Transform, ...]

    def transformed(self, weights: Array) -> Array:
        """`[batch, *window, channels, filters]` as `[batch, products, channels, filters]`."""
        matrix: Array = np.ones((1, 1))
        for transform in self.transforms:
            matrix = np.kron(matrix, transform.matrices()[1])
        if self.tile.sums == INT32:
            # Each axis has halves among its factors. Floats hold these small integers exactly.
            matrix *= 2 ** len(self.transforms)
        flat = weights.reshape(len(weights), matrix.shape[1], -1)
        return np.asarray(matrix.astype(FLOAT32) @ flat).reshape(
            len(weights), -1, *weights.shape[-2:]
        )


def plan_for(gemm: Gemm, tile: Tile, *, finite: bool) -> Plan | None:
    """`tile` is the one that a direct convolution would have."""
    window = gemm.window
    floats = finite and (gemm.left.dtype, gemm.dtype) == (FLOAT32, FLOAT32)
    widened_bytes = (gemm.left.dtype, tile.left, tile.right) == (UINT8, INT16, INT8)
    if window is None or not (floats or widened_bytes):
        return None
    channels, filters = window.channels, extent(gemm.column)
    contiguous = dims.exact_quotient(extent(gemm.run), channels) is not None
    if not (contiguous and is_in_memory(gemm.left, channels) and isinstance(filters, int)):
        return None
    if min(channels, filters) < _FEWEST_CHANNELS:
        return None
    if widened_bytes:
        fits = 4 * 9 * channels * 255 * 128 < 2**31 and channels % 2 == 0
        square = [axis.taps for axis in window.axes] == [3, 3]
        return Plan(replace(tile, right=INT16), (Transform(2, 3),) * 2) if fits and square else None
    # Sizes that vary are judged for a small image or a short signal, where the choice matters most.
    lengths = [window.stops[axis.stop] for axis in window.axes]
    modest = dict.fromkeys(dims.symbols_in(lengths), 2048 if len(lengths) == 1 else 384)
    extents = [max(dims.evaluate(length, modest), 1) for length in lengths]
    transforms = cheapest(extents, [axis.taps for axis in window.axes], channels, filters)
    return Plan(tile, transforms) if transforms else None


class Winograd(Method):
    """Its rows are patches. On a dilated axis, a patch's results lie `dilation` apart."""

    def __init__(self, gemm: Gemm, plan: Plan, target: Target, scratch: Scratch) -> None:
        assert gemm.window is not None
        self.window, self.transforms = window, transforms = gemm.window, plan.transforms
        self.products = math.prod(t.size for t in transforms)
        counts = list(map(grouped, window.stops))
        for axis, transform in zip(window.axes, transforms):
            spans = ceil_div(counts[axis.stop], transform.outputs * axis.dilation)
            counts[axis.stop] = grouped(spans) * axis.dilation
        self.patch = tuple(dims.index(f"p{i}", count) for i, count in enumerate(counts))
        tile, channels = plan.tile, window.channels
        super().__init__(gemm, tile, trips(self.patch), self.products * channels)
        self.widest, self.needs_finite = self.panels, tile.sums == FLOAT32
        self.steps, self.pixel_bytes = channels // tile.group, channels * tile.left.itemsize
        self.slice_bytes = self.steps * tile.step_bytes
        # Weights that stay in the cache need no tall block to repay reading them.
        weights = self.products * self.slice_bytes * dims.typical(self.panels)
        self.tallest = 24 if weights < 2 * target.cache_bytes else 48
        self.block_panels = min(max(_WIDEST_BLOCK // tile.width, 1), dims.typical(self.panels))
        self.sums_bytes = self.block_panels * tile.width * 4
        # The odd line keeps a tile's rows out of each other's cache sets.
        self.spread_bytes = -(-self.products * self.pixel_bytes // 128) * 128 + 64
        self.patch_sums_bytes = self.products * self.sums_bytes + 64
        self.spread = scratch.take(self.tallest * self.spread_bytes)
        self.sums = scratch.take(self.tallest * self.patch_sums_bytes)
        self.results = scratch.take(math.prod(t.outputs for t in transforms) * self.sums_bytes)
        self.pointers = scratch.take(max(self.products, tile.rows) * 8)

    def emit(self, site: Site, task: Task, rows: Span, panels: Span) -> None:
        f = site.f
        spread, sums = task.memory(site, self.spread), task.memory(site, self.sums)
        with f.loop(*rows) as row:
            self._spread(
                site.at_position(self.patch, row),
                task,
                spread.moved((row - rows.start) * self.spread_bytes),
            )
        for block in panels.pieces(self.block_panels):
            self._multiply(site, task, rows, block)
            with f.loop(*rows) as row:
                own = sums.moved((row - rows.start) * self.patch_sums_bytes)
                self._recombine(site.at_position(self.patch, row), task, own, block)

    def _stops(self, offsets: Sequence[Dim]) -> list[Dim]:
        """The place in the result that is `offsets` into the current patch."""
        stops: list[Dim] = list(self.patch)
        for axis, transform, offset in zip(self.window.axes, self.transforms, offsets):
            patch, apart = self.patch[axis.stop], axis.dilation
            stops[axis.stop] = (patch // apart * transform.outputs + offset) * apart + patch % apart
        return stops

    def _spread(self, site: Site, task: Task, into: Value) -> None:
        gemm, window, f = self.gemm, self.window, site.f
        stops = [dims.index(f"s{i}", grouped(size)) for i, size in enumerate(window.stops)]
        taps = [dims.index(f"t{i}", axis.taps) for i, axis in enumerate(window.axes)]
        depth, loops = (
            dims.flatten(taps, map(extent, taps)) * window.channels,
            (*gemm.taps, gemm.run),
        )
        apart = dict(zip(loops, dims.unflatten(depth, map(extent, loops))))
        left = scalar.substitute(gemm.left, {gemm.row: dims.flatten(stops, window.stops), **apart})
        offsets = tuple(dims.index(f"o{i}", t.size) for i, t in enumerate(self.transforms))
        table = task.memory(site, self.pointers)
        zeros = f.table([0] * window.channels, F32)
        for inner in site.nest(offsets):
            # `left` has a meaning only at real stops, so the last of those reaches beyond by taps.
            wanted, read, real = self._stops(offsets), inner, f.constant(1, BIT)
            for stop, position in zip(stops, wanted):
                read = read.at(stop, inner.dim(position))
            for axis, tap in zip(window.axes, taps):
                stop, place = stops[axis.stop], inner.dim(wanted[axis.stop])
                beyond = (place - inner.dim(extent(stop) - axis.dilation)).at_least(0)
                reach = unsigned_quotient(beyond, axis.dilation)
                nearest = place - reach * axis.dilation
                real &= (reach < axis.taps) & (nearest >= 0)
                read = read.at(stop, nearest).at(tap, reach)
            entry = table.moved(inner.dim(dims.flatten(offsets, map(extent, offsets))), PTR)
            f.store(real.select(address(read, left, window.channels), zeros), entry)
        f.run(spreader(f.module, self.transforms, self.tile, window.channels), table, into)

    def _multiply(self, site: Site, task: Task, rows: Span, panels: Span) -> None:
        f, tile = site.f, self.tile
        assert isinstance(self.gemm.right, Packed)
        panel_bytes = f.constant(self.products * self.slice_bytes)
        right = address(site, self.gemm.right, 0).moved(panels.start * panel_bytes)
        table = task.memory(site, self.pointers)
        with f.loop(0, self.products) as product:
            block = right.moved(product * self.slice_bytes)
            is_last = product.equals(self.products - 1)
            following = is_last.select(
                right.moved(panels.length * panel_bytes), block.moved(self.slice_bytes)
            )
            operand = tiles.Right(block, panel_bytes, panels.length, 1, self.steps, following)
            for lines in rows.pieces(tile.rows):
                top = lines.start - rows.start
                first = task.memory(site, self.spread).moved(
                    top * self.spread_bytes + product * self.pixel_bytes
                )
                for line in range(tile.rows):
                    f.store(first.moved(line * self.spread_bytes), table.moved(line, PTR))
                sums = task.memory(site, self.sums).moved(
                    top * self.patch_sums_bytes + product * self.sums_bytes
                )
                into = tiles.Sums(sums, self.patch_sums_bytes)
                tiles.multiply(site.target, tile, table, lines, rows, operand, into)

    def _recombine(self, site: Site, task: Task, sums: Value, panels: Span) -> None:
        f, results = site.f, task.memory(site, self.results)
        recombine = recombiner(f.module, self.transforms, self.tile, self.sums_bytes)
        with f.when(f.call(recombine, BIT, sums, results, panels.length * self.tile.width)):
            task.report_not_finite()
        offsets = tuple(dims.index(f"o{i}", t.outputs) for i, t in enumerate(self.transforms))
        stops, extents = self._stops(offsets), self.window.stops
        inside = dims.product(
            dims.below(stops[a.stop], grouped(extents[a.stop])) for a in self.window.axes
        )
        for inner in site.nest(offsets):
            with f.when(inner.condition(inside)):
                own = results.moved(
                    inner.dim(dims.flatten(offsets, map(extent, offsets)) * self.sums_bytes)
                )
                self.finish(
                    inner.at(self.gemm.row, inner.dim(dims.flatten(stops, extents))), own, panels
                )
