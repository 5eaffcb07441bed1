"""Numeric preprocessing of features."""

import math
from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import FLOAT32, is_float
from onnxjit.ir.elementwise import cast, equal, is_nan, sqrt, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import checked_indices, take
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant
from onnxjit.ir.views import concat, pad, replaced, reshape, with_shape
from onnxjit.ops.ml.common import FIX_CONVERT, as_float, as_rows, check_choice, ml_op


def _per_feature(x: Tensor, values: Sequence[float]) -> tuple[Tensor, Tensor]:
    """`x`, and an attribute that has one value for all of its features, or one for each."""
    if len(values) == 1:
        return x, constant(values[0], x.dtype)
    return with_shape(x, replaced(x.shape, -1, len(values)), "its input"), constant(values, x.dtype)


@ml_op("Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (), scale: Sequence[float] = ()) -> Tensor:
    x, centre = _per_feature(as_float(x), offset or [0])
    x, factor = _per_feature(x, scale or [1])
    return cast((x - centre) * factor, FLOAT32)


@ml_op("Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    values = imputed_value_floats if is_float(x.dtype) else imputed_value_int64s
    marker = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    if not values:
        raise ModelError(f"it has no imputed values for {x.dtype.name}.", FIX_CONVERT)
    x, imputed = _per_feature(x, values)
    return where(is_nan(x) if math.isnan(marker) else equal(x, marker), imputed, x)


@ml_op("Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return cast(as_float(x) > threshold, x.dtype)


@ml_op("Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    x = as_float(x)
    if norm == "MAX":
        divisor = reduce("max", x, -1)
    else:
        divisor = reduce("add", abs(x), -1) if norm == "L1" else sqrt(reduce("add", x * x, -1))
    return cast(x / where(equal(divisor, 0), 1, divisor), FLOAT32)


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    places = checked_indices(reshape(indices, [indices.size]), x.shape[-1])
    return take(as_rows(x) if x.rank == 1 else x, places, -1)


@ml_op("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] = ()) -> Tensor:
    """Each input is cut, or padded with zeros, to its stated width."""
    parts = [as_rows(cast(x, FLOAT32)) for x in inputs]
    if inputdimensions:
        widths = zip(parts, inputdimensions, strict=True)
        parts = [pad(x, [(0, width - x.shape[1])]) for x, width in widths]
    return concat(parts, 1)
