"""Puts loop nests in the order of memory, with as few loops and divisions as they can have."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Loops, Store, extent
from onnxjit.kernels.scalar import Fold, Load, Scalar

Nest = tuple[Loops, list[Scalar]]
"""Loops, and the expressions that use them."""

_SHORTEST_ROW = 8


def new_loops(prefix: str, shape: Sequence[Dim]) -> tuple[Loops, tuple[Dim, ...]]:
    """A loop for each size other than 1, and the index that they give on each axis."""
    index = tuple(
        0 if size == 1 else dims.index(f"{prefix}{axis}", dims.grouped(size))
        for axis, size in enumerate(shape)
    )
    return tuple(loop for loop in index if isinstance(loop, Symbol)), index


def pace(load: Load, loop: Symbol) -> float:
    """About how far `load` moves for a step of `loop`. It is a guide to order, never to results."""
    moved = (abs(dims.typical(x.stride)) for x in load.lookups if loop in x.index.symbols)
    step = dims.stride(load.offset, loop)
    if step is not None:
        return abs(dims.typical(step)) + sum(moved)
    at_rest: dict[Symbol, Dim] = {s: 0 for s in load.symbols if s.extent is not None}
    far = max(dims.typical(extent(loop)) - 1, 1)
    start, end = (dims.substitute(load.offset, at_rest | {loop: at}) for at in (0, far))
    return abs(dims.typical(end - start)) / far + sum(moved)


def leading_load(value: Scalar, loops: Loops) -> Load | None:
    """The load whose layout should decide the order of `loops`: one that they all move."""
    moving = [load for load in scalar.loads(value) if load.symbols.issuperset(loops)]
    ranks = {"temporary": 0, "input": 1, "constant": 2}
    return min(moving, key=lambda load: ranks[load.buffer.role], default=None)


def ordered_by(load: Load | None, loops: Loops) -> Loops:
    return loops if load is None else tuple(sorted(loops, key=lambda loop: -pace(load, loop)))


def split(loop: Symbol, inner: Dim) -> tuple[Symbol, Symbol] | None:
    """Two loops that stand for `loop`, if `inner` provably divides its extent."""
    outer = dims.exact_quotient(extent(loop), inner)
    if (
        outer is None
        or 1 in (outer, inner)
        or dims.symbols_in([inner]) - dims.symbols_in([extent(loop)])
    ):
        return None
    return dims.index(f"{loop}h", outer), dims.index(f"{loop}l", inner)


def without_divisions(loops: Loops, values: list[Scalar]) -> Nest:
    """Splits each loop that an index divides, as reshapes leave them to."""
    for dim in scalar.all_dims(*values):
        for call in dims.calls_in(dim):
            loop = call.args[0]
            if call.function != "div" or not isinstance(loop, Symbol) or loop not in loops:
                continue
            if pair := split(loop, call.args[1]):
                at = loops.index(loop)
                both = {loop: pair[0] * extent(pair[1]) + pair[1]}
                values = [scalar.substitute(value, both) for value in values]
                return without_divisions((*loops[:at], *pair, *loops[at + 1 :]), values)
    return loops, values


def walks_as_one(used: Sequence[Dim], outer: Symbol, inner: Symbol) -> bool:
    steps = ((dims.stride(dim, outer), dims.stride(dim, inner)) for dim in used)
    return all(short is not None and long == short * extent(inner) for long, short in steps)


def coalesced(loops: Loops, values: list[Scalar]) -> Nest:
    """Joins neighbouring loops wherever every index walks them as one."""
    used = scalar.all_dims(*values)
    for at, (outer, inner) in enumerate(pairwise(loops)):
        if walks_as_one(used, outer, inner):
            joined = dims.index(inner.text, extent(outer) * extent(inner))
            values = [scalar.substitute(value, {outer: 0, inner: joined}) for value in values]
            return coalesced((*loops[:at], joined, *loops[at + 2 :]), values)
    return loops, values


def tidy(store: Store, *, coalesce: bool = False) -> Store:
    """The same store, with its loops in the order in which it writes."""
    loops, (target, value) = without_divisions(store.loops, [store.target, store.value])
    assert isinstance(target, Load)
    loops = ordered_by(target, loops)
    if coalesce:
        loops, (target, value) = coalesced(loops, [target, value])
        assert isinstance(target, Load)
    return Store(loops, target, value)


def tidy_fold(fold: Fold) -> Fold:
    loops, (body,) = without_divisions(fold.loops, [fold.body])
    loops, (body,) = coalesced(ordered_by(leading_load(body, loops), loops), [body])
    return replace(fold, loops=loops, body=body)


def folds_along_rows(store: Store) -> bool:
    """Whether the store's fold, rather than its own last loop, is what walks through memory."""
    fold = store.fold
    if fold is None or not fold.loops:
        return False
    if not store.loops:
        return True
    along, across = fold.loops[-1], store.loops[-1]
    load = leading_load(fold.body, (along, across)) or leading_load(fold.body, (along,))
    if load is None or dims.typical(extent(along)) < _SHORTEST_ROW:
        return False
    return pace(load, along) < pace(load, across) or dims.typical(extent(across)) < 4
