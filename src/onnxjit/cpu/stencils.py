"""Depthwise convolutions and pools. Neighbouring results are folded together, and share loads."""

from functools import reduce
from itertools import product
from operator import and_

from onnxjit.cpu.arithmetic import register_kind
from onnxjit.cpu.dots import settled
from onnxjit.cpu.loops import work
from onnxjit.cpu.schedule import Machine, Schedule, Task
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir import dims
from onnxjit.ir.dims import Symbol, ceil_div, grouped
from onnxjit.ir.dtypes import BOOL
from onnxjit.kernels import nests, scalar
from onnxjit.kernels.program import Store, extent, trips
from onnxjit.kernels.scalar import Choose, Fold, Scalar
from onnxjit.native.function import Variable
from onnxjit.native.values import Value

_TOGETHER = 8
_MOST_TAPS = 11


def is_stencil(store: Store) -> bool:
    """Whether it folds a short window of pixels, for each of the channels in its last loop."""
    fold = store.fold
    if fold is None or not fold.loops or len(store.loops) < 2 or nests.folds_along_rows(store):
        return False
    if fold.dtype == BOOL:  # Results wait in memory, where a vector of bits has no byte per lane.
        return False
    tap, pixel, channel = fold.loops[-1], store.loops[-2], store.loops[-1]
    taps = extent(tap)
    if not isinstance(taps, int) or taps > _MOST_TAPS or dims.typical(extent(pixel)) < _TOGETHER:
        return False
    tests = [call.args[0] for x in _paddings(fold) for call in dims.calls_in(x.condition)]
    return all(
        dims.stride(test, channel) == 0
        and None not in (dims.stride(test, pixel), dims.stride(test, tap))
        for test in tests
    )


def _paddings(fold: Fold) -> list[Choose]:
    return [x for x in scalar.walk(fold.body) if isinstance(x, Choose)]


def _unpadded(x: Scalar) -> Scalar:
    return x.if_true if isinstance(x, Choose) else x


def schedule_stencil(store: Store, machine: Machine) -> Schedule:
    *outer, pixel, channel = store.loops
    blocks = grouped(ceil_div(extent(pixel), _TOGETHER))
    units = trips(tuple(outer)) * blocks
    fold = store.fold
    assert fold is not None

    def body(site: Site, task: Task) -> None:
        f, kind = site.f, register_kind(fold.dtype)
        lanes, width = site.target.lanes(max(kind.bits // 8, 4)), site.dim(extent(pixel))
        with f.loop(*task.share(site.dim(units))) as unit:
            line = unsigned_quotient(unit, site.dim(blocks))
            fresh = (unit - line * site.dim(blocks)) * _TOGETHER
            # The last block of a line overlaps the one before, rather than being partial.
            first = fresh.at_most(width - _TOGETHER).at_least(0)
            for inner in site.at_position(tuple(outer), line).vectors(channel, [lanes]):
                results = f.stack(f"[{_TOGETHER} x {kind.spelled(inner.lanes)}]")
                for i, total in enumerate(_fold_together(inner, fold, pixel, first)):
                    f.store(total.get(), results.moved(i * inner.lanes, kind))
                with f.loop(fresh, (first + _TOGETHER).at_most(width)) as position:
                    folded = f.load(
                        results.moved((position - first) * inner.lanes, kind), kind, inner.lanes
                    )
                    here = inner.at(pixel, position)
                    here.store(store.target, here.value(store.value, {fold: folded}))

    return Schedule(trips(store.loops), machine.tasks(work(store), units), body)


def _fold_together(site: Site, fold: Fold, pixel: Symbol, first: Value) -> list[Variable]:
    f, tap, width = site.f, fold.loops[-1], site.dim(extent(pixel))
    taps, start = dims.typical(extent(tap)), Symbol("first")
    totals = [site.new_total(fold, site.lanes) for _ in range(_TOGETHER)]
    interior = Fold(fold.dtype, fold.combiner, fold.loops, scalar.transform(fold.body, _unpadded))
    # In this order each pixel is loaded once, and used up before the next.
    pairs = sorted(product(range(_TOGETHER), range(taps)), key=sum)

    def sweep(line: Site, terms: Fold) -> None:
        for i, j in pairs:
            line.at(pixel, start + i).at(tap, j).accumulate(terms, totals[i], masked=False)
            totals[i].set(settled(site.target, totals[i].get()))

    for wide in site.either(dims.at_most(_TOGETHER, extent(pixel))):
        for line in site.at(start, first).nest(fold.loops[:-1] if wide else fold.loops):
            if not wide:
                for i, total in enumerate(totals):
                    line.at(pixel, width.at_most(i + 1) - 1).accumulate(fold, total, masked=False)
                continue
            # Padding leaves a box of real pixels, so if the corners are inside it, all are.
            tests = [
                line.at(pixel, start + i).at(tap, j).condition(padding.condition)
                for padding, i, j in product(_paddings(fold), (0, _TOGETHER - 1), (0, taps - 1))
            ]
            for inside in f.either(reduce(and_, tests)) if tests else [True]:
                sweep(line, interior if inside else fold)
    return totals
