"""Convolutions."""

from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import sigmoid
from onnxjit.ir.dims import Shape
from onnxjit.ir.dtypes import widened
from onnxjit.ir.elementwise import cast, full
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import require, static_int
from onnxjit.ir.views import as_size, concat, narrow, reshape, with_shape
from onnxjit.ir.windows import Window, convolve, per_axis, plan_windows, spatial
from onnxjit.ops.arguments import one_of
from onnxjit.ops.registry import op

Ints = Sequence[int] | None


def per_channel(values: Tensor, x: Tensor, what: str) -> Tensor:
    """A vector with a value for each channel, shaped to broadcast with `x`."""
    channels = values.size if isinstance(values.size, int) else x.shape[1]
    problem, fix = (
        f"{what} has shape {{}}, but there are {{}} channels.",
        "feed one value for each channel.",
    )
    require(dims.same(values.size, x.shape[1]), problem, values.shape, x.shape[1], fix=fix)
    return reshape(values, [channels, *[1] * (x.rank - 2)])


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + per_channel(cast(bias, x.dtype), x, "the bias")


def shaped_kernel(weights: Tensor, kernel_shape: Ints) -> tuple[Tensor, Shape]:
    """The weights, held to `kernel_shape` where that is given, and the size of their window."""
    if weights.rank < 3:
        problem = f"its weights have rank {weights.rank}, but need at least 3."
        raise ModelError(problem, "give the weights two channel axes, then the kernel's axes.")
    if kernel_shape:
        weights = with_shape(weights, [*weights.shape[:2], *kernel_shape], "the kernel")
    return weights, weights.shape[2:]


@op("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    weights, sizes = shaped_kernel(weights, kernel_shape)
    windows = plan_windows(spatial(x), sizes, strides, dilations, pads, auto_pad)
    return add_bias(convolve(x, weights, windows, group), bias)


@op("CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    past: Tensor | None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    one_of("activation", activation, ("none", "silu", "swish"))
    (batch, channels, length), (groups, _, size) = x.shape, weights.shape
    kept = as_size((size - 1) * dilation, "the length of the state")
    state = batch, channels, kept
    past = full(state, 0, x.dtype) if past is None else with_shape(past, state, "the past state")
    samples = concat([past, x], 2)
    windows = [Window(size, 1, per_axis([dilation], 1, "dilation")[0], 0, 0, length)]
    y = convolve(samples, weights, windows, static_int(groups, "the channels"), widened(x.dtype))
    y = add_bias(y, bias)
    y = y if activation == "none" else y * sigmoid(y)
    return cast(y, x.dtype), narrow(samples, 2, length, kept)
