"""Values as JSON. Decoding can make only the plain data that is listed here, and runs no code.

Whatever JSON lacks becomes an object with one member, whose name is the tag.
"""

import json
import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from onnxjit import errors
from onnxjit.ir import dims, hosts, texts
from onnxjit.ir import primitives as p
from onnxjit.ir.dtypes import OBJECT, Array, dtype_named
from onnxjit.loader import interface, model
from onnxjit.native.target import Target
from onnxjit.runtime import image

Closures = Sequence[Callable[..., Any]]
"""The functions of a variant's host steps. One that is not plain data is stored as its position."""

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(p.Check, p.Guard, model.Metadata, model.ValueInfo, Target, dict, np.ndarray),
        *(x for module in (errors, hosts, image, interface, texts) for x in vars(module).values()),
    )
    if isinstance(kind, type)
}


class Unstorable(Exception):
    """The value holds something that has no stored form."""


def encode(value: object, closures: Closures = ()) -> bytes:
    positions = {id(function): position for position, function in enumerate(closures)}
    numbers: dict[dims.Expr, int] = {}

    def each(values: Iterable[object]) -> list[object]:
        return [plain(x) for x in values]

    def expression(x: dims.Expr) -> object:
        if x in numbers:
            return {"dim": numbers[x]}
        if isinstance(x, dims.Symbol):
            form = {"symbol": each((x.text, x.low, x.high, x.extent))}
        elif isinstance(x, dims.Call):
            form = {"call": each((x.function, x.args, x.low, x.high))}
        else:
            form = {"polynomial": each([x.terms])}
        numbers[x] = len(numbers)
        return form

    def plain(x: Any) -> object:
        match x:
            case None | int() | float() | str():
                return x
            case dims.Expr():
                return expression(x)
            case list():
                return each(x)
            case tuple():
                return {"tuple": each(x)}
            case frozenset():
                return {"frozenset": each(sorted(x))}
            case dict():
                return {"pairs": [each(pair) for pair in x.items()]}
            case bytes():
                return {"bytes": b2a_base64(x, newline=False).decode()}
            case re.Pattern():
                return {"pattern": x.pattern}
            case np.dtype():
                return {"dtype": x.name}
            case np.generic():
                return plain(x.item())
            case np.ndarray():
                data = x.ravel().tolist() if x.dtype == OBJECT else x.tobytes()
                return {"array": each((data, x.dtype, x.shape))}
        if isinstance(x, type) and x in _CLASSES.values():
            return {"class": x.__name__}
        if is_dataclass(x) and _CLASSES.get(name := type(x).__name__) is type(x):
            return {name: each(getattr(x, field.name) for field in fields(x))}
        if id(x) in positions:
            return {"closure": positions[id(x)]}
        raise Unstorable(x)

    return json.dumps(plain(value), separators=(",", ":")).encode()


def decode(data: bytes, closures: Callable[[], Closures] = tuple) -> Any:
    """`closures` is called only if the value holds any."""
    expressions: list[dims.Dim] = []

    def revive(tagged: dict[str, Any]) -> object:
        ((tag, content),) = tagged.items()
        if tag in _BUILDERS:
            return _BUILDERS[tag](content)
        if tag in _EXPRESSIONS:
            expressions.append(_EXPRESSIONS[tag](*content))
            return expressions[-1]
        if tag == "dim":
            return expressions[content]
        return closures()[content] if tag == "closure" else _CLASSES[tag](*content)

    return json.loads(data, object_hook=revive)


def _array(parts: list[Any]) -> Array:
    data, dtype, shape = parts
    flat = np.fromiter(data, OBJECT) if dtype == OBJECT else np.frombuffer(data, dtype)
    return flat.reshape(shape)


_BUILDERS: dict[str, Callable[[Any], object]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "pairs": dict,
    "bytes": a2b_base64,
    "pattern": re.compile,
    "dtype": dtype_named,
    "array": _array,
    "class": _CLASSES.__getitem__,
}
_EXPRESSIONS: dict[str, Callable[..., dims.Dim]] = {
    "symbol": dims.Symbol,
    "call": dims.Call,
    "polynomial": dims.polynomial,
}
