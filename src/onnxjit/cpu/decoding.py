"""Attention for one new token, whose time is that of reading the keys and values.

They are read once and where they lie, for all the queries that share them, while the next ones are
prefetched. If the heads do not go evenly among the threads, each is cut into stretches of keys.
Those have a running softmax each, as in `attention`, and a closing call merges them.
"""

from dataclasses import dataclass

from onnxjit.cpu.approximations import exp_below_zero
from onnxjit.cpu.arithmetic import join_lanes
from onnxjit.cpu.attention import ABREAST, start_state, weigher
from onnxjit.cpu.loops import emit_run
from onnxjit.cpu.schedule import Machine, Scratch, Span, Task, part
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import Symbol, ceil_div, grouped
from onnxjit.ir.dtypes import FLOAT32
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Chain, Store, extent
from onnxjit.kernels.scalar import Apply, Buffer, Fold, Literal, Load, Packed, Product, Scalar
from onnxjit.kernels.softmax import Softmax
from onnxjit.native.function import Variable
from onnxjit.native.values import F32, Value, multiply_add

_KEYS = 32
"""In a block, which stays in the cache while each group of queries goes over it."""

_LARGEST_GROUP = 4
_MOST_ROWS = 16
_WIDEST_HEAD = 256


@dataclass(frozen=True)
class Sharing:
    """For one token, `entries` neighbours in the batch, of `rows` rows each, read the same keys."""

    entries: int
    rows: int


def find_sharing(chain: Chain, lanes: int) -> Sharing | None:
    """None unless the chain may be a decoder's, with each key and each value in one piece."""
    scores, mix = chain.scores, chain.mix
    rows, keys = extent(scores.row), extent(scores.column)
    if len(dims.terms(rows)) != 1 or rows == keys or scores.taps:
        return None
    (count,) = dims.terms(rows).values()
    for gemm, along in ((scores, scores.run), (mix, mix.column)):
        width, cache = extent(along), _cache(gemm.right, along)
        if cache is None or width not in range(lanes, _WIDEST_HEAD + 1, lanes):
            return None
    used = scalar.all_dims(scores.right, mix.right)

    def is_shared_by(entries: int) -> bool:
        head, member = Symbol("head"), dims.index("member", entries)
        moved = (dims.substitute(dim, {scores.batch: head * entries + member}) for dim in used)
        whole = extent(scores.batch) % entries == 0
        return whole and not any(dims.depends(dim, member) for dim in moved)

    divisors = (x.args[-1] for dim in used for x in dims.calls_in(dim) if x.function == "div")
    sizes = (*divisors, *dims.terms(extent(scores.batch)).values())
    entries = max((n for n in sizes if isinstance(n, int) and is_shared_by(n)), default=1)
    return Sharing(entries, count) if 0 < count <= _MOST_ROWS else None


def _cache(operand: Scalar, along: Symbol) -> Load | None:
    """The one load that moves with `along`, if its elements are neighbours."""
    match [load for load in scalar.loads(operand) if along in load.symbols]:
        case [load] if not (isinstance(load, Packed) or load.lookups):
            return load if dims.stride(load.offset, along) == 1 else None
    return None


