"""Matrix products, Einsum and determinants."""

import numpy as np
import pytest
from harness import normal
from tables import Fixed, floats, ints, node, table

from onnxjit.errors import ModelError, RunError

A, B = normal(3, 4), normal(4, 5)


@table(
    "case, later",
    {
        "batches broadcast": (
            node("MatMul", normal(2, 3, 4), normal(2, 4, 5)),
            [[normal(1, 3, 2), normal(4, 2, 1)]],
        ),
        "vector on the left": (node("MatMul", normal(4), normal(2, 4, 5)), []),
        "nothing to sum": (node("MatMul", A, B), [[normal(3, 0), normal(0, 5)]]),
        "integers": (node("MatMul", ints([2**40, 1]), ints([2**20], [1])), []),
        "bias per row": (
            node("Gemm", A.T, Fixed(B), normal(3, 1), transA=1, alpha=0.5, beta=2.0),
            [],
        ),
    },
)
def test_agrees_with_onnxruntime(case, later):
    case.check(*later)


@table(
    "case, expected",
    {
        "stacked rows": (
            node("Gemm", np.stack([A, -A]), Fixed(B.T), transB=1, opset=29),
            np.stack([A, -A]) @ B,
        ),
        "unused bias": (node("Gemm", A, B, floats(np.nan), beta=0.0), A @ B),
        "integers with fractions": (
            node("Gemm", ints([3, 4]), ints([1], [1]), ints(1), alpha=0.5, beta=0.5),
            ints([4]),
        ),
    },
)
def test_gemm(case, expected):
    case.check(expected=[expected])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("i,i,i->", [(4,), (4,), (4,)]),
        ("aB, c", [(2, 3), (4,)]),
        ("ii", [(3, 3)]),
        ("iji,jk->i", [(3, 2, 3), (2, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i->...", [(0, 2), (0,)]),
    ],
)
def test_einsum(equation, shapes):
    operands = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    node("Einsum", *operands, equation=equation).check(expected=[np.einsum(equation, *operands)])


def test_determinants_of_any_size_pivot():
    swap, singular = floats([[0, 1], [1, 0]]), floats([[0, 1, 2], [0, 3, 4], [0, 5, 7]])
    later = [swap], [singular], [normal(2, 1, 1)], [normal(0, 2, 2)], [normal(2, 0, 0)]
    node("Det", normal(3, 6, 6)).check(*later, expected=lambda x0: [np.linalg.det(x0)])


def test_each_row_is_multiplied_by_the_groups_that_it_chose():
    weights, bias = normal(6, 4, 5), normal(6, 5)
    case = node(
        "GroupedMatMul", A, Fixed(weights), ints([5, 0], [0, 0], [2, 5]), Fixed(bias), opset=29
    )
    case.check(
        [normal(1, 4), ints([3])],
        [normal(0, 4), np.zeros((0, 2), int)],
        expected=lambda x0, x2: [np.einsum("mk,mskn->msn", x0, weights[x2]) + bias[x2]],
    )


@table(
    "case, error, message",
    {
        "inner sizes": (node("MatMul", A, A), RunError, "inner sizes differ"),
        "wide bias": (node("Gemm", A[:1], B, normal(2, 5)), RunError, "cannot broadcast"),
        "not square": (node("Det", A), RunError, "not a stack of square"),
        "group": (node("GroupedMatMul", A[:1], B[None], ints([1]), opset=29), RunError, "one is 1"),
        "short term": (node("Einsum", A, equation="i->i"), ModelError, "does not fit"),
        "unknown label": (node("Einsum", A, equation="ij->k"), ModelError, "does not fit"),
        "diagonal": (node("Einsum", A, equation="ii->i"), RunError, "differ in size"),
    },
)
def test_refusals(case, error, message):
    case.refused(error, message)
