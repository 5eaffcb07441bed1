"""Operators that users write in NumPy."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from onnxjit.errors import ModelError
from onnxjit.ir.control import host
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import OBJECT, Array, DType
from onnxjit.ir.graph import Tensor
from onnxjit.ops.registry import Function, op

ResultType = tuple[DTypeLike, Sequence[Dim | None]]
"""An element type and a shape, in which None is a size that only the function can tell."""


def host_op(
    name: str,
    *,
    domain: str = "",
    since: int = 1,
    results: Callable[..., ResultType | list[ResultType]],
) -> Callable[[Function], Function]:
    """Registers a function over NumPy arrays, which is called in every run.

    Its positional parameters are the node's inputs, with None for one that is left out, and its
    keyword-only ones are the attributes. It returns an array, or a tuple of them. Its arguments are
    read-only, and valid only during the call.

    `results` takes the inputs as symbolic tensors, and those attributes that it names. It returns
    `(dtype, shape)`, or a list of these.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        keywords = (p for p in signature.parameters.values() if p.kind == p.KEYWORD_ONLY)
        defaults = {keyword.name: keyword.default for keyword in keywords}

        def operator(*inputs: object, **attributes: Any) -> tuple[Tensor, ...]:
            def call(*arrays: Array) -> Any:
                given = iter(arrays)
                return function(*(x if x is None else next(given) for x in inputs), **attributes)

            tensors = [x for x in inputs if isinstance(x, Tensor)]
            if len(tensors) + inputs.count(None) < len(inputs):
                raise ModelError("an input is not a tensor.", "pass tensors to NumPy operators.")
            declared = results(*inputs, **_taken_by(results, defaults | attributes))
            types = declared if isinstance(declared, list) else [declared]
            return host(call, tensors, *((_element_type(kind), shape) for kind, shape in types))

        operator.__signature__ = signature  # type: ignore[attr-defined]
        operator.__annotations__ = {}
        op(name, domain=domain, since=since, host=True)(operator)
        return function

    return register


def _taken_by(function: Callable[..., Any], attributes: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(p.kind == p.VAR_KEYWORD for p in parameters.values()):
        return attributes
    return {name: value for name, value in attributes.items() if name in parameters}


def _element_type(given: DTypeLike) -> DType:
    dtype = np.dtype(given)
    return OBJECT if dtype.kind in "SU" else dtype
