"""The code that takes a patch into Winograd's domain, and brings its products back."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.cpu.arithmetic import register_kind
from onnxjit.cpu.tiles import Tile
from onnxjit.cpu.winograd.matrices import Transform
from onnxjit.ir.dtypes import Array
from onnxjit.native.function import Module, Variable
from onnxjit.native.values import BIT, F32, I64, PTR, U8, Value, multiply_add


def _name(verb: str, transforms: Sequence[Transform], tile: Tile, size: int) -> str:
    shapes = (f"{t.outputs}x{t.taps}" for t in transforms)
    return "_".join([verb, tile.sums.name, *shapes, str(size)])


def spreader(module: Module, transforms: Sequence[Transform], tile: Tile, channels: int) -> str:
    """`spread(pointers, into)` transforms a patch, given a pointer to each pixel's channels."""
    name = _name("spread", transforms, tile, channels)
    if name not in module.functions:
        f = module.function(name, None, PTR, PTR, attributes="noinline")
        pointers, into = f.parameters
        kind, count = register_kind(tile.left), math.prod(t.size for t in transforms)
        source, lanes = F32 if kind.floating else U8, min(tile.lanes * tile.group, 16)
        with f.loop(0, channels, lanes) as start:
            # The last vector overlaps the one before, rather than being partial.
            channel = start.at_most(channels - lanes)
            pixels = (
                f.load(pointers.moved(i, PTR), PTR).moved(channel, source) for i in range(count)
            )
            values = [f.load(pixel, source, lanes).to(kind) for pixel in pixels]
            spread = _along_each_axis(values, [t.matrices()[0] for t in transforms])
            for i, value in enumerate(spread):
                f.store(value, into.moved(channel, kind).moved(i * channels, kind))
    return name


def recombiner(module: Module, transforms: Sequence[Transform], tile: Tile, apart: int) -> str:
    """`recombine(sums, into, columns)` makes a patch's results, and tells if any is not finite."""
    name = _name("recombine", transforms, tile, apart)
    if name not in module.functions:
        f = module.function(name, BIT, PTR, PTR, I64, attributes="noinline")
        sums, into, columns = f.parameters
        kind, lanes = register_kind(tile.sums), tile.lanes
        count, poison = math.prod(t.size for t in transforms), Variable(f.constant(0, kind, lanes))
        with f.loop(0, columns, lanes) as column:
            places = (sums.moved(column, kind).moved(i * apart) for i in range(count))
            values = [f.load(place, kind, lanes) for place in places]
            results = _along_each_axis(values, [t.matrices()[2] for t in transforms])
            for i, value in enumerate(results):
                unscaled = value if kind.floating else value >> len(transforms)
                f.store(unscaled, into.moved(column, kind).moved(i * apart))
            poison.set(multiply_add(sum(results[1:], results[0]), 0, poison.get()))
        f.ret(poison.get().differs(0).anywhere())
    return name


def _along_each_axis(values: list[Value], matrices: Sequence[Array]) -> list[Value]:
    """Multiplies a row-major block of values by one matrix on each axis."""
    block: Any = np.empty(len(values), object)
    block[:] = values
    block = block.reshape([matrix.shape[1] for matrix in matrices])
    for matrix in reversed(matrices):
        lines = block.reshape(-1, matrix.shape[1])
        result = np.empty((len(matrix), len(lines)), object)
        for i, line in enumerate(lines):
            result[:, i] = _times(matrix, list(line))
        block = result.reshape(len(matrix), *block.shape[:-1])
    return list(block.flat)


def _times(matrix: Array, x: list[Value]) -> list[Value]:
    """`matrix @ x`. Opposite points give rows, or columns, that differ only in alternate signs."""
    if len(matrix) == len(x):
        results = [_combine(matrix[0], x)]
        for row in matrix[1:-1:2]:
            # The rows of two opposite points are `even + point * odd` and `even - point * odd`.
            point = row[-3]
            even, odd = _combine(row[::2], x[::2]), _combine(row[1::2] / point, x[1::2])
            results += [_combine([1, sign * point], [even, odd]) for sign in (1, -1)]
        return [*results, _combine(matrix[-1], x)]
    pairs = list(zip(x[1:-1:2], x[2:-1:2]))
    folded = [[x[0], *(a + b for a, b in pairs), x[-1]], [x[0], *(a - b for a, b in pairs), x[-1]]]
    return [
        _combine([row[0], *row[1:-1:2], row[-1]], folded[i % 2]) for i, row in enumerate(matrix)
    ]


def _combine(factors: Sequence[float] | Array, x: Sequence[Value]) -> Value:
    terms = sorted(((float(c), v) for c, v in zip(factors, x) if c), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = (
            total + value
            if factor == 1
            else total - value
            if factor == -1
            else multiply_add(value, factor, total)
        )
    return total
