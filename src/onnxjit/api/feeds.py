"""Checks what the user feeds against the model's inputs, and converts it where that is safe."""

import math
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np

from onnxjit.errors import InputError
from onnxjit.ir.dtypes import OBJECT, Array, DType, box, is_float, is_integer, is_narrow
from onnxjit.loader.interface import Interface, element_type, is_binding
from onnxjit.loader.model import ValueInfo

_FIX_TYPE = "convert it yourself, as with x.astype(np.{}), if that is what you mean."


def prepare(model: Interface, feeds: Mapping[str, Any]) -> dict[str, Array]:
    """Dense arrays of the declared types, in the model's order. Sequences and maps are boxed."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"the feeds are a {type(feeds).__name__}.", "pass a dict by input name.")
    fed = [(info, feeds.get(info.name)) for info in model.inputs]
    if len(fed) != len(feeds) or any(value is None for _, value in fed):
        _check_names(model, feeds)
    return {info.name: _convert(info.content, value) for info, value in fed if value is not None}


def _check_names(model: Interface, feeds: Mapping[str, Any]) -> None:
    declared = {info.name: info for info in model.inputs}
    required = [info.name for info in model.inputs if is_required(model, info)]
    for name in feeds:
        if name not in declared:
            raise InputError(f"the model has no input {name!r}.", suggest(name, required))
    if missing := [name for name in required if feeds.get(name) is None]:
        wanted = ", ".join(f"{name!r} as {describe(declared[name])}" for name in missing)
        raise InputError(f"required inputs are missing: {missing}.", f"feed {wanted}.")


def is_required(model: Interface, info: ValueInfo) -> bool:
    return info.kind != "optional" and info.name not in model.defaults


def suggest(name: object, known: list[str]) -> str:
    if close := get_close_matches(str(name), known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"use one of {known[:20]}{' and so on' * (len(known) > 20)}."


def describe(info: ValueInfo) -> str:
    if info.kind != "tensor" or info.dtype is None:
        return info.type
    sizes = ["..."] if info.shape is None else ["?" if n is None else str(n) for n in info.shape]
    return f"{'string' if info.dtype == OBJECT else info.dtype.name}[{', '.join(sizes)}]"


def _convert(info: ValueInfo, value: Any) -> Array:
    if info.element is None:
        return _shaped(info, _typed(info.name, value, element_type(info)))
    dtype = element_type(info.element)
    if info.kind == "sequence" and isinstance(value, list | tuple):
        return box([_typed(info.name, item, dtype) for item in value])
    # onnxruntime also takes a map in a list of one.
    single = value[0] if isinstance(value, list) and len(value) == 1 else value
    if info.kind == "map" and isinstance(single, Mapping):
        return box(dict(single))
    problem = f"input {info.name!r} is a {type(value).__name__}, but the model takes {info.type}."
    raise InputError(problem, f"feed a {'dict' if info.kind == 'map' else 'list of arrays'}.")


def _typed(name: str, value: Any, dtype: DType) -> Array:
    try:
        # NumPy's own string types would turn numbers into text, and drop trailing NULs.
        array = np.asarray(value, OBJECT) if dtype == OBJECT else view(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        problem = f"input {name!r} is not an array ({error})."
        raise InputError(problem, "feed an array, or lists of equal lengths.") from error
    if dtype == OBJECT:
        return _strings(name, array)
    if array.dtype != dtype and array.size:
        whole = is_integer(array.dtype)
        numeric = (is_float(dtype) and (whole or is_float(array.dtype))) or (
            is_integer(dtype) and whole
        )
        if not numeric:
            problem = f"input {name!r} is {array.dtype.name}, but the model takes {dtype.name}."
            raise InputError(problem, _FIX_TYPE.format(dtype.name))
        if is_integer(dtype):
            limits = _integer_limits(dtype)
            low, high = int(array.min()), int(array.max())
            if low < limits.min or high > limits.max:
                spread = f"values from {low} to {high}, which do not fit {dtype.name}"
                raise InputError(f"input {name!r} has {spread}.", _FIX_TYPE.format(dtype.name))
    # Generated code knows a type by the identity of its object, which the view makes sure of.
    array = np.asarray(array, dtype, order="C").view(dtype)
    return array if array.flags.aligned else array.copy()


def view(value: Any, copy: bool | None = None) -> Array:
    """Shares the memory of any array, buffer or DLPack object."""
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(memoryview(value) if type(value) is bytes else value, copy=copy)


def _integer_limits(dtype: DType) -> Any:
    if not is_narrow(dtype):
        return np.iinfo(dtype)
    import ml_dtypes

    iinfo: Any = ml_dtypes.iinfo
    return iinfo(dtype)


def _strings(name: str, array: Array) -> Array:
    items = array.ravel().tolist()
    if set(map(type, items)) <= {str}:
        return array
    try:
        items = [x.decode() if isinstance(x, bytes) else x for x in items]
    except UnicodeDecodeError as error:
        problem = f"input {name!r} holds bytes that are not UTF-8 ({error})."
        raise InputError(problem, "decode them to str.") from error
    if not all(isinstance(item, str) for item in items):
        problem = f"input {name!r} holds values that are not strings."
        raise InputError(problem, "convert them with str().")
    return np.array(items, OBJECT).reshape(array.shape)


def _shaped(info: ValueInfo, array: Array) -> Array:
    if info.shape is None:
        return array
    if array.ndim == 1:
        fixed = [size for size in info.shape if isinstance(size, int)]
        if len(fixed) == len(info.shape) and array.size == math.prod(fixed):
            return array.reshape(fixed)

    def wrong(how: str, hint: str = "") -> InputError:
        problem = f"input {info.name!r} has shape {list(array.shape)}{how}."
        return InputError(problem, f"feed {describe(info)}.{hint}")

    if array.ndim != len(info.shape):
        hint = " If the batch axis is what it lacks, x[None] adds one."
        how = f" of rank {array.ndim}, but the model takes rank {len(info.shape)}"
        raise wrong(how, hint * (array.ndim == len(info.shape) - 1))
    for axis, (size, actual) in enumerate(zip(info.shape, array.shape)):
        if size != actual and isinstance(size, int):
            raise wrong(f", but static dim {axis} must be {size}, not {actual}")
    return array


def named_sizes(
    model: Interface, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, int], InputError | None]:
    """The size of each named dimension, and the error to raise if a name has two sizes."""
    first: dict[str, tuple[int, str]] = {}
    conflict = None
    for info in model.inputs:
        for name, size in zip(info.content.shape or (), shapes.get(info.name, ())):
            if not is_binding(name):
                continue
            earlier, source = first.setdefault(str(name), (size, info.name))
            if size != earlier and conflict is None:
                problem = (
                    f"dimension {name!r} is inconsistent: {earlier} in input {source!r}, "
                    f"but {size} in input {info.name!r}."
                )
                fix = (
                    "give them one size or, if the name means nothing, load with check_dims=False."
                )
                conflict = InputError(problem, fix)
    return {name: size for name, (size, _) in first.items()}, conflict
