"""Matrix products and determinants."""

from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.control import loop
from onnxjit.ir.dims import Symbol
from onnxjit.ir.dtypes import FLOAT64, INT32, INT64, is_integer
from onnxjit.ir.elementwise import cast, equal, full, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import gather, scatter, take, to_dim, true_positions
from onnxjit.ir.reductions import arg_extreme, matmul, reduce
from onnxjit.ir.trace import require
from onnxjit.ir.views import (
    expand,
    move_axis,
    narrow,
    positions,
    reshape,
    select,
    unsqueeze,
    with_shape,
)
from onnxjit.ops.arguments import matrix_shape
from onnxjit.ops.gathering import require_within
from onnxjit.ops.registry import op


@op("MatMul")
def mat_mul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    matrix_shape(b, "B")
    product = matmul(
        move_axis(a, -1, -2) if transA and a.rank > 1 else a, move_axis(b, -1, -2) if transB else b
    )
    fractions = is_integer(a.dtype) and not (alpha.is_integer() and beta.is_integer())

    def scaled(x: Tensor, factor: float) -> Tensor:
        x = cast(x, FLOAT64) if fractions else x
        return x if factor == 1 else x * factor

    result = scaled(product, alpha)
    if c is not None and beta != 0:
        result += expand(scaled(c, beta), product.shape)
    return cast(result, a.dtype)


@op("GroupedMatMul")
def grouped_mat_mul(
    x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None, *, transB: int = 0
) -> Tensor:
    """One matrix product for each group in use, over just the rows that chose it."""
    weights = move_axis(weights, -1, -2) if transB else weights
    group_count, _, width = weights.shape
    rows, choices = matrix_shape(x, "the input")[0], matrix_shape(groups, "group_indices")[1]
    groups = with_shape(cast(groups, INT64), [rows, choices], "group_indices")
    require_within(groups, 0, group_count - 1, "group indices")
    chosen = reshape(groups, [rows * choices])
    used = true_positions(
        reduce("max", equal(positions([group_count, 1], 0), chosen), 1, keep=False)
    )

    def step(trip: Symbol, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        group = to_dim(select(used, 0, trip), low=0)
        members = true_positions(equal(chosen, group))
        products = matmul(take(x, members / choices), select(weights, 0, group))
        places = [unsqueeze(members, 1), positions(products.shape, 1)]
        return [scatter(states[0], places, products)], []

    (flat,), _ = loop(used.size, [full([rows * choices, width], 0, x.dtype)], step)
    result = reshape(flat, [rows, choices, width])
    if bias is None:
        return result
    return result + take(with_shape(bias, [group_count, width], "the bias"), groups)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    """The product of the pivots of Gaussian elimination, each the largest left in its column."""
    square = dims.same(*x.shape[-2:]) if x.rank >= 2 else 0
    require(square, "{} is not a stack of square matrices.", x.shape, fix="feed [..., n, n].")
    shape = (*x.shape[:-1], x.shape[-2])
    places = [positions(shape, axis) for axis in range(x.rank)]
    rows = places[-2]

    def eliminate(k: Symbol, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Rows stay where they are. One that has given a pivot is never read again."""
        matrix, unused, product = states
        column = narrow(matrix, -1, k, 1)
        best = arg_extreme("max", where(unused > 0, abs(column), -1), -2)
        pivot_row = gather(matrix, [*places[:-2], best, places[-1]])
        pivot = narrow(pivot_row, -1, k, 1)
        cleared = matrix - where(equal(pivot, 0), 0, column / pivot) * pivot_row
        # Moving the row to the top would swap it with each unused one above.
        swaps = reduce("add", where(rows < best, unused, 0), -2)
        signed = where(equal(swaps & 1, 0), pivot, -pivot)
        return [cleared, where(equal(rows, best), 0, unused), product * signed], []

    matrices = with_shape(widen(x), shape, "the input")
    starts = full([*shape[:-1], 1], 1, INT32), full([*shape[:-2], 1, 1], 1, matrices.dtype)
    (*_, product), _ = loop(shape[-1], [matrices, *starts], eliminate)
    return cast(reshape(product, shape[:-2]), x.dtype)
