"""Activation functions."""

from onnxjit.errors import ModelError
from onnxjit.ir import composites
from onnxjit.ir.elementwise import where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.views import wrap_axis
from onnxjit.ops.registry import op


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return composites.relu(x)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ModelError(f"approximate is {approximate!r}.", "use 'none' or 'tanh'.")
    return composites.gelu(x) if approximate == "none" else composites.gelu_tanh(x)


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> range:
    """Before opset 13, everything from `axis` on counts as one axis."""
    first = wrap_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    return range(first, first + 1 if opset >= 13 else x.rank)


@op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return composites.softmax(x, _softmax_axes(x, axis, opset))
