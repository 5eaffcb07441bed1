"""Looking categories up."""

from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import FLOAT32, INT32, INT64, OBJECT, Array, is_float
from onnxjit.ir.elementwise import cast, equal, find, is_nan, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import holds, take
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, require
from onnxjit.ir.views import unsqueeze
from onnxjit.ops.ml.common import FIX_CONVERT, ml_op, one_given


def _check_kinds(x: Tensor, keys: Array) -> None:
    if (x.dtype == OBJECT) != (keys.dtype == OBJECT):
        kinds = ["strings" if dtype == OBJECT else dtype.name for dtype in (x.dtype, keys.dtype)]
        raise ModelError(f"its input is {kinds[0]}, but its keys are {kinds[1]}.", FIX_CONVERT)


def look_up(x: Tensor, keys: Array, values: Array, default: object) -> Tensor:
    """The value for each element of `x`. Of keys that repeat, the last counts."""
    _check_kinds(x, keys)
    if len(keys) != len(values):
        raise ModelError(f"it has {len(keys)} keys, but {len(values)} values.", FIX_CONVERT)
    if keys.dtype != OBJECT:
        return _search(x, keys, values, constant(default, values.dtype))
    choices = np.concatenate([np.array([default], values.dtype), values])
    return take(constant(choices), find(x, keys) + 1)


def _search(x: Tensor, keys: Array, values: Array, default: Tensor) -> Tensor:
    """A binary search with a fixed number of steps. NaN sorts last, and matches NaN."""
    x = cast(x, np.result_type(x.dtype, keys.dtype))
    ordered, from_end = np.unique(keys[::-1].astype(x.dtype), return_index=True)
    low, high = ordered[0].item(), ordered[-1].item()
    if x.dtype == INT64 and high - low < 4 * len(ordered) + 256:
        # Keys that lie close together need no search.
        numbers = np.full(high - low + 1, -1, INT32)
        numbers[ordered - low] = len(keys) - 1 - from_end
        number = take(constant(numbers), x - low)
        return where(
            (x >= low) & (x <= high) & (number >= 0), take(constant(values), number), default
        )
    sorted_keys, choices = constant(ordered), constant(values[::-1][from_end])
    place, width = constant(0, INT64), len(ordered)
    while width > 1:
        middle = place + width // 2
        place = where(take(sorted_keys, middle) <= x, middle, place)
        width -= width // 2
    found = where(equal(take(sorted_keys, place), x), take(choices, place), default)
    if is_float(x.dtype) and np.isnan(ordered[-1]):
        return where(is_nan(x), take(choices, constant(len(ordered) - 1, INT64)), found)
    return found


@ml_op("CategoryMapper")
def category_mapper(
    x: Tensor,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    strings, numbers = np.array(cats_strings, OBJECT), np.array(cats_int64s, INT64)
    if x.dtype == OBJECT:
        return look_up(x, strings, numbers, default_int64)
    return look_up(x, numbers, strings, default_string)


@ml_op("LabelEncoder")
def label_numberer(
    x: Tensor,
    *,
    classes_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    return category_mapper(
        x,
        cats_strings=classes_strings,
        cats_int64s=range(len(classes_strings)),
        default_int64=default_int64,
        default_string=default_string,
    )


@ml_op("LabelEncoder", since=2)
def label_encoder(
    x: Tensor,
    *,
    keys_strings: Sequence[str] = (),
    keys_int64s: Sequence[int] = (),
    keys_floats: Sequence[float] = (),
    keys_tensor: Array | None = None,
    values_strings: Sequence[str] = (),
    values_int64s: Sequence[int] = (),
    values_floats: Sequence[float] = (),
    values_tensor: Array | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: Array | None = None,
) -> Tensor:
    keys = one_given(
        "keys", strings=keys_strings, ints=keys_int64s, floats=keys_floats, tensor=keys_tensor
    )
    values = one_given(
        "values",
        strings=values_strings,
        ints=values_int64s,
        floats=values_floats,
        tensor=values_tensor,
    )
    usual = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return look_up(x, keys, values, usual if default_tensor is None else default_tensor.item())


@ml_op("OneHotEncoder")
def one_hot_encoder(
    x: Tensor, *, cats_strings: Sequence[str] = (), cats_int64s: Sequence[int] = (), zeros: int = 1
) -> Tensor:
    categories = one_given("categories", strings=cats_strings, ints=cats_int64s)
    _check_kinds(x, categories)
    hot = equal(unsqueeze(cast(x, categories.dtype), -1), constant(categories))
    if not zeros:
        fix = "feed only the categories that it was fitted on, or fit it to ignore unknown ones."
        require(holds(reduce("max", hot, -1)), "its input has an unknown category.", fix=fix)
    return cast(hot, FLOAT32)