class _Prefetcher:
    """Fetches a block of keys and one of values, evenly over so many turns for each key.

    Two steady streams get more out of memory than one after the other.
    """

    def __init__(self, site: Site, chain: Chain, first: Value, turns: int) -> None:
        self.f, self.streams = site.f, []
        scores, mix = chain.scores, chain.mix
        for gemm, key, along in ((scores, scores.column, scores.run), (mix, mix.run, mix.column)):
            load = _cache(gemm.right, along)
            if load is not None and dims.stride(load.offset, key) == extent(along):
                start, _ = site.at(key, first).at(along, 0).address(load, {})
                step = -(-dims.typical(extent(along)) * load.dtype.itemsize // turns)
                self.streams.append((Variable(start), step))

    def advance(self, turns: int) -> None:
        for cursor, step in self.streams:
            start = cursor.get()
            for line in range(0, turns * step, 64):
                self.f.prefetch(start.moved(line))
            cursor.set(start.moved(turns * step))


class OneToken:
    def __init__(
        self, chain: Chain, softmax: Softmax, sharing: Sharing, machine: Machine, scratch: Scratch
    ) -> None:
        self.chain, self.scores, self.mix = chain, chain.scores, chain.mix
        self.softmax, self.sharing = softmax, sharing
        self.lanes = lanes = machine.target.lanes()
        self.depth, self.width = (
            dims.typical(extent(x)) for x in (self.scores.run, self.mix.column)
        )
        self.queries = sharing.entries * sharing.rows
        self.groups = -(-self.queries // _LARGEST_GROUP)
        self.group = -(-self.queries // self.groups)
        # The mix takes several passes over a block if its sums do not all fit in registers.
        self.passes = -(-self.width // lanes // ((machine.target.registers - 1) // self.group - 1))
        self.heads, keys = extent(self.scores.batch) // sharing.entries, extent(self.scores.column)
        self.applies = dims.same(extent(self.scores.row), sharing.rows) * dims.below(0, keys)

        work = self.heads * grouped(keys) * (self.depth + self.width) * (self.queries + 2) // 3
        threads = grouped(machine.tasks(work, machine.threads))
        uneven = dims.below(0, self.heads % threads) * dims.below(self.heads, 8 * threads)
        self.vectors = grouped(ceil_div(keys, lanes))
        self.cuts = grouped(dims.choose(uneven, threads, 1))
        most = dims.smaller(self.heads * self.cuts, 16 * machine.threads)
        self.tasks = grouped(dims.choose(dims.below(1, threads), most, 1))

        self.state_bytes = (2 * lanes + self.width) * 4
        self.stretch_bytes = self.groups * self.group * self.state_bytes
        self.row_bytes = (_KEYS + ABREAST * lanes) * 4
        self.states = scratch.take(self.heads * self.cuts * self.stretch_bytes)
        self.weights = scratch.take(self.group * self.row_bytes)
        self.partial_sums = scratch.take(self.group * _KEYS * lanes * 4)

    def emit(self, site: Site, task: Task) -> None:
        f, cuts, heads = site.f, site.dim(self.cuts), site.dim(self.heads)
        states, closing = task.common.moved(site.dim(self.states)), task.is_closing
        own = task.share(heads * cuts)
        with f.when(~closing), f.loop(*own) as stretch:
            head = unsigned_quotient(stretch, cuts)
            vectors = part(stretch - head * cuts, cuts, site.dim(self.vectors))
            keys = vectors.scaled(self.lanes, site.dim(extent(self.scores.column)))
            self._attend(site, task, head, keys, states.moved(stretch * self.stretch_bytes))
        ready = Span(closing.select(0, own.start), closing.select(heads, own.stop))
        with f.when(closing | cuts.equals(1)), f.loop(*ready) as head:
            first = states.moved(head * cuts * self.stretch_bytes)
            with f.loop(0, self.queries) as query:
                self._finish(self._at(site, head, query), first.moved(query * self.state_bytes))

    def _at(self, site: Site, head: Value, query: Value) -> Site:
        """A group that is not full repeats the last query."""
        query = query.at_most(self.queries - 1)
        entry = unsigned_quotient(query, self.sharing.rows)
        site = site.at(self.scores.batch, head * self.sharing.entries + entry)
        return site.at(self.scores.row, query - entry * self.sharing.rows)

    def _attend(self, site: Site, task: Task, head: Value, keys: Span, states: Value) -> None:
        f, weights = site.f, task.memory(site, self.weights)
        with f.loop(0, self.groups * self.group) as query:
            start_state(states.moved(query * self.state_bytes), self.lanes, f.constant(self.width))
        shared = site.at(self.scores.batch, head * self.sharing.entries)
        for block in keys.pieces(_KEYS):
            ahead = _Prefetcher(shared, self.chain, block.stop, 2 * self.passes * self.groups)
            with f.loop(0, self.groups * self.group, self.group) as first:
                queries = [self._at(site, head, first + n) for n in range(self.group)]
                sums, own = (
                    task.memory(site, self.partial_sums),
                    states.moved(first * self.state_bytes),
                )
                self._multiply(shared, queries, block, sums, ahead)
                with f.loop(0, self.group) as n:
                    lines = (
                        sums.moved(n * _KEYS * self.lanes, F32),
                        weights.moved(n * self.row_bytes),
                    )
                    self._score(self._at(site, head, first + n), block, *lines)
                layout = self.row_bytes, own, self.state_bytes, self.width
                f.run(weigher(f.module, self.lanes), self.group, block.length, weights, *layout)
                self._mix(shared, block, weights, own, ahead)

    def _multiply(
        self, site: Site, queries: list[Site], keys: Span, sums: Value, ahead: _Prefetcher
    ) -> None:
        """For each query and key, a vector whose lanes add up to their product."""
        f, gemm, lanes = site.f, self.scores, self.lanes
        with f.loop(*keys) as key:
            totals = [f.constant(0, F32, lanes)] * len(queries)
            for start in range(0, self.depth, lanes):
                right = self._vector(site.at(gemm.column, key), gemm.right, gemm.run, start)
                for n, query in enumerate(queries):
                    left = self._vector(query, gemm.left, gemm.run, start)
                    totals[n] = multiply_add(left, right, totals[n])
            for n, total in enumerate(totals):
                f.store(
                    total, sums.moved((key - keys.start) * lanes, F32).moved(n * _KEYS * lanes, F32)
                )
            ahead.advance(self.passes)

    def _vector(self, site: Site, x: Scalar, along: Symbol, start: int) -> Value:
        inner = site.vector(along, site.f.constant(start), self.lanes)
        return inner.value(scalar.cast(x, FLOAT32)).spread(self.lanes)

    def _score(self, site: Site, keys: Span, sums: Value, into: Value) -> None:
        f, gemm, lanes = site.f, self.scores, self.lanes
        with f.loop(0, keys.length, lanes) as key:
            first = sums.moved(key * lanes, F32)
            vectors = [f.load(first.moved(n * lanes, F32), F32, lanes) for n in range(lanes)]
            f.store(_sums_of_lanes(vectors), into.moved(key, F32))
        if not isinstance(gemm.epilogue.value, Product):
            score = Load(FLOAT32, Buffer(FLOAT32, ()), gemm.column)
            store = Store((), score, gemm.finished(score).value)
            inner = site.using({score.buffer: into.moved(-keys.start, F32)})
            emit_run(inner, store, gemm.column, keys, aligned=lanes)

    def _mix(
        self, site: Site, keys: Span, weights: Value, states: Value, ahead: _Prefetcher
    ) -> None:
        f, gemm, lanes, group = site.f, self.mix, self.lanes, range(self.group)
        vectors, passes = self.width // lanes, self.passes
        for turn in range(passes):
            columns = range(
                vectors * turn // passes * lanes, vectors * (turn + 1) // passes * lanes, lanes
            )
            places = {
                (n, column): states.moved(n * self.state_bytes + (2 * lanes + column) * 4)
                for n in group
                for column in columns
            }
            totals = {cell: Variable(f.load(place, F32, lanes)) for cell, place in places.items()}
            with f.loop(*keys) as key:
                first = weights.moved(key - keys.start, F32)
                odds = [f.load(first.moved(n * self.row_bytes), F32) for n in group]
                for column in columns:
                    value = self._vector(site.at(gemm.run, key), gemm.right, gemm.column, column)
                    for n in group:
                        total = totals[n, column]
                        total.set(multiply_add(odds[n], value, total.get()))
                ahead.advance(1)
            for cell, place in places.items():
                f.store(totals[cell].get(), place)

    def _finish(self, site: Site, state: Value) -> None:
        """Merges a query's other states into its first, and runs the epilogue on the quotient."""
        f, gemm, lanes = site.f, self.mix, self.lanes
        with f.loop(1, site.dim(self.cuts)) as cut:
            other = state.moved(cut * self.stretch_bytes)
            peaks = [f.load(x, F32, lanes) for x in (state, other)]
            f.store(peak := peaks[0].at_least(peaks[1]), state)
            ours, theirs = (exp_below_zero(x - peak) for x in peaks)
            with f.loop(lanes, 2 * lanes + self.width, lanes) as column:
                a, b = (f.load(x.moved(column, F32), F32, lanes) for x in (state, other))
                f.store(a * ours + b * theirs, state.moved(column, F32))
        total = join_lanes("add", f.load(state.moved(lanes, F32), F32, lanes))
        factor = Variable(total.like(1) / total)
        mix = Load(FLOAT32, Buffer(FLOAT32, ()), gemm.column)
        site = site.using({mix.buffer: f.pinned(state.moved(2 * lanes, F32))})
        if self.softmax.clears_nan:
            with f.when(~(total > 0)):
                # Weights of 0 still pass on what is not finite among the values.
                term = Apply(
                    FLOAT32, "mul", (Literal(FLOAT32, 0), scalar.cast(gemm.right, FLOAT32))
                )
                blank = Store((), mix, Fold(FLOAT32, "add", (gemm.run,), term))
                emit_run(site, blank, gemm.column, aligned=lanes)
                factor.set(1)
        with f.loop(0, self.width, lanes) as column:
            place = site.pointer(mix.buffer).moved(column, F32)
            f.store(f.load(place, F32, lanes) * factor.get(), place)
        result = gemm.finished(mix)
        emit_run(site, result, gemm.column, aligned=lanes)


def _sums_of_lanes(vectors: list[Value]) -> Value:
    """Lane n is the sum of vector n's lanes. Each round adds those that differ in one bit."""
    lanes, bit = len(vectors), 1
    while bit < lanes:
        low = [lane + (lanes - bit) * bool(lane & bit) for lane in range(lanes)]
        high = [lane + bit for lane in low]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors, bit = [a.shuffled(low, b) + a.shuffled(high, b) for a, b in pairs], 2 * bit
    return vectors[0]
