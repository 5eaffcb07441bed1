"""Evaluates small tensors whose elements are dims, so that shape arithmetic leaves no nodes."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BOOL, INT32, INT64, OBJECT, Array
from onnxjit.ir.evaluate import compute
from onnxjit.ir.graph import Node, Tensor


def _quotient(a: Dim, b: Dim) -> Dim | None:
    if dims.bounds(b)[0] < 0 or b == 0:
        return None
    return dims.choose(dims.at_most(0, a), a // b, -(-a // b))


def _remainder(a: Dim, b: Dim) -> Dim | None:
    quotient = _quotient(a, b)
    return None if quotient is None else a - quotient * b


_ON_INTEGERS: dict[str, Callable[..., Dim | None]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _quotient,
    "rem": _remainder,
    "neg": lambda a: -a,
    "abs": lambda a: dims.larger(a, -a),
    "max": dims.larger,
    "min": dims.smaller,
    "where": dims.choose,
    "cast": lambda a: a,
}
_TO_BOOLEANS: dict[str, Callable[..., Dim | None]] = {
    "equal": dims.same,
    "less": dims.below,
    "less_equal": dims.at_most,
    "and": lambda a, b: a * b,
    "or": dims.either,
    "not": lambda a: 1 - a,
    "where": dims.choose,
    "cast": lambda a: 1 - dims.same(a, 0),
}


def elements(x: Tensor) -> Array | None:
    """The elements of `x` as an array of dims, if they are known."""
    source = x.node.primitive
    if isinstance(source, p.Sizes):
        return np.array(source.values, OBJECT).reshape(x.shape)  # type: ignore[arg-type]
    if isinstance(source, p.Constant) and x.dtype in (BOOL, INT32, INT64):
        return source.array.astype(INT64).astype(OBJECT)
    return None


def some_elements(x: Tensor, depth: int = 8) -> Array:
    """As `elements` for a small tensor, with None for each that depends on data.

    PyTorch's exporter shuffles a Pad's one computed amount together with all its zeros.
    """
    node = x.node
    if (values := elements(x)) is not None:
        return values
    moves = isinstance(node.primitive, p.Reshape | p.Reindex | p.Concat) and not node.symbols()
    if depth and moves and all(dims.at_most(y.size, x.size) == 1 for y in node.inputs):
        operands = [some_elements(y, depth - 1) for y in node.inputs]
        return compute(node.primitive, operands, (OBJECT, x.shape), {})
    return np.full(tuple(map(dims.typical, x.shape)), None, OBJECT)


def fold(node: Node) -> list[Dim] | None:
    """The elements of a node's result in row-major order, if they follow from known operands."""
    (result,) = node.outputs
    known = [elements(x) for x in node.inputs]
    inputs = [array for array in known if array is not None]
    if len(inputs) < len(known) or result.dtype not in (BOOL, INT32, INT64):
        return None
    table = _TO_BOOLEANS if result.dtype == BOOL else _ON_INTEGERS
    match primitive := node.primitive:
        case p.Map(function) if function in table:
            values = [table[function](*operands) for operands in np.broadcast(*inputs)]
            sure = [value for value in values if value is not None]
            return sure if len(sure) == len(values) else None
        case p.Reduce(combiner, axes) if combiner in table and inputs[0].size:
            last = np.moveaxis(inputs[0], axes, range(-len(axes), 0))
            rows = last.reshape(dims.typical(result.size), -1)
            return [reduce(table[combiner], row) for row in rows]
        case p.Gather() if all(isinstance(x.node.primitive, p.Constant) for x in node.inputs[1:]):
            inputs[1:] = [index.astype(INT64) for index in inputs[1:]]
        case p.Reshape() | p.Reindex() | p.Concat() if not node.symbols():
            pass
        case _:
            return None
    return list(compute(primitive, inputs, (OBJECT, result.shape), {}).ravel().tolist())
