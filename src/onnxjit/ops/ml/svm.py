"""Support vector machines, in libsvm's layout."""

from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import control
from onnxjit.ir.composites import sigmoid
from onnxjit.ir.dims import Symbol
from onnxjit.ir.dtypes import BOOL, FLOAT32, FLOAT64, Array
from onnxjit.ir.elementwise import apply, cast, clip, exp, full, maximum, tanh, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import take
from onnxjit.ir.reductions import arg_extreme, matmul, reduce
from onnxjit.ir.trace import constant
from onnxjit.ir.views import narrow, select, transpose, unsqueeze
from onnxjit.ops.ml.common import (
    FIX_CONVERT,
    as_rows,
    both_margins,
    check_choice,
    classify,
    label_of,
    ml_op,
    one_given,
    table,
    transformed,
)
from onnxjit.ops.ml.linear import linear_scores


def _weighted_kernels(
    x: Tensor, support_vectors: Sequence[float], weights: Array, kind: str, given: Sequence[float]
) -> Tensor:
    """The kernel's value for each row and support vector, times the matrix `weights`.

    Both products are in float64, since distances and margins are small differences of large sums.
    """
    check_choice("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = table("kernel_params", given or (0, 0, 0), 3).tolist()
    vectors = table("support_vectors", support_vectors, len(weights), -1, dtype=FLOAT64)
    x = cast(as_rows(x, vectors.shape[1]), FLOAT64)
    if kind == "LINEAR":
        return matmul(x, constant(vectors.T @ weights))
    products = matmul(x, constant(vectors.T.copy()))
    if kind == "RBF":
        squared = reduce("add", x * x, 1) + constant((vectors**2).sum(1)) - 2 * products
        kernels = exp(cast(maximum(squared, 0) * -gamma, FLOAT32))
    else:
        scaled = cast(products * gamma + offset, FLOAT32)
        kernels = apply("pow", scaled, degree) if kind == "POLY" else tanh(scaled)
    return matmul(cast(kernels, FLOAT64), constant(weights, FLOAT64))


@ml_op("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    if n_supports:
        weights = table("coefficients", coefficients, n_supports, 1)
        sums = _weighted_kernels(x, support_vectors, weights, kernel_type, kernel_params)
    else:
        sums = linear_scores(x, coefficients, (), 1)
    scores = cast(sums + (rho[0] if rho else 0), FLOAT32)
    return transformed(where(scores > 0, 1.0, -1.0) if one_class else scores, post_transform)


@ml_op("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """Each pair of classes has a margin, and votes. The scores are those, or probabilities."""
    labels = one_given("labels", strings=classlabels_strings, ints=classlabels_ints)
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        scores = linear_scores(x, coefficients, [rho[0]] * classes, classes)
        return classify(scores, labels, post_transform)
    if len(vectors_per_class) != classes:
        problem = f"it has vectors for {len(vectors_per_class)} classes, and {classes} labels."
        raise ModelError(problem, FIX_CONVERT)
    first, second = np.triu_indices(classes, 1)
    owner = np.repeat(np.arange(classes), vectors_per_class)[:, None]
    against = table("coefficients", coefficients, classes - 1, count).T
    weights = against[:, second - 1] * (owner == first) + against[:, first] * (owner == second)
    sums = _weighted_kernels(x, support_vectors, weights, kernel_type, kernel_params)
    margins = cast(sums + constant(table("rho", rho, len(first), dtype=FLOAT64)), FLOAT32)
    votes = reduce("add", _duels(cast(margins > 0, FLOAT32), classes), 2, keep=False)
    if prob_a:
        slope, shift = (
            constant(table("prob_a or prob_b", p, len(first))) for p in (prob_a, prob_b)
        )
        chances = clip(sigmoid(-(margins * slope + shift)), 1e-7, 1 - 1e-7)
        scores = _coupled(_duels(chances, classes), classes)
    else:
        scores = both_margins(margins) if classes == 2 else margins
    return label_of(arg_extreme("max", votes, 1), labels), transformed(scores, post_transform)


def _duels(first_wins: Tensor, classes: int) -> Tensor:
    """`[row, i, j]`: the chance that class i beats class j, from a column for each pair."""
    upper = np.triu(np.ones((classes, classes), FLOAT32), 1)
    pairs: Array = np.zeros((classes, classes), np.int64)
    pairs[upper > 0] = np.arange(classes * (classes - 1) // 2)
    chances = take(first_wins, constant(pairs + pairs.T), 1)
    return chances * constant(upper - upper.T) + constant(upper.T.copy())


def _coupled(duels: Tensor, classes: int) -> Tensor:
    """Class probabilities p, by Wu, Lin and Weng's second method: minimise p'Qp, with sum(p) = 1.

    Fitted models expect libsvm's answer, so each row stops as early as it would there.
    """
    losses = transpose(duels, (0, 2, 1))
    diagonal = reduce("add", losses * losses, 2, keep=False)
    own = constant(np.eye(classes, dtype=BOOL))
    q = where(own, unsqueeze(diagonal, 2), -losses * duels)

    def sweep(_: Symbol, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        p = states[1]
        slopes = reduce("add", q * unsqueeze(p, 1), 2, keep=False)
        moving = reduce("max", abs(slopes - reduce("add", p * slopes, 1)), 1) >= 0.005 / classes

        def improve(i: Symbol, current: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            p, slopes = current
            excess = reduce("add", p * slopes, 1) - narrow(slopes, 1, i, 1)
            step = where(moving, excess / narrow(diagonal, 1, i, 1), 0)
            p += where(select(own, 0, i), step, 0)
            return [p / (1 + step), (slopes + step * select(q, 1, i)) / (1 + step)], []

        return [reduce("max", moving), control.loop(classes, [p, slopes], improve)[0][0]], []

    start = [constant(True, BOOL), full(diagonal.shape, 1 / classes, FLOAT32)]
    return control.loop_while(max(100, classes), start, sweep)[0][1]
