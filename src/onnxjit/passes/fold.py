"""Constant folding. It works out at load what every run would, but never inflates the weights."""

from dataclasses import dataclass

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.graph import Node, Tensor
from onnxjit.ir.trace import constant, known

FREE_BYTES = 4 << 20
"""A result of up to this size is kept, however small its sources."""

FREE_DECODED_BYTES = 256 << 10
"""The same, for what comes from quantised weights."""

LARGEST_STEP_BYTES = 1 << 30
"""Nothing is folded through an intermediate value beyond this size."""


@dataclass(frozen=True)
class _Sources:
    """The stored constants behind a value that was left unfolded."""

    nbytes: int
    quantised: bool


class ConstantFolder:
    """A rule. A value that it leaves for its size may still be folded into a smaller one later."""

    def __init__(self) -> None:
        self._unfolded: dict[Tensor, _Sources] = {}

    def _sources(self, x: Tensor) -> _Sources | None:
        if isinstance(stored := x.node.primitive, p.Constant):
            return _Sources(stored.array.nbytes, x.dtype.itemsize == 1 and stored.array.size > 1)
        return self._unfolded.get(x)

    def __call__(self, node: Node) -> Tensor | None:
        found = [sources for sources in map(self._sources, node.inputs) if sources]
        if len(found) < len(node.inputs) or node.symbols():
            return None
        (result,) = node.outputs
        nbytes = dims.typical(result.size) * result.dtype.itemsize
        stored = _Sources(sum(s.nbytes for s in found), any(s.quantised for s in found))
        if nbytes <= _allowance(node, stored):
            value = known(result)
            return None if value is None else constant(value)
        if nbytes <= LARGEST_STEP_BYTES:
            self._unfolded[result] = stored
        return None


def _allowance(node: Node, stored: _Sources) -> int:
    match node.primitive:
        case p.Iota() | p.Reindex(valid=1) | p.Reshape():
            return stored.nbytes  # These cost nothing to leave as index arithmetic.
    if stored.quantised:
        return max(stored.nbytes, FREE_DECODED_BYTES)
    return max(4 * stored.nbytes, FREE_BYTES)
