"""What the classic models share: feature rows, labels, and turning scores into outputs."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import composites, dims
from onnxjit.ir.dtypes import FLOAT32, FLOAT64, INT64, OBJECT, Array, DType
from onnxjit.ir.elementwise import cast, equal, erf, exp, log, sqrt, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import take
from onnxjit.ir.reductions import arg_extreme
from onnxjit.ir.trace import constant, require
from onnxjit.ir.views import concat, reshape, squeeze, with_shape
from onnxjit.ops.registry import op

ml_op = partial(op, domain="ai.onnx.ml")

FIX_CONVERT = "convert the model to ONNX again."
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ModelError(f"{name} is {value!r}.", f"use one of {list(choices)}.")


def one_given(
    what: str,
    *,
    strings: Sequence[str] = (),
    ints: Sequence[int] = (),
    floats: Sequence[float] = (),
    tensor: Array | None = None,
) -> Array:
    """A list that comes as one of several attributes, by its type."""
    lists = [(strings, OBJECT), (ints, INT64), (floats, FLOAT32)]
    given = [np.array(values, dtype) for values, dtype in lists if values]
    given += [] if tensor is None else [tensor.ravel()]
    if len(given) != 1:
        raise ModelError(f"it has {len(given)} lists of {what}, not one.", FIX_CONVERT)
    return given[0]


def table(what: str, values: Sequence[float], *shape: int, dtype: DType = FLOAT32) -> Array:
    """A list attribute as an array. One size may be -1."""
    try:
        return np.array(values, dtype).reshape(shape)
    except ValueError:
        problem = f"{what} has {len(values)} values, which do not make shape {list(shape)}."
        raise ModelError(problem, FIX_CONVERT) from None


def as_rows(x: Tensor, features: int | None = None) -> Tensor:
    """`x` as a matrix, of which a vector is one row."""
    x = reshape(x, [1, x.size] if x.rank < 2 else [x.shape[0], dims.product(x.shape[1:])])
    if features is None:
        return x
    problem = f"its input has {{}} features, but the model was fitted on {features}."
    require(dims.same(x.shape[1], features), problem, x.shape[1], fix="feed those features.")
    return with_shape(x, [x.shape[0], features], "its input")


def as_float(x: Tensor) -> Tensor:
    return x if x.dtype == FLOAT64 else cast(x, FLOAT32)


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    check_choice("post_transform", post_transform, TRANSFORMS)
    match post_transform:
        case "SOFTMAX":
            return composites.softmax(scores, -1)
        case "LOGISTIC":
            return composites.sigmoid(scores)
        case "SOFTMAX_ZERO":
            absent = abs(scores) <= 1e-7
            return where(absent, 0, composites.softmax(where(absent, -np.inf, scores), -1))
        case "PROBIT":
            return cast(_probit(cast(scores, FLOAT64)), scores.dtype)
    return scores


def _probit(chance: Tensor) -> Tensor:
    """The normal distribution's quantile: Winitzki's inverse of erf, refined by Newton's method."""
    target, gap = 2 * chance - 1, log(4 * chance * (1 - chance))
    middle = 2 / (math.pi * 0.147) + gap / 2
    size = sqrt(sqrt(middle * middle - gap / 0.147) - middle)
    root = where(target < 0, -size, size)
    for _ in range(2):
        root -= (erf(root) - target) * exp(root * root) * (math.sqrt(math.pi) / 2)
    return where(equal(gap, -np.inf), target * np.inf, root * math.sqrt(2))


def label_of(chosen: Tensor, labels: Array) -> Tensor:
    """The label that each entry of a column picks."""
    return take(constant(labels), cast(squeeze(chosen, 1), INT64))


def classify(scores: Tensor, labels: Array, post_transform: str) -> tuple[Tensor, Tensor]:
    """The label with the highest score, and the transformed scores.

    One column for two labels is the margin of the second.
    """
    columns: Any = scores.shape[1]
    if (columns, len(labels)) == (1, 2):
        chosen, scores = scores > 0, both_margins(scores)
    elif columns == len(labels):
        chosen = arg_extreme("max", scores, 1)
    else:
        raise ModelError(f"it has {columns} scores for {len(labels)} labels.", FIX_CONVERT)
    return label_of(chosen, labels), cast(transformed(scores, post_transform), FLOAT32)


def both_margins(margin: Tensor) -> Tensor:
    return margin * constant([-1, 1], margin.dtype)


def both_chances(chance: Tensor) -> Tensor:
    return concat([1 - chance, chance], 1)
