"""Between tensors and maps, which are Python dicts."""

from collections.abc import Sequence

import numpy as np

from onnxjit.errors import InputError
from onnxjit.ir.control import host
from onnxjit.ir.dtypes import FLOAT32, INT64, OBJECT, Array
from onnxjit.ir.graph import Tensor
from onnxjit.ir.hosts import ZipRows
from onnxjit.ops.casting import convert
from onnxjit.ops.ml.common import as_rows, check_choice, ml_op, one_given
from onnxjit.ops.values import Boxed

_CAST_TYPES = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": OBJECT}


@ml_op("ZipMap", host=True)
def zip_map(
    x: Tensor, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Boxed:
    labels = one_given("labels", strings=classlabels_strings, ints=classlabels_int64s).tolist()
    (handle,) = host(ZipRows(labels), [as_rows(x, len(labels))], (OBJECT, ()))
    return Boxed(handle, x.dtype, None)


def _row(values: Sequence[object], like: Boxed) -> Array:
    try:
        return np.array(values, like.dtype).reshape(1, len(values))
    except (TypeError, ValueError, OverflowError) as error:
        problem = f"the map's values are not {like.dtype.name} ({error})."
        raise InputError(problem, "feed a dict with one value of that type for each key.") from None


@ml_op("DictVectorizer", host=True)
def dict_vectorizer(
    x: Boxed, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Tensor:
    keys = one_given("keys", strings=string_vocabulary, ints=int64_vocabulary).tolist()
    absent = "" if x.dtype == OBJECT else 0

    def vectorize(handle: Array) -> Array:
        mapping = handle.item()
        return _row([mapping.get(key, absent) for key in keys], x)

    return host(vectorize, [x.handle], (x.dtype, (1, len(keys))))[0]


@ml_op("CastMap", host=True)
def cast_map(
    x: Boxed, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Tensor:
    check_choice("cast_to", cast_to, _CAST_TYPES)
    check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    dense, absent = map_form == "DENSE", "0" if x.dtype == OBJECT else 0

    def in_key_order(handle: Array) -> Array:
        mapping = handle.item()
        keys = sorted(mapping) if dense else range(max_map)
        return _row([mapping.get(key, absent) for key in keys], x)

    (values,) = host(in_key_order, [x.handle], (x.dtype, (1, None if dense else max_map)))
    return convert(values, _CAST_TYPES[cast_to])
