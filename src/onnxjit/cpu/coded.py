"""Products with weights that stay quantised in memory, and are decoded to floats as they are used.

The decoding is whatever expression the model gives. Only the constants in it are laid out anew.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxjit.cpu import tiles
from onnxjit.cpu.arithmetic import memory_kind, register_kind
from onnxjit.cpu.gemm import Direct
from onnxjit.cpu.schedule import Scratch, Span, Task
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.cpu.tiles import Tile
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import INT32, UINT8, is_float, is_integer
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Gemm, extent
from onnxjit.kernels.scalar import Apply, Buffer, Choose, Load, Packed, Position, Scalar
from onnxjit.native.function import Variable
from onnxjit.native.target import Target
from onnxjit.native.values import Value, multiply_add

_SHORTEST_GRAIN, _LONGEST_GRAIN = 8, 128
_UNROLL = 4


@dataclass(frozen=True)
class Plan:
    """A constant as `[panel, depth / share, width]`: so many neighbours in depth share an item."""

    share: int


def in_panels(gemm: Gemm, tile: Tile, packed: Callable[[Load, Symbol], Buffer]) -> Scalar | None:
    """The right operand, if it decodes constants. `packed` lays out a load, given its depth."""
    right, depth, columns = gemm.right, extent(gemm.run), extent(gemm.column)
    if isinstance(right, Load) or gemm.taps or gemm.scales or not is_float(gemm.dtype):
        return None
    if not (scalar.is_constant(right) and right.symbols == {gemm.run, gemm.column}):
        return None
    across = [x for x in scalar.loads(right) if dims.depends(x.offset, gemm.column)]
    guarded = any(isinstance(x, Choose) for x in scalar.walk(right))
    sized = isinstance(depth, int) and isinstance(columns, int)
    if guarded or not sized or not across or any(x.lookups for x in across):
        return None
    shares = {x: _share(x, gemm.run) for x in across}
    items = {x: dims.index("item", dims.ceil_div(depth, share)) for x, share in shares.items()}
    before = dims.total(x.buffer.size * x.dtype.itemsize for x in across)
    after = dims.total(extent(items[x]) * columns * x.dtype.itemsize for x in across)
    if dims.at_most(after, 2 * before) != 1:
        return None

    def laid_out(x: Scalar) -> Scalar:
        if not isinstance(x, Load) or x not in shares:
            return _as_steps(x)
        share, item = shares[x], items[x]
        first = replace(x, offset=dims.substitute(x.offset, {gemm.run: item * share}))
        index = gemm.column // tile.width, gemm.run // share, gemm.column % tile.width
        offset = dims.flatten(index, (0, extent(item), tile.width))
        return Packed(x.dtype, packed(first, item), offset, (), Plan(share))

    return scalar.transform(right, laid_out)


def _share(load: Load, run: Symbol) -> int:
    """How many neighbours along `run` read the same element."""
    divisors = (x.args[1] for x in dims.calls_in(load.offset) if x.function == "div")
    counts = sorted((x for x in (extent(run), *divisors) if isinstance(x, int)), reverse=True)
    for count in counts:
        within = dims.index("within", count)
        item = dims.index("item", dims.ceil_div(extent(run), count))
        if not dims.depends(dims.substitute(load.offset, {run: item * count + within}), within):
            return count
    return 1


def _as_steps(x: Scalar) -> Scalar:
    """A load from a few evenly spaced integers, such as shifts, as a function of its index."""
    if not isinstance(x, Load) or x.lookups or x.buffer.array is None or not is_integer(x.dtype):
        return x
    values = x.buffer.array.ravel()[: _UNROLL + 1].tolist()
    steps = set(np.diff(values).tolist())
    if len(steps) != 1 or len(values) > _UNROLL or max(map(abs, values)) > 64:
        return x
    return Position(x.dtype, values[0] + steps.pop() * x.offset)


def _unpacked_in_words(x: Scalar) -> Scalar:
    """Widens bytes before picking out their bits, so that each is widened only once."""
    if isinstance(x, Apply) and x.function == "cast" and is_float(x.dtype):
        return (
            scalar.cast(_as_word(x.arguments[0]), x.dtype) if x.arguments[0].dtype == UINT8 else x
        )
    return x


def _as_word(x: Scalar) -> Scalar:
    if isinstance(x, Apply) and x.function in ("and", "or", "shift_right"):
        return Apply(INT32, x.function, tuple(map(_as_word, x.arguments)))
    return scalar.cast(x, INT32)


def plans(gemm: Gemm) -> list[Plan]:
    layouts = (x.layout for x in scalar.loads(gemm.right) if isinstance(x, Packed))
    return [layout for layout in layouts if isinstance(layout, Plan)]


class Coded(Direct):
    """A lone row decodes the weights in registers. More rows share a decoded copy of each block.

    Within a grain of depth, the scales and zero points stay the same.
    """

    def __init__(self, gemm: Gemm, target: Target, scratch: Scratch, tallest: int) -> None:
        self.depth = dims.typical(extent(gemm.run))
        shares = (plan.share for plan in plans(gemm) if _SHORTEST_GRAIN <= plan.share < self.depth)
        self.grain = math.gcd(_LONGEST_GRAIN, *shares)
        self.unroll = math.gcd(_UNROLL, self.grain, self.depth)
        super().__init__(gemm, target, scratch, tallest, grain=max(self.grain, 16))
        # The last panel is padded, so whole vectors can be read from it.
        self.column = dims.index("padded", self.panels * self.tile.width)
        weight = scalar.transform(scalar.cast(gemm.right, gemm.dtype), _unpacked_in_words)
        self.weight = scalar.substitute(weight, {gemm.column: self.column})

    def packed_bytes(self, panels: Dim) -> Dim:
        return panels * self.block_steps * self.tile.step_bytes

    def emit(self, site: Site, task: Task, rows: Span, panels: Span) -> None:
        for alone in site.f.either(rows.length.equals(1)):
            if alone:
                self._one_row(site.at(self.gemm.row, rows.start), task, panels)
            else:
                self.multiply(site, task, task.memory(site, self.packed), rows, panels)

    def _decode(
        self, site: Site, panel: Value, steps: Span
    ) -> Iterator[tuple[int, Site, list[Value]]]:
        """Goes down a panel, giving each step's place in its round, its site and its weights."""
        f, tile, rounds = site.f, self.tile, self.grain // self.unroll
        grain = dims.index("grain", dims.ceil_div(self.depth, self.grain))
        turn = dims.index("round", rounds)
        starts = [panel * tile.width + vector * tile.lanes for vector in range(tile.vectors)]
        ends = steps.start, steps.stop + (self.grain - 1)
        with f.loop(*(unsigned_quotient(end, self.grain) for end in ends)) as number:
            outer, left = site.at(grain, number), self.depth // self.unroll - grain * rounds
            with f.loop(0, outer.dim(dims.smaller(left, rounds))) as index:
                for place in range(self.unroll):
                    step = grain * self.grain + turn * self.unroll + place
                    here = outer.at(turn, index).at(self.gemm.run, step)
                    vectors = (here.vector(self.column, start, tile.lanes) for start in starts)
                    yield place, here, [x.value(self.weight).spread(tile.lanes) for x in vectors]

    def _one_row(self, site: Site, task: Task, panels: Span) -> None:
        f, gemm, tile = site.f, self.gemm, self.tile
        sums, kind = task.memory(site, self.sums), register_kind(gemm.dtype)
        chains = 2 if tile.vectors < 4 else 1
        with f.loop(*panels) as panel:
            totals = [
                [Variable(f.constant(0, kind, tile.lanes)) for _ in range(tile.vectors)]
                for _ in range(chains)
            ]
            for place, here, weights in self._decode(site, panel, Span.up_to(site.dim(self.depth))):
                a = here.value(scalar.cast(gemm.left, gemm.dtype))
                for total, b in zip(totals[place % chains], weights):
                    total.set(multiply_add(b, a, total.get()))
            corner = sums.moved((panel - panels.start) * tile.width, kind)
            for vector, (first, *rest) in enumerate(zip(*totals)):
                whole = sum((x.get() for x in rest), first.get())
                f.store(whole, corner.moved(vector * tile.lanes, kind))
        self.finish(site, sums, panels)

    def block(
        self, site: Site, right: Value, panels: Span, taps: Span, steps: Span, is_last: Value
    ) -> tiles.Right:
        f, tile, panel_bytes = site.f, self.tile, site.dim(self.packed_bytes(1))
        with f.loop(*panels) as panel:
            top = right.moved((panel - panels.start) * panel_bytes - steps.start * tile.step_bytes)
            for _, here, weights in self._decode(site, panel, steps):
                step = top.moved(here.dim(self.gemm.run * tile.step_bytes))
                for vector, weight in enumerate(weights):
                    f.store(weight, step.moved(vector * tile.lanes, memory_kind(tile.right)))
        return tiles.Right(right, panel_bytes, panels.length, 1, steps.length, right)
