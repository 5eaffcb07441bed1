"""The innermost kernel of every matrix product and convolution: a tile of sums held in registers.

It knows nothing of shapes or epilogues, so a whole model shares a handful of these functions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

from onnxjit.cpu import dots
from onnxjit.cpu.arithmetic import from_memory, memory_kind, register_kind
from onnxjit.cpu.schedule import Span
from onnxjit.cpu.site import unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BFLOAT16, FLOAT16, INT8, INT16, INT32, UINT8, DType
from onnxjit.native.function import Module, Variable
from onnxjit.native.target import Target
from onnxjit.native.values import (
    F32,
    I16,
    I32,
    I64,
    PTR,
    Kind,
    Number,
    Value,
    matched,
)

_UNROLL = 4
_CHAINS = 8
"""Independent sums needed to keep the multipliers busy."""


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` registers of sums. Each step multiplies `group` neighbours in depth.

    The right operand comes in panels, laid out as `[depth / group, width, group]`.
    """

    left: DType
    right: DType
    sums: DType
    group: int
    lanes: int
    rows: int
    vectors: int
    unroll: int = _UNROLL

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def step_bytes(self) -> int:
        """How much of a panel each step reads."""
        return self.width * self.group * self.right.itemsize

    @property
    def pairs_vectors(self) -> bool:
        """Whether each two vectors of bfloat16 columns are interleaved, to share 32-bit lanes.

        Widening then takes one instruction for each. At 512 bits, Intel runs it on a multiplier's
        port.
        """
        return (self.right, self.group, self.lanes, self.vectors % 2) == (BFLOAT16, 1, 16, 0)

    @property
    def prefetches(self) -> int:
        """How many prefetches each unrolled round of steps makes."""
        return max(self.step_bytes * self.unroll // 128, 1)


def choose_tile(target: Target, left: DType, right: DType, sums: DType, columns: Dim) -> Tile:
    """A 16-bit float on the right stays one. On the left, it asks for bfloat16 multiplications."""
    group = 1
    if (left, right) == (BFLOAT16, BFLOAT16) and dots.pair_instruction(target):
        group = 2
    elif right == BFLOAT16 or (right == FLOAT16 and target.converts_halves):
        left = sums
    elif sums != INT32 or not {left, right} <= {INT8, UINT8}:
        left = right = sums
    elif dots.byte_instruction(target, left, right):
        group = 4
    else:
        # x86's own instruction for bytes saturates. Pairs of 16-bit products are exact.
        left, group = INT16, 2
    lanes = target.lanes(sums.itemsize)
    # On ARM a pair's products take a register each.
    roomy = target.registers == 32 and (left != INT16 or target.is_x86)
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if roomy else [(6, 2), (8, 1)]
    if target.registers == 16 and group == 1 and target.isa != "generic":
        shapes.append((4, 3))

    def time(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        per_panel = max(rows * vectors, (rows + vectors) * 1.25) / rows
        return -(-dims.typical(columns) // (vectors * lanes)) * per_panel

    # LLVM interleaves unrolled steps that take several instructions, and runs out of registers.
    crowded = left == INT16 or target.isa == "generic" or (group == 4 and not target.is_x86)
    return Tile(left, right, sums, group, lanes, *min(shapes, key=time), 1 if crowded else _UNROLL)


class Right(NamedTuple):
    """A block of the right operand, and where the block to prefetch begins."""

    start: Value
    panel_bytes: Value
    panels: Value
    taps: Number
    steps: Number
    following: Value


class Sums(NamedTuple):
    """Where a tile's sums go. They are added to what is there if `resume`.

    `streams` is null, or as `prefetch_streams` describes.
    """

    start: Value
    row_bytes: Number
    resume: Number = 0
    streams: Value | None = None


def multiply(
    target: Target, tile: Tile, starts: Value, rows: Span, block: Span, right: Right, sums: Sums
) -> None:
    """Multiplies `rows`, one of the tiles of `block`, which share the prefetching among them."""
    f = starts.function
    name = "_".join(["tile", tile.left.name, tile.right.name, tile.sums.name, str(tile.vectors)])
    define_for_each_height(f.module, name, tile, _PARAMETERS, partial(_define, target, tile))
    operands = starts, right.taps, right.steps, right.start, right.panel_bytes, right.panels
    ahead = share_of_prefetching(tile, rows, block, right)
    streams = f.constant(0, PTR) if sums.streams is None else sums.streams
    f.run(name, rows.length, *operands, *ahead, *sums[:3], streams)


def share_of_prefetching(tile: Tile, rows: Span, block: Span, right: Right) -> tuple[Value, Value]:
    """Where `rows`, one of the tiles of `block`, starts to prefetch, and in what strides."""
    _, taps, steps = matched(right.panels, right.taps, right.steps)
    fetches = taps * unsigned_quotient(steps, tile.unroll) * tile.prefetches
    turns = unsigned_quotient(block.length + (tile.rows - 1), tile.rows)
    stride = (unsigned_quotient(taps * steps * tile.step_bytes, fetches * turns) + 1).at_most(64)
    turn = unsigned_quotient(rows.start - block.start, tile.rows)
    return right.following.moved(turn * (fetches * stride)), stride


def prefetch_streams(tile: Tile, streams: Value, rows: int, panel: Value) -> None:
    """Fetches what the epilogue will write and read for a panel, while that is being multiplied.

    Each of the two `streams` is a pointer, the bytes between rows, and the bytes between panels.
    The second pointer may be null.
    """
    f = streams.function
    with f.when(streams.differs(0)):
        for stream in range(2):
            start = f.load(streams.moved(3 * stream, I64), PTR)
            with f.when(start.differs(0)):
                down, across = (f.load(streams.moved(3 * stream + i, I64), I64) for i in (1, 2))
                for row, line in product(range(rows), range(0, tile.width * 4, 64)):
                    place = start.moved(panel * across).moved(down * row).moved(line)
                    f.prefetch(place, write=stream == 0)


def define_for_each_height(
    module: Module,
    name: str,
    tile: Tile,
    parameters: Sequence[Kind],
    define: Callable[[Module, str, int], None],
) -> None:
    """Makes sure of `name(rows, *parameters)`, which calls the function for so many rows."""
    if name in module.functions:
        return
    f = module.function(name, None, I64, *parameters)
    for rows in range(tile.rows, 0, -1):
        define(module, f"{name}_{rows}", rows)
        with f.when(f.parameters[0].equals(rows)):
            f.run(f"{name}_{rows}", *f.parameters[1:])
            f.ret()


_PARAMETERS = (PTR, I64, I64, PTR, I64, I64, PTR, I64, PTR, I64, I64, PTR)


def _define(target: Target, tile: Tile, module: Module, name: str, rows: int) -> None:
    """Multiplies a few rows by each of `panels` panels, which lie `panel_bytes` apart.

    `starts` has a pointer for each tap and row, to `steps` groups of the left operand. Meanwhile,
    memory from `ahead` on is fetched in strides of `ahead_bytes`, for each panel. The last
    parameters are those of `Sums`.
    """
    f = module.function(name, None, *_PARAMETERS, attributes="noinline")
    starts, taps, steps, right, panel_bytes, panels, ahead, ahead_bytes = f.parameters[:-4]
    sums, row_bytes, resume, streams = f.parameters[-4:]
    kind, lanes = register_kind(tile.sums), tile.lanes
    # A single row goes through two panels at once, since two streams get more out of memory.
    abreast = 2 if rows == 1 and 2 * tile.vectors <= _CHAINS else 1
    cells = list(product(range(abreast), range(rows), range(tile.vectors)))
    unroll = tile.unroll
    chains = next(n for n in (1, 2, unroll) if len(cells) * n >= _CHAINS or n == unroll)

    def step(lefts: list[Value], index: Value, offset: int, position: Value, chain: int) -> None:
        columns = {
            (p, v): _load_right(
                target, tile, start.moved(position).moved(offset * tile.step_bytes), v
            )
            for p, start in enumerate(rights)
            for v in range(tile.vectors)
        }
        for row, left in enumerate(lefts):
            a = _load_left(tile, left.moved(index * tile.group, memory_kind(tile.left)), offset)
            for (panel, vector), b in columns.items():
                total = totals[chain][panel, row, vector]
                total.set(dots.settled(target, dots.dot(target, total.get(), a, b)))

    with f.loop(0, panels, abreast) as first:
        numbers = [first, *[(first + 1).at_most(panels - 1)] * (abreast - 1)]
        rights = [right.moved(number * panel_bytes) for number in numbers]
        corners = [sums.moved(number * tile.width, kind) for number in numbers]
        places = {
            (p, r, v): corners[p].moved(row_bytes * r).moved(v * lanes, kind) for p, r, v in cells
        }
        totals = [
            {cell: Variable(f.constant(0, kind, lanes)) for cell in cells} for _ in range(chains)
        ]
        for number in numbers:
            prefetch_streams(tile, streams, rows, number)
        with f.when(resume.differs(0)):
            for cell in cells:
                totals[0][cell].set(f.load(places[cell], kind, lanes))
        cursor, fetch = Variable(f.constant(0)), Variable(ahead.moved(first * panel_bytes))
        with f.loop(0, taps) as tap:
            lefts = [f.load(starts.moved(tap * tile.rows + row, PTR), PTR) for row in range(rows)]
            with f.loop(0, steps & -unroll, unroll) as index:
                position = cursor.get()
                for offset in range(unroll):
                    step(lefts, index, offset, position, offset % chains)
                    for _ in range(offset, tile.prefetches if abreast == 1 else 0, unroll):
                        f.prefetch(fetch.get(), locality=2)
                        fetch.set(fetch.get().moved(ahead_bytes))
                cursor.set(position + unroll * tile.step_bytes)
            with f.loop(steps & -unroll, steps) as index:
                step(lefts, index, 0, cursor.get(), 0)
                cursor.set(cursor.get() + tile.step_bytes)
        for cell in cells:
            total, *rest = (chain[cell].get() for chain in totals)
            f.store(sum(rest, total), places[cell])


def _load_left(tile: Tile, pointer: Value, offset: int) -> Value:
    f, kind = pointer.function, memory_kind(tile.left)
    pointer = pointer.moved(offset * tile.group, kind)
    if tile.group == 1:
        return f.load(pointer, kind).spread(tile.lanes)
    return f.load(pointer, I32).spread(tile.lanes).bits_as(kind)


def _load_right(target: Target, tile: Tile, pointer: Value, vector: int) -> Value:
    kind, count = memory_kind(tile.right), tile.lanes * tile.group
    if tile.pairs_vectors:
        both = pointer.function.load(pointer.moved(vector // 2 * count, I32), I32, count)
        return (both & 0xFFFF0000 if vector % 2 else both << 16).bits_as(F32)
    value = pointer.function.load(pointer.moved(vector * count, kind), kind, count)
    if tile.group == 1:
        return from_memory(value, tile.right, target)
    return value.to(I16) if tile.left == INT16 else value
