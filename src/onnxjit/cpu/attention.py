"""Attention with a running softmax, so that only a few rows of scores for one block of keys exist.

Each query keeps its largest score so far, and the sum and the mix of values that it has weighed
against that. The division comes last. Masked keys at the end of a block are skipped, once it is
proved that their weights would be exactly 0.
"""

import math

import numpy as np

from onnxjit.cpu import tiles
from onnxjit.cpu.approximations import LOWEST_POWER, exp_below_zero
from onnxjit.cpu.arithmetic import join_lanes
from onnxjit.cpu.gemm import Direct
from onnxjit.cpu.loops import emit_run, fold_along_row
from onnxjit.cpu.schedule import Scratch, Span, Task
from onnxjit.cpu.site import Site
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT32
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Store, extent
from onnxjit.kernels.scalar import Apply, Buffer, Fold, Load, Product, Scalar
from onnxjit.kernels.softmax import Softmax, can_mask
from onnxjit.native.function import Module, Variable
from onnxjit.native.target import Target
from onnxjit.native.values import F32, I64, PTR, Value, intrinsic, multiply_add

_QUERIES = 192
"""So many share each block of keys and values while it is in the cache."""

_MOST_KEYS = 512
ABREAST = 4
"""Vectors of weights in flight at once."""


class Attention:
    def __init__(
        self, scores: Direct, mix: Direct, softmax: Softmax, target: Target, scratch: Scratch
    ) -> None:
        self.softmax, self.lanes = softmax, target.lanes()
        self.scores, self.mix = scores, mix
        self.group = math.lcm(self.scores.tile.rows, self.mix.tile.rows)
        width = self.scores.tile.width
        key_bytes = 4 * dims.typical(extent(scores.gemm.run) + extent(mix.gemm.column))
        keys = min(target.cache_bytes // 4 // max(key_bytes, 1), _MOST_KEYS)
        self.block_panels = max(keys // width, 1)
        self.row_bytes = (self.block_panels * width + ABREAST * self.lanes) * 4
        self.mix_width = self.mix.panels * self.mix.tile.width
        # A query's state: a vector of its peak, one of partial sums, then its mix.
        self.state_bytes = (2 * self.lanes + self.mix_width) * 4
        self.weights = scratch.take(self.group * self.row_bytes)
        self.states = scratch.take(_QUERIES * self.state_bytes)
        self.pointers = scratch.take(self.mix.tile.rows * 8)

    def emit(self, site: Site, task: Task, queries: Span) -> None:
        f, panels = site.f, Span.up_to(site.dim(self.scores.panels))
        keys = self.scores.pack(site, task, panels)
        values = self.mix.pack(site, task, Span.up_to(site.dim(self.mix.panels)))
        head, state_bytes = _Head(self, site, task, keys, values), site.dim(self.state_bytes)
        width = site.dim(self.mix_width)
        for some in queries.pieces(_QUERIES):
            states = task.memory(site, self.states).moved(-some.start * state_bytes)
            with f.loop(*some) as row:
                start_state(states.moved(row * state_bytes), self.lanes, width)
            mask = _Mask(head, some) if can_mask(self.scores.gemm.epilogue.value) else None
            for block in panels.pieces(self.block_panels):
                for lines in some.pieces(self.group):
                    first = states.moved(lines.start * state_bytes)
                    if mask is None:
                        head.attend(lines, some, block, first)
                        continue
                    live, ceiling = mask.live_panels(lines, block)
                    part = Variable(block.start), Variable(live)
                    with f.forever() as leave:
                        start, stop = (x.get() for x in part)
                        with f.when(start < stop):
                            head.attend(lines, some, Span(start, stop), first)
                        leave.when(stop.equals(block.stop))
                        leave.when(ceiling - head.lowest_peak(lines, first) < LOWEST_POWER)
                        part[0].set(stop)
                        part[1].set(block.stop)
            with f.loop(*some) as row:
                head.finish(row, states.moved(row * state_bytes))


def start_state(state: Value, lanes: int, mix_width: Value) -> None:
    f = state.function
    # A finite peak keeps a block that is all minus infinity from making NaN.
    f.store(f.constant(float(np.finfo(np.float32).min), F32, lanes), state)
    with f.loop(lanes, mix_width + 2 * lanes, lanes) as place:
        f.store(f.constant(0, F32, lanes), state.moved(place, F32))


class _Head:
    """One head's packed keys and values, and the steps that use them."""

    def __init__(self, plan: Attention, site: Site, task: Task, keys: Value, values: Value) -> None:
        self.plan, self.site, self.task, self.keys, self.values = plan, site, task, keys, values
        self.state_bytes = site.dim(plan.state_bytes)

    def attend(self, lines: Span, queries: Span, panels: Span, states: Value) -> None:
        plan, site, f = self.plan, self.site, self.site.f
        weights = self.task.memory(site, plan.weights)
        columns = panels.scaled(plan.scores.tile.width, site.dim(extent(plan.scores.gemm.column)))
        self._score(lines, queries, panels, columns, weights)
        weigh = weigher(f.module, plan.lanes)
        layout = plan.row_bytes, states, self.state_bytes, site.dim(plan.mix_width)
        f.run(weigh, lines.length, columns.length, weights, *layout)

        tile, table = plan.mix.tile, self.task.memory(site, plan.pointers)
        start, end = (self.values.moved(key * tile.step_bytes) for key in columns)
        sizes = site.dim(plan.mix.panel_bytes), site.dim(plan.mix.panels), 1, columns.length
        right = tiles.Right(start, *sizes, end)
        for rows in lines.pieces(tile.rows):
            top = rows.start - lines.start
            for row in range(tile.rows):
                f.store(weights.moved((top + row) * plan.row_bytes), table.moved(row, PTR))
            mixes = states.moved(top * self.state_bytes).moved(2 * plan.lanes, F32)
            into = tiles.Sums(mixes, self.state_bytes, resume=1)
            tiles.multiply(site.target, tile, table, rows, queries, right, into)

    def _score(self, lines: Span, queries: Span, panels: Span, columns: Span, into: Value) -> None:
        plan, site, f = self.plan, self.site, self.site.f
        method, gemm = plan.scores, plan.scores.gemm
        panel_bytes, steps = site.dim(method.panel_bytes), Span.up_to(site.dim(method.steps))
        start, end = (self.keys.moved(panel * panel_bytes) for panel in panels)
        right = tiles.Right(start, panel_bytes, panels.length, 1, steps.length, end)
        for rows in lines.pieces(method.tile.rows):
            starts = method.point_at_rows(site, self.task, rows, Span.up_to(f.constant(1)), steps)
            sums = tiles.Sums(
                into.moved((rows.start - lines.start) * plan.row_bytes), plan.row_bytes
            )
            tiles.multiply(site.target, method.tile, starts, rows, queries, right, sums)
        if isinstance(gemm.epilogue.value, Product):
            return
        score = Load(FLOAT32, Buffer(FLOAT32, ()), gemm.column)
        store = Store((), score, gemm.finished(score).value)
        with f.loop(*lines) as row:
            own = into.moved((row - lines.start) * plan.row_bytes).moved(-columns.start, F32)
            inner = site.at(gemm.row, row).using({score.buffer: own})
            emit_run(inner, store, gemm.column, columns, aligned=method.tile.width)

    def lowest_peak(self, lines: Span, states: Value) -> Value:
        f = self.site.f
        lowest = Variable(f.constant(math.inf, F32))
        with f.loop(0, lines.length) as row:
            lowest.set(lowest.get().at_most(f.load(states.moved(row * self.state_bytes), F32)))
        return lowest.get()

    def finish(self, row: Value, state: Value) -> None:
        plan, site, f, lanes = self.plan, self.site, self.site.f, self.plan.lanes
        total = join_lanes("add", f.load(state.moved(lanes, F32), F32, lanes))
        mix, factor = state.moved(2 * lanes, F32), total.like(1) / total
        # With no keys at all, the sum has no terms.
        blank = total.equals(0) & site.condition(
            1 if plan.softmax.clears_nan else dims.same(extent(plan.mix.gemm.run), 0)
        )
        factor = blank.select(1, factor)
        with f.loop(0, site.dim(plan.mix_width), lanes) as column:
            place = mix.moved(column, F32)
            f.store(f.load(place, F32, lanes) * factor, place)
        if plan.softmax.clears_nan:
            with f.when(total.differs(total)):
                self._mix_with_zeros(mix)
        panels = Span.up_to(site.dim(plan.mix.panels))
        plan.mix.finish(site.at(plan.mix.gemm.row, row), f.pinned(mix), panels)

    def _mix_with_zeros(self, mix: Value) -> None:
        """That is 0, apart from columns where some value is not finite."""
        site, f, method = self.site, self.site.f, self.plan.mix
        width = method.tile.width
        with f.loop(0, site.dim(method.panels)) as panel:
            total = Variable(f.constant(0, F32, width))
            with f.loop(0, site.dim(method.steps)) as key:
                place = self.values.moved((panel * site.dim(method.steps) + key) * width, F32)
                total.set(multiply_add(f.load(place, F32, width), 0, total.get()))
            f.store(total.get(), mix.moved(panel * width, F32))


class _Mask:
    """Finds keys whose scores are low whatever their products with these queries are."""

    def __init__(self, head: _Head, queries: Span) -> None:
        self.head, self.queries = head, queries
        # Bounding the products costs a pass over the head, so it waits until a key looks masked.
        self.bound = Variable(head.site.f.constant(0, F32))

    def live_panels(self, lines: Span, panels: Span) -> tuple[Value, Value]:
        """Where the masked panels at the end begin, and a score that none of them exceeds."""
        f, lanes = self.head.site.f, self.head.plan.lanes
        live, ceiling = Variable(panels.stop), Variable(f.constant(-math.inf, F32, lanes))
        with f.forever() as leave:
            stop, bound = live.get(), self.bound.get()
            leave.when(stop.equals(panels.start) | ~(bound < math.inf))
            highest = self._highest(lines, Span(stop - 1, stop), bound)
            leave.when((highest >= LOWEST_POWER).anywhere())
            for measured in f.either(bound > 0):
                if measured:
                    live.set(stop - 1)
                    ceiling.set(ceiling.get().at_least(highest))
                else:
                    self.bound.set(self._measure())
        return live.get(), join_lanes("fmax", ceiling.get())

    def _highest(self, lines: Span, panel: Span, bound: Value) -> Value:
        """In each lane, the most that a score can be. NaN counts as infinity."""
        site, method, lanes = self.head.site, self.head.plan.scores, self.head.plan.lanes
        f, gemm = site.f, method.gemm
        product = Product(FLOAT32)
        score = gemm.finished(product).value
        columns = panel.scaled(method.tile.width, site.dim(extent(gemm.column)))
        highest = Variable(f.constant(-math.inf, F32, lanes))
        with f.loop(
            lines.start, lines.stop if gemm.row in score.symbols else lines.start + 1
        ) as row:
            for inner in site.at(gemm.row, row).vectors(
                gemm.column, [lanes], *columns, masked_tail=True
            ):
                for end in (bound, -bound):
                    value = inner.value(score, {product: end}).spread(lanes)
                    value = value.equals(value).select(value, math.inf)
                    if inner.mask is not None:
                        value = inner.mask.select(value, -math.inf)
                    highest.set(highest.get().at_least(value))
        return highest.get()

    def _measure(self) -> Value:
        """More than any product of a query and a key. It is finite only if the values are too."""
        head, plan, site, f = self.head, self.head.plan, self.head.site, self.head.site.f

        def norm(inner: Site, x: Scalar, loop: dims.Symbol) -> Value:
            squares = Fold(FLOAT32, "add", (loop,), Apply(FLOAT32, "mul", (x, x)))
            # The small term stands for squares that underflow.
            return intrinsic("sqrt", fold_along_row(inner, squares) + 1e-30)

        def packed_norm(start: Value, size: Dim) -> Value:
            loop = dims.index("packed", dims.grouped(size // 4))
            load = Load(FLOAT32, Buffer(FLOAT32, ()), loop)
            return norm(site.using({load.buffer: start}), load, loop)

        gemm, longest = plan.scores.gemm, Variable(f.constant(0, F32))
        with f.loop(*self.queries) as row:
            length = norm(site.at(gemm.row, row), scalar.cast(gemm.left, FLOAT32), gemm.run)
            longest.set(longest.get().at_least(length.equals(length).select(length, math.inf)))
        keys = packed_norm(head.keys, plan.scores.panels * plan.scores.panel_bytes)
        values = packed_norm(head.values, plan.mix.panels * plan.mix.panel_bytes)
        return longest.get() * keys * 1.01 + values * 0


def weigher(module: Module, lanes: int) -> str:
    """Turns rows of scores into weights, and brings each row's state up to its new peak."""
    name = "weigh"
    if name in module.functions:
        return name
    f = module.function(name, None, I64, I64, PTR, I64, PTR, I64, I64, attributes="noinline")
    rows, count, scores, row_bytes, states, state_bytes, mix_width = f.parameters
    wide = lanes * ABREAST
    with f.loop(0, rows) as row:
        line, state = scores.moved(row * row_bytes), states.moved(row * state_bytes)
        with f.when((count & wide - 1).differs(0)):
            f.store(f.constant(-math.inf, F32, wide), line.moved(count, F32))
        old = f.load(state, F32, lanes)
        peaks = Variable(old.shuffled([0] * wide))
        with f.loop(0, count, wide) as key:
            peaks.set(peaks.get().at_least(f.load(line.moved(key, F32), F32, wide)))
        peak = join_lanes("fmax", peaks.get()).spread(lanes)
        f.store(peak, state)
        with f.when(f.load(state.moved(lanes, F32), F32, lanes).differs(0).anywhere()):
            factor = exp_below_zero(old - peak)
            with f.loop(lanes, mix_width + 2 * lanes, lanes) as column:
                place = state.moved(column, F32)
                f.store(f.load(place, F32, lanes) * factor, place)
    with f.loop(0, rows) as row:
        line, state = scores.moved(row * row_bytes), states.moved(row * state_bytes)
        peak, total = f.load(state, F32), Variable(f.load(state.moved(lanes, F32), F32, lanes))
        with f.loop(0, count, wide) as key:
            weights = exp_below_zero(f.load(line.moved(key, F32), F32, wide) - peak)
            f.store(weights, line.moved(key, F32))
            total.set(total.get() + join_lanes("add", weights, lanes))
        f.store(total.get(), state.moved(lanes, F32))
    return name
