"""Keeps 16-bit floats as float32 between nodes, where processors have no arithmetic for them.

Inputs, outputs and weights keep their types, and an explicit Cast still rounds. So a float16 model
gets the same kernels as its float32 twin, with half the weights to read.
"""

from onnxjit.ir import primitives as p
from onnxjit.ir.dtypes import FLOAT32, widened
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Node, Tensor
from onnxjit.ir.scalars import COMPARISONS
from onnxjit.ir.trace import emit

_WIDENED = (p.Map, p.Reshape, p.Reindex, p.Concat, p.Reduce, p.Contract, p.Scan)


def _compares_results(node: Node) -> bool:
    compares = isinstance(node.primitive, p.Map) and node.primitive.function in COMPARISONS
    return compares and not any(isinstance(x.node.primitive, p.Constant) for x in node.inputs)


class HalfWidener:
    """A rule. Each result becomes a cast of its wide form, which later nodes see through."""

    def __init__(self) -> None:
        self._wide: dict[Tensor, Tensor] = {}

    def __call__(self, node: Node) -> Tensor | None:
        (result,), kind = node.outputs, node.primitive
        halves = [x for x in node.inputs if widened(x.dtype) != x.dtype]
        if kind == p.Map("cast"):
            converted = cast(self._wide.get(node.inputs[0], node.inputs[0]), result.dtype)
            if widened(result.dtype) != result.dtype:
                self._wide[converted] = cast(converted, FLOAT32)
            return converted
        if not halves or not isinstance(kind, _WIDENED) or kind == p.Map("bitcast"):
            return None
        if _compares_results(node):
            # One side may be the other after a gather or a sort, which round it.
            return emit(kind, [cast(x, FLOAT32) for x in node.inputs], result.dtype, result.shape)
        moves = isinstance(kind, p.Reshape | p.Reindex | p.Concat)
        if moves and not any(x in self._wide for x in halves):
            return None
        inputs = [self._widen(x, kind) if x in halves else x for x in node.inputs]
        wide = emit(kind, inputs, widened(result.dtype), result.shape)
        if wide.dtype == result.dtype:
            return wide
        narrow = cast(wide, result.dtype)
        self._wide[narrow] = wide
        return narrow

    def _widen(self, x: Tensor, user: p.Primitive) -> Tensor:
        if x in self._wide:
            return self._wide[x]
        # A product converts its own operands, so weights stay small and windows stay views.
        return x if isinstance(user, p.Contract) else cast(x, FLOAT32)
