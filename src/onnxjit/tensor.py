"""What a custom operator is written in: functions over symbolic tensors.

An operator made of these is compiled, and fuses with its neighbours as a built-in one does:

    @onnxjit.op("Swish", domain="example")
    def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
        return x * sigmoid(x * beta)

A tensor has NumPy's `dtype`, and a `shape` whose sizes are ints or run-time `Dim` expressions.
"""

from onnxjit.ir import dims
from onnxjit.ir.composites import gelu, log_softmax, relu, sigmoid, softmax
from onnxjit.ir.dims import Dim
from onnxjit.ir.elementwise import (
    apply,
    cast,
    clip,
    equal,
    erf,
    exp,
    floor,
    full,
    is_nan,
    log,
    maximum,
    minimum,
    sqrt,
    tanh,
    where,
)
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import checked_indices, gather, scatter, take, to_dims
from onnxjit.ir.reductions import arg_extreme, argsort, contract, matmul, mean, reduce, scan
from onnxjit.ir.trace import constant, require
from onnxjit.ir.views import (
    concat,
    expand,
    flip,
    move_axis,
    pad,
    positions,
    reshape,
    split,
    squeeze,
    stack,
    transpose,
    unsqueeze,
)

__all__ = [
    "Dim",
    "Tensor",
    "apply",
    "arg_extreme",
    "argsort",
    "cast",
    "checked_indices",
    "clip",
    "concat",
    "constant",
    "contract",
    "dims",
    "equal",
    "erf",
    "exp",
    "expand",
    "flip",
    "floor",
    "full",
    "gather",
    "gelu",
    "is_nan",
    "log",
    "log_softmax",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "move_axis",
    "pad",
    "positions",
    "reduce",
    "relu",
    "require",
    "reshape",
    "scan",
    "scatter",
    "sigmoid",
    "softmax",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "take",
    "tanh",
    "to_dims",
    "transpose",
    "unsqueeze",
    "where",
]
