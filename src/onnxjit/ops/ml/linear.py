"""Linear models."""

from collections.abc import Sequence

from onnxjit.ir.dtypes import FLOAT32
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import matmul
from onnxjit.ir.trace import constant
from onnxjit.ops.ml.common import as_float, as_rows, classify, ml_op, one_given, table, transformed


def linear_scores(
    x: Tensor, coefficients: Sequence[float], intercepts: Sequence[float], targets: int
) -> Tensor:
    x = as_float(x)
    weights = table("coefficients", coefficients, targets, -1, dtype=x.dtype)
    scores = matmul(as_rows(x, weights.shape[1]), constant(weights.T.copy()))
    if intercepts:
        scores += constant(table("intercepts", intercepts, targets, dtype=x.dtype))
    return scores


@ml_op("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    scores = linear_scores(x, coefficients, intercepts, targets)
    return cast(transformed(scores, post_transform), FLOAT32)


@ml_op("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """`multi_class` says how the model was fitted. What follows from it is in `post_transform`."""
    labels = one_given("labels", strings=classlabels_strings, ints=classlabels_ints)
    single = len(labels) == 2 and as_rows(x).shape[1] == len(coefficients)
    columns = len(intercepts) or (1 if single else len(labels))
    return classify(linear_scores(x, coefficients, intercepts, columns), labels, post_transform)
