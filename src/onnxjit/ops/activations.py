"""Activation functions."""

from onnxjit.ir import composites, dims
from onnxjit.ir.composites import widen
from onnxjit.ir.elementwise import apply, cast, clip, equal, exp, maximum, tanh, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import arg_extreme
from onnxjit.ir.views import expand, positions, reshape, wrap_axis
from onnxjit.ops.arguments import one_of
from onnxjit.ops.registry import op


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return composites.relu(x)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@op("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * expand(slope, x.shape), x)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(widen(x) > alpha, x, 0)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, cast(apply("expm1", widen(x)) * alpha, x.dtype), x)


@op("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return cast(elu(widen(x), alpha=alpha) * gamma, x.dtype)


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, cast(apply("expm1", widen(x) / alpha) * alpha, x.dtype), x)


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return composites.sigmoid(x)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return cast(clip(widen(x) * alpha + beta, 0, 1), x.dtype)


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    wide = widen(x)
    return cast(wide * sigmoid(wide if alpha == 1 else wide * alpha), x.dtype)


@op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    wide = widen(x)
    return cast(wide * hard_sigmoid(wide, alpha=1 / 6), x.dtype)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, in a form that does not overflow."""
    wide = widen(x)
    return cast(maximum(wide, 0) + apply("log1p", exp(-abs(wide))), x.dtype)


@op("Softsign")
def softsign(x: Tensor) -> Tensor:
    wide = widen(x)
    return cast(wide / (1 + abs(wide)), x.dtype)


@op("Mish")
def mish(x: Tensor) -> Tensor:
    wide = widen(x)
    return cast(wide * tanh(softplus(wide)), x.dtype)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, ("none", "tanh"))
    return composites.gelu(x) if approximate == "none" else composites.gelu_tanh(x)


def _softmax_axes(x: Tensor, axis: int | None, opset: int) -> range:
    """Before opset 13, everything from `axis` on counts as one axis."""
    first = wrap_axis((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
    return range(first, first + 1 if opset >= 13 else x.rank)


@op("Softmax")
def softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return composites.softmax(x, _softmax_axes(x, axis, opset))


@op("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    return composites.log_softmax(x, _softmax_axes(x, axis, opset))


@op("Hardmax")
def hardmax(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
    axes = _softmax_axes(x, axis, opset)
    first, stop = axes.start, axes.stop
    rows = reshape(x, [*x.shape[:first], dims.product(x.shape[first:stop]), *x.shape[stop:]])
    hot = equal(arg_extreme("max", rows, first), positions(rows.shape, first))
    return reshape(cast(hot, x.dtype), x.shape)
