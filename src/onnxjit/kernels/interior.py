"""Finds the stretch of a loop that is clear of the edges, where padding and clamps do nothing."""

from dataclasses import dataclass

from onnxjit.ir import dims
from onnxjit.ir.dims import Call, Dim, Symbol
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Loops, Store, extent
from onnxjit.kernels.scalar import Load, Scalar

_SHORTEST = 24


@dataclass(frozen=True)
class Interior:
    """From `start` to below `stop`, `store` does the same as the one that it was made from."""

    store: Store
    start: Dim
    stop: Dim


def find_interior(store: Store, loop: Symbol) -> Interior | None:
    """None unless it spares a fold its masks, or makes a scattered load contiguous."""
    if dims.typical(extent(loop)) < _SHORTEST:
        return None
    edges = _Edges(loop, store.fold.loops if store.fold else ())
    if not store.fold and not any(map(edges.straightens, scalar.loads(store.value))):
        return None
    plain = store.mapped(edges.settle_all)
    return Interior(plain, edges.start, edges.stop) if edges.found else None


class _Edges:
    """Settles each comparison as it falls in the middle, and narrows the stretch to match."""

    def __init__(self, loop: Symbol, taps: Loops) -> None:
        self.loop, self.taps, self.found = loop, taps, False
        self.start: Dim = 0
        self.stop = extent(loop)

    def straightens(self, load: Load) -> bool:
        offset = load.offset
        if load.lookups or dims.stride(offset, self.loop) is not None:
            return False
        return dims.stride(self.settle(offset), self.loop) is not None

    def settle_all(self, x: Scalar) -> Scalar:
        settled = tuple(map(self.settle, x.dims()))
        return x if settled == x.dims() else x.rebuilt(x.operands(), settled)

    def settle(self, dim: Dim) -> Dim:
        return dims.with_calls(dim, self.loop, self._call)

    def _call(self, call: Call) -> Dim:
        if call.function not in ("nonnegative", "min", "max"):
            return call
        a, b = call.args[0], call.args[-1]
        test = {"nonnegative": a, "max": a - b, "min": b - a}[call.function]
        middle = {s: s.extent // 2 for s in dims.symbols_in([test]) if s.extent is not None}
        holds = dims.typical(dims.substitute(test, middle)) >= 0
        if not self._keep_nonnegative(test if holds else -test - 1):
            return call
        return int(holds) if call.function == "nonnegative" else a if holds else b

    def _keep_nonnegative(self, test: Dim) -> bool:
        for tap in self.taps:
            if not isinstance(step := dims.stride(test, tap), int):
                return False
            test = dims.substitute(test, {tap: 0 if step >= 0 else extent(tap) - 1})
        if not isinstance(step := dims.stride(test, self.loop), int) or step == 0:
            return False
        slack = test - step * self.loop
        if step > 0:
            self.start = dims.larger(self.start, dims.ceil_div(-slack, step))
        else:
            self.stop = dims.smaller(self.stop, slack // -step + 1)
        self.found = True
        return True
