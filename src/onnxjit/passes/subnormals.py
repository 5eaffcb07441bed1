"""Zeroes the weights of channels that died in training, which weight decay leaves subnormal.

Intel's processors take over a hundred cycles to multiply by such a number. Only a layer whose
other weights are at least 2**100 times as large is changed.
"""

import numpy as np

from onnxjit.ir import primitives as p
from onnxjit.ir.dtypes import FLOAT32
from onnxjit.ir.graph import Node, Tensor
from onnxjit.ir.trace import constant, emit
from onnxjit.passes.algebra import stored

_SMALLEST_NORMAL = 2.0**-126
_ORDINARY = 2.0**-26
_FEWEST_WEIGHTS = 64
_SAMPLES = 4001


def drop_dead_weights(node: Node) -> Tensor | None:
    """In a contraction, or in the bias that is added to one."""
    is_bias = node.primitive == p.Map("add") and any(map(_is_contracted, node.inputs))
    if not is_bias and not isinstance(node.primitive, p.Contract):
        return None
    operands = tuple(map(_without_subnormals, node.inputs))
    if all(new is old for new, old in zip(operands, node.inputs)):
        return None
    return emit(node.primitive, operands, *node.outputs[0].type)


def _is_contracted(x: Tensor) -> bool:
    while isinstance(x.node.primitive, p.Reshape | p.Reindex):
        x = x.node.inputs[0]
    return isinstance(x.node.primitive, p.Contract)


def _without_subnormals(x: Tensor) -> Tensor:
    weights = stored(x)
    if weights is None or x.dtype != FLOAT32 or weights.size < _FEWEST_WEIGHTS:
        return x
    # Too few to show in a sample are too few to cost time.
    sample = np.abs(weights.flat[:: weights.size // _SAMPLES | 1])
    if not ((sample > 0) & (sample < _SMALLEST_NORMAL)).any() or not sample.max() >= _ORDINARY:
        return x
    return constant(np.where(np.abs(weights) < _SMALLEST_NORMAL, np.float32(0), weights))
