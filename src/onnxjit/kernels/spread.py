"""Lengthens short inner loops, by spreading over them the small operands that keep them short.

In a group norm with its channels last, each group's mean is repeated for the group's channels, and
one loop then covers all the channels of a pixel.
"""

from collections.abc import Iterator

from onnxjit.ir import dims
from onnxjit.kernels import nests, scalar
from onnxjit.kernels.program import Launch, Step, Store, extent, trips
from onnxjit.kernels.scalar import Buffer, Choose, Load

_WHOLE_VECTORS = 16
_LONGEST_SHORT_LOOP = 64
_LEAST_REUSE = 32


def spread_operands(steps: list[Step]) -> None:
    for step in steps:
        for body in step.bodies():
            spread_operands(body)
    steps[:] = [part for step in steps for part in _with_spread_operands(step)]


def _with_spread_operands(step: Step) -> Iterator[Step]:
    if isinstance(step, Launch) and isinstance(step.kernel, Store):
        store = step.kernel
        for load in _obstacles(store):
            loops = (*(x for x in store.loops[:-2] if x in load.symbols), *store.loops[-2:])
            shape = tuple(map(extent, loops))
            spread = Load(load.dtype, Buffer(load.dtype, shape), dims.flatten(loops, shape))
            spread.buffer.origin = store.target.buffer.origin
            yield Launch(Store(loops, spread, load), step.origins)
            step.kernel = Store(
                store.loops, store.target, scalar.replaced(step.kernel.value, load, spread)
            )
    yield step


def _obstacles(store: Store) -> list[Load]:
    """The loads that keep the last two loops apart, if all are small and nothing else does."""
    if len(store.loops) < 3 or nests.folds_along_rows(store):
        return []
    *pixels, outer, inner = store.loops
    length = extent(inner)
    if not isinstance(length, int) or length > _LONGEST_SHORT_LOOP or length % _WHOLE_VECTORS == 0:
        return []
    apart = [
        x
        for x in scalar.walk(store.target, store.value)
        if not nests.walks_as_one(x.dims(), outer, inner)
    ]
    folded = store.fold.loops if store.fold else ()

    def is_small(x: Load) -> bool:
        reuse = trips(tuple(loop for loop in (*pixels, *folded) if loop not in x.symbols))
        # All of its buffer is there to be read, even where the kernel itself has nothing to do.
        whole = x.buffer.size == trips(tuple(loop for loop in store.loops if loop in x.symbols))
        plain = not x.lookups and x.symbols.isdisjoint(folded)
        return whole and plain and dims.typical(reuse) >= _LEAST_REUSE

    small = [x for x in apart if isinstance(x, Load) and x is not store.target and is_small(x)]
    # A load under a condition has no meaning where that is false.
    guarded = any(isinstance(x, Choose) for x in scalar.walk(store.value))
    return small if len(small) == len(apart) and not guarded else []
