"""The algebra that keeps a product of quantised tensors on their 8-bit codes."""

from collections.abc import Callable

from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT32, INT32
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import known


def unless_zero(zero_point: Tensor | None) -> Tensor | None:
    """The zero point, or None if it is always all zero and so needs no arithmetic."""
    value = None if zero_point is None else known(zero_point)
    return None if value is not None and not value.astype(FLOAT32).any() else zero_point


def without_zero_points(
    raw: Tensor,
    depth: Dim,
    zero_points: tuple[Tensor | None, Tensor | None],
    sums: tuple[Callable[[], Tensor], Callable[[], Tensor]],
) -> Tensor:
    """`sum((a - za) * (b - zb))` over `depth` terms, from `raw = sum(a * b)` and a's and b's sums.

    That leaves the product itself on the 8-bit operands. With constant weights, the bracket folds.
    """
    a_zero, b_zero = (None if z is None else cast(z, INT32) for z in map(unless_zero, zero_points))
    a_sums, b_sums = sums
    if a_zero is not None:
        raw -= a_zero * (b_sums() if b_zero is None else b_sums() - b_zero * depth)
    return raw if b_zero is None else raw - b_zero * a_sums()
