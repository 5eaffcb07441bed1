"""JSON as a model's inputs. It has one kind of number, and spells every key as a string."""

import json
from typing import Any

import numpy as np

from onnxjit.errors import InputError
from onnxjit.ir.dtypes import BOOL, OBJECT, DType, is_float, is_integer
from onnxjit.loader.interface import element_type
from onnxjit.loader.model import ValueInfo


def parse_json(text: str | bytes) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise ValueError(f"the key {key!r} is there twice")
            members[key] = value
        return members

    return json.loads(text, object_pairs_hook=without_repeats)


def as_declared(info: ValueInfo, value: Any) -> Any:
    """Checks each element, since NumPy would take `true` among numbers for 1."""
    if value is None or isinstance(value, np.ndarray):
        return value
    dtype = element_type(info.element or info)

    def convert(x: Any, place: tuple[object, ...]) -> Any:
        if isinstance(x, list):
            return [convert(item, (*place, i)) for i, item in enumerate(x)]
        if isinstance(x, dict) and info.kind == "map":
            return {_key(info, key): convert(item, (*place, key)) for key, item in x.items()}
        if (element := _element(x, dtype)) is None:
            wanted = "string" if dtype == OBJECT else dtype.name
            problem = f"input {info.name!r} has {json.dumps(x)[:40]} at {list(place)}."
            raise InputError(problem, f"write a value of type {wanted} there.")
        return element

    return convert(value, ())


def _element(x: Any, dtype: DType) -> Any:
    if dtype in (OBJECT, BOOL):
        return x if type(x) is (str if dtype == OBJECT else bool) else None
    if is_float(dtype):
        # These strings are what `to_json` writes.
        return float(x) if x in ("nan", "inf", "-inf") else x if type(x) in (int, float) else None
    if type(x) is float and x.is_integer() and abs(x) < 2**53:
        return int(x)
    return x if type(x) is int else None


def _key(info: ValueInfo, key: str) -> int | str:
    try:
        return int(key) if is_integer(element_type(info)) else key
    except ValueError as error:
        problem = f"input {info.name!r} is {info.type}, but has the key {key!r}."
        raise InputError(problem, "use whole numbers as keys.") from error
