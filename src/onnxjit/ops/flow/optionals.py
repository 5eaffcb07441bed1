"""Optionals. Whether one is empty is known in each variant of a model, so they cost nothing."""

from onnxjit.errors import RunError
from onnxjit.ir.dtypes import BOOL
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import constant
from onnxjit.ops.registry import op
from onnxjit.ops.values import Value


@op("Optional")
def optional(content: Value, *, type: object = None) -> Value:
    """`type` is what an empty one would hold, which nothing can ask for."""
    return content


@op("OptionalHasElement")
def has_element(content: Value) -> Tensor:
    return constant(content is not None, BOOL)


@op("OptionalGetElement")
def get_element(content: Value) -> Value:
    if content is None:
        raise RunError("the optional is empty.", "feed it, or test it with OptionalHasElement.")
    return content
