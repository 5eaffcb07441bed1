"""Lays constants out, once, in the order in which each kernel reads them."""

from dataclasses import replace

import numpy as np

from onnxjit.cpu.gemm import Packed, tile_for
from onnxjit.cpu.tiles import Tile
from onnxjit.ir import dims
from onnxjit.ir.dims import Symbol
from onnxjit.ir.dtypes import OBJECT, Array
from onnxjit.ir.evaluate import on_grid
from onnxjit.kernels import nests, scalar
from onnxjit.kernels import program as k
from onnxjit.kernels.program import extent
from onnxjit.kernels.scalar import Buffer, Load, Scalar
from onnxjit.native.target import Target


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


class Weights:
    """Kernels that read a constant in the same way share its rearranged copy."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._copies: dict[object, Buffer] = {}

    def arrange(self, kernel: k.Kernel) -> k.Kernel:
        match kernel:
            case k.Gemm():
                return replace(
                    kernel,
                    right=self._right(kernel),
                    epilogue=self._store(kernel.epilogue, kernel.column),
                )
            case k.Attention():
                scores, mix = self.arrange(kernel.scores), self.arrange(kernel.mix)
                assert isinstance(scores, k.Gemm) and isinstance(mix, k.Gemm)
                return replace(kernel, scores=scores, mix=mix)
            case k.Store() if kernel.loops and not nests.folds_along_rows(kernel):
                return self._store(kernel, kernel.loops[-1])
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

    def _right(self, gemm: k.Gemm) -> Scalar:
        right, tile = gemm.right, tile_for(gemm, self._target)
        loops = (gemm.batch, *gemm.taps, gemm.run, gemm.column)
        sizes = [extent(loop) for loop in loops[1:]]
        shape = [size for size in sizes if isinstance(size, int)]
        contents = _contents(right, loops) if len(shape) == len(sizes) else None
        if contents is None or not isinstance(right, Load):
            return self._store(k.Store((), gemm.epilogue.target, right), gemm.column).value
        key = right.buffer, right.offset, loops, tile
        if key not in self._copies:
            whole = np.broadcast_to(contents, (len(contents), *shape))
            self._copies[key] = Buffer.holding(_in_panels(whole, tile))
        buffer = self._copies[key]
        offset = gemm.batch * (buffer.size // len(contents)) if len(contents) > 1 else 0
        return Packed(tile.right, buffer, offset, (), tile)


def _in_panels(matrices: Array, tile: Tile) -> Array:
    """`[batch, *taps, run, column]` as `[batch, panel, *taps, step, width, group]`."""
    *leading, run, columns = matrices.shape
    missing = [(0, 0)] * len(leading) + [(0, -run % tile.group), (0, -columns % tile.width)]
    if any(after for _, after in missing):
        matrices = np.pad(matrices, missing)
    run, columns = matrices.shape[-2:]
    cut = matrices.reshape(
        *leading, run // tile.group, tile.group, columns // tile.width, tile.width
    )
    return np.moveaxis(cut, (-2, -3), (1, -1)).astype(tile.right, copy=False)
