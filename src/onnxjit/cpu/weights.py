"""Lays constants out, once, in the order in which each kernel reads them."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnxjit.cpu import coded, nibbles, shorts
from onnxjit.cpu.gemm import tile_for
from onnxjit.cpu.schedule import Machine
from onnxjit.cpu.stencils import grouped_as_stencil
from onnxjit.cpu.tiles import Tile, choose_tile
from onnxjit.cpu.winograd import method as winograd
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import BFLOAT16, FLOAT32, OBJECT, Array, widened
from onnxjit.ir.evaluate import on_grid
from onnxjit.kernels import nests, scalar
from onnxjit.kernels import program as k
from onnxjit.kernels.program import extent
from onnxjit.kernels.scalar import Buffer, Literal, Load, Packed, Scalar

_WORTH_HALVING = 256 << 10
"""In bytes. Smaller weights stay in the cache, where widening them again only costs."""


def _contents(load: Scalar, loops: k.Loops) -> Array | None:
    """What a load of a constant gives over `loops`, if it depends on nothing else.

    An axis has size 1 where the load ignores its loop.
    """
    if not isinstance(load, Load) or load.buffer.array is None or load.lookups:
        return None
    sizes = [extent(loop) if loop in load.symbols else 1 for loop in loops]
    shape = [size for size in sizes if isinstance(size, int)]
    if not load.symbols.issubset(loops) or len(shape) < len(sizes) or 0 in shape:
        return None
    if load.dtype == OBJECT:
        return None
    flat = load.buffer.array.reshape(-1)
    found = [dims.stride(load.offset, loop) for loop in loops]
    steps = [step * flat.strides[0] for step in found if isinstance(step, int)]
    if len(steps) < len(loops):
        return np.asarray(
            flat[on_grid(load.offset, dict(zip(loops, np.indices(shape, sparse=True))))]
        )
    first = flat[dims.evaluate(load.offset, dict.fromkeys(loops, 0)) :].view(f"u{flat.itemsize}")
    return np.lib.stride_tricks.as_strided(first, shape, steps, writeable=False).view(flat.dtype)


def _period(gemm: k.Gemm) -> Dim:
    """After how many matrices the right operand repeats, as one for each head does in a batch."""
    used, turn = scalar.all_dims(gemm.right), Symbol("turn")
    for call in (call for dim in used for call in dims.calls_in(dim)):
        if call.function == "div" and isinstance(count := call.args[1], int):
            later = {gemm.batch: turn * count + dims.index("matrix", count)}
            if gemm.batch is call.args[0] and not any(
                dims.depends(dims.substitute(dim, later), turn) for dim in used
            ):
                return count
    return extent(gemm.batch)


def _is_widened_bfloat16(weights: Array) -> bool:
    """Most language models are trained in bfloat16, and exporters only append zeros."""
    if weights.dtype != FLOAT32 or weights.nbytes < _WORTH_HALVING:
        return False
    bits = weights.view(np.uint32)
    # A few elements settle it for all other weights.
    return not any(np.bitwise_or.reduce(x, None) & 0xFFFF for x in (bits.flat[:64], bits))


class Weights:
    """Kernels that read a constant in the same way share its rearranged copy."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._packed: dict[object, tuple[object, Buffer]] = {}
        self._copies: dict[object, Buffer] = {}

    def arrange(self, kernel: k.Kernel) -> k.Kernel:
        match kernel:
            case k.Gemm() if not self._winograd(kernel) and (store := grouped_as_stencil(kernel)):
                return self._store(store, store.loops[-1])
            case k.Gemm():
                return self._product(kernel)
            case k.Chain():
                scores, mix = (self._product(x, alone=False) for x in k.products(kernel))
                return replace(kernel, scores=scores, mix=mix)
            case k.Store():
                if kernel.loops and not nests.folds_along_rows(kernel):
                    kernel = self._store(kernel, kernel.loops[-1])
                return nests.tidy(kernel, coalesce=True)
        return kernel

    def _store(self, store: k.Store, along: Symbol) -> k.Store:
        # A load under a condition has no meaning where that is false.
        guarded = set(
            scalar.loads(*(x for x in scalar.walk(store.value) if isinstance(x, scalar.Choose)))
        )
        kept = {load.buffer for load in guarded}
        return store.mapped(
            lambda x: x if isinstance(x, Load) and x.buffer in kept else self._contiguous(x, along)
        )

    def _contiguous(self, load: Scalar, along: Symbol) -> Scalar:
        """A load of a constant, such that neighbours along a loop lie side by side."""
        if not isinstance(load, Load) or dims.stride(load.offset, along) in (0, 1):
            return load
        loops = (*sorted(load.symbols - {along}, key=str), along)
        if any(loop.extent is None for loop in loops):
            return load
        sizes = [extent(loop) for loop in loops]
        if dims.at_most(dims.product(sizes), 2 * load.buffer.size + 4096) != 1:
            return load
        key = load.buffer, load.offset, loops
        if key not in self._copies and (contents := _contents(load, loops)) is not None:
            self._copies[key] = Buffer.holding(contents)
        if key not in self._copies:
            return load
        return Load(load.dtype, self._copies[key], dims.flatten(loops, sizes))

    def _product(self, gemm: k.Gemm, *, alone: bool = True) -> k.Gemm:
        gemm = replace(gemm, epilogue=self._store(gemm.epilogue, gemm.column))
        matrix = dims.index("matrix", _period(gemm))
        right = scalar.substitute(gemm.right, {gemm.batch: matrix})
        loops = (matrix, *gemm.taps, gemm.run, gemm.column)
        sizes = [extent(loop) for loop in loops[1:]]
        shape = [size for size in sizes if isinstance(size, int)]
        contents = _contents(right, loops) if len(shape) == len(sizes) else None
        tile = tile_for(gemm, self._machine.target)
        if alone and (decoding := coded.in_panels(gemm, tile, partial(self._codes, gemm, tile))):
            return replace(gemm, right=decoding)
        if contents is None or not isinstance(right, Load):
            reading = k.Store((), gemm.epilogue.target, gemm.right)
            return replace(gemm, right=self._store(reading, gemm.column).value)
        fast: winograd.Plan | shorts.Plan | None = self._winograd(gemm)
        tile = self._halved(gemm, contents) or tile
        if alone:
            fast = fast or shorts.plan_for(gemm, self._machine.target)
        key = right.buffer, right.offset, loops, fast or tile, gemm.scales
        if key not in self._packed:
            whole = np.broadcast_to(contents, (len(contents), *shape))
            layout, array = self._pack(gemm, whole, fast or tile)
            self._packed[key] = layout, Buffer.holding(array)
        layout, buffer = self._packed[key]
        offset = gemm.batch % len(contents) * (buffer.size // len(contents))
        scales = gemm.scales and (gemm.scales[0], Literal(gemm.dtype, 1))
        return replace(gemm, right=Packed(buffer.dtype, buffer, offset, (), layout), scales=scales)

    def _codes(self, gemm: k.Gemm, tile: Tile, load: Load, item: Symbol) -> Buffer:
        """Codes, scales or zero points in the plain panels that `coded` reads."""
        key = load.buffer, load.offset, item, gemm.column, tile.width
        if key not in self._copies:
            contents = _contents(load, (item, gemm.column))
            assert contents is not None
            whole = np.broadcast_to(contents, (1, dims.typical(extent(item)), contents.shape[1]))
            self._copies[key] = Buffer.holding(_in_panels(whole, tile.width))
        return self._copies[key]

    def _winograd(self, gemm: k.Gemm) -> winograd.Plan | None:
        tile = tile_for(gemm, self._machine.target)
        return winograd.plan_for(gemm, tile, finite=self._machine.finite)

    def _halved(self, gemm: k.Gemm, weights: Array) -> Tile | None:
        """A tile with 16-bit weights, if that loses nothing or the user has asked for it."""
        asked = self._machine.bfloat16 and gemm.dtype == FLOAT32
        right = BFLOAT16 if asked or _is_widened_bfloat16(weights) else gemm.right.dtype
        if gemm.dtype != FLOAT32 or widened(right) == right:
            return None
        left = BFLOAT16 if asked and extent(gemm.run) % 2 == 0 else FLOAT32
        return choose_tile(self._machine.target, left, right, FLOAT32, extent(gemm.column))

    def _pack(
        self, gemm: k.Gemm, weights: Array, layout: Tile | winograd.Plan | shorts.Plan
    ) -> tuple[object, Array]:
        if gemm.scales:
            scales = _contents(gemm.scales[1], (*gemm.taps, gemm.column))
            assert scales is not None
            return nibbles.pack(weights[0], scales, self._machine.target)
        if isinstance(layout, Tile):
            return layout, _for_tile(weights, layout)
        if isinstance(layout, shorts.Plan):
            return layout, shorts.pack(weights.reshape(len(weights), -1, weights.shape[-1]), layout)
        assert gemm.window is not None
        weights = weights.reshape(len(weights), -1, gemm.window.channels, weights.shape[-1])
        return layout, _for_tile(layout.transformed(weights), layout.tile)


def _in_panels(matrices: Array, width: int, group: int = 1) -> Array:
    """`[batch, *taps, run, column]` as `[batch, panel, *taps, step, width, group]`."""
    *leading, run, columns = matrices.shape
    missing = [(0, 0)] * len(leading) + [(0, -run % group), (0, -columns % width)]
    if any(after for _, after in missing):
        matrices = np.pad(matrices, missing)
    run, columns = matrices.shape[-2:]
    cut = matrices.reshape(*leading, run // group, group, columns // width, width)
    return np.moveaxis(cut, (-2, -3), (1, -1))


def _for_tile(matrices: Array, tile: Tile) -> Array:
    """Panels of the type, and with the order of columns, that the tile's own loads expect."""
    panels = _in_panels(matrices, tile.width, tile.group)
    if tile.pairs_vectors:
        panels = panels.reshape(*panels.shape[:-2], -1, 2, tile.lanes).swapaxes(-1, -2)
    return panels.astype(tile.right, copy=False)
