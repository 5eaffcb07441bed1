"""Recognises a softmax in the stages of a chain, by what they compute."""

from dataclasses import dataclass

from onnxjit.ir.dtypes import FLOAT32
from onnxjit.kernels import scalar
from onnxjit.kernels.program import Chain, Loops, Store, extent, products
from onnxjit.kernels.scalar import Apply, Fold, Literal, Load, Product, Scalar


@dataclass(frozen=True)
class Softmax:
    clears_nan: bool
    """Whether weights that are NaN become 0, as PyTorch has it for rows that see no key."""


def _arguments(x: Scalar, function: str) -> tuple[Scalar, ...]:
    return x.arguments if isinstance(x, Apply) and x.function == function else ()


def _is_literal(x: Scalar, value: float) -> bool:
    return isinstance(x, Literal) and x.value == value


def _without_nan_test(x: Scalar) -> Scalar:
    """`y`, if `x` is `where(y != y, 0, y)`."""
    if choice := _arguments(x, "where"):
        test, if_nan, otherwise = choice
        for inner in _arguments(test, "not"):
            if _arguments(inner, "equal") == (otherwise, otherwise) and _is_literal(if_nan, 0):
                return otherwise
    return x


def find_softmax(chain: Chain) -> Softmax | None:
    stages, row, length = chain.rows.stages, chain.rows.row, extent(chain.scores.column)
    written = [chain.scores.epilogue.target, *(stage.target for stage in stages)]
    dtypes = {x.dtype for x in written} | {gemm.dtype for gemm in products(chain)}
    if len(stages) != 4 or dtypes != {FLOAT32}:
        return None
    scores, peaks, weights, totals, results = written
    peak, weigh, add, normalise = stages

    def reads(x: Scalar, source: Load, loops: Loops = ()) -> bool:
        """Whether `x` is the row's one value in `source`, or the row's element at the one loop."""
        if not isinstance(x, Load) or x.buffer is not source.buffer or x.lookups:
            return False
        if not loops:
            return x.offset == row
        return [*map(extent, loops)] == [length] and x.offset == row * length + loops[0]

    def folds(x: Scalar, source: Load, *combiners: str) -> bool:
        whole = isinstance(x, Fold) and x.combiner in combiners and len(x.loops) == 1
        return whole and isinstance(x, Fold) and reads(x.body, source, x.loops)

    def joins(x: Scalar, function: str, stage: Store, elements: Load, whole: Load) -> bool:
        pair = _arguments(x, function)
        in_order = bool(stage.loops) and reads(stage.target, stage.target, stage.loops)
        return (
            bool(pair)
            and in_order
            and reads(pair[0], elements, stage.loops)
            and reads(pair[1], whole)
        )

    quotient = _arguments(add.value, "div")
    inverted = bool(quotient) and _is_literal(quotient[0], 1)
    normalised = _without_nan_test(normalise.value)
    found = (
        folds(peak.value, scores, "max", "fmax")
        and any(joins(x, "sub", weigh, scores, peaks) for x in _arguments(weigh.value, "exp"))
        and folds(quotient[1] if inverted else add.value, weights, "add")
        and joins(normalised, "mul" if inverted else "div", normalise, weights, totals)
        and results.buffer is chain.private[-1]
    )
    return Softmax(normalised is not normalise.value) if found else None


def can_mask(epilogue: Scalar) -> bool:
    """Whether it varies from place to place, and only rises or only falls with the product."""
    monotone: dict[Scalar, bool] = {}
    for x in scalar.walk(epilogue):
        moved = [at for at, operand in enumerate(x.operands()) if operand in monotone]
        if isinstance(x, Product):
            monotone[x] = True
        elif moved:
            allowed = _MONOTONE_IN.get(x.function, ()) if isinstance(x, Apply) else ()
            once = len(moved) == 1 and moved[0] in allowed
            monotone[x] = once and monotone[x.operands()[moved[0]]]
    return bool(epilogue.symbols) and monotone.get(epilogue, False)


_MONOTONE_IN = {
    **dict.fromkeys(("add", "sub", "mul", "max", "min"), (0, 1)),
    **dict.fromkeys(("div", "neg", "tanh"), (0,)),
    "where": (1, 2),
}
