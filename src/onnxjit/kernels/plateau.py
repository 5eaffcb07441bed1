"""Finds divisions that may well keep one value along a whole run of a loop.

Reshapes leave them where they shift each row of a matrix, as for relative positions in attention.
"""

from dataclasses import dataclass

from onnxjit.ir import dims
from onnxjit.ir.dims import Call, Dim, Symbol
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Store, extent


@dataclass(frozen=True)
class Plateau:
    """`store` has a symbol in place of each of `steps`, which may use the symbols before it.

    Each step only rises or only falls, so it holds throughout a run if it is the same at both ends.
    """

    store: Store
    steps: dict[Dim, Symbol]


def find_plateau(store: Store, loop: Symbol) -> Plateau | None:
    """None unless that makes a scattered load regular."""
    steps: dict[Dim, Symbol] = {}

    def held(call: Call) -> Dim:
        top, divisor = call.args[0], call.args[-1]
        pace = dims.stride(top, loop)
        if not isinstance(pace, int) or call.function not in ("div", "nonnegative"):
            return call
        if call.function == "div" and (
            dims.depends(divisor, loop) or dims.typical(divisor - abs(pace) * extent(loop)) < 0
        ):
            return call
        return steps.setdefault(call, Symbol(f"step{len(steps)}", call.low, call.high))

    def level(dim: Dim) -> Dim:
        return dims.with_calls(dim, loop, held)

    offsets = (load.offset for load in scalar.loads(store.value) if not load.lookups)
    scattered = [offset for offset in offsets if dims.stride(offset, loop) is None]
    divides = any(call.function == "div" for dim in scattered for call in dims.calls_in(dim))
    if store.fold or not divides or all(dims.stride(level(x), loop) is None for x in scattered):
        return None
    return Plateau(
        store.mapped(lambda x: x.rebuilt(x.operands(), tuple(map(level, x.dims())))), steps
    )
