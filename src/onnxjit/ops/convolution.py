"""Convolutions."""

from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dims import Shape
from onnxjit.ir.graph import Tensor
from onnxjit.ir.trace import require
from onnxjit.ir.views import reshape, with_shape
from onnxjit.ir.windows import convolve, plan_windows, spatial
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
    return x if bias is None else x + per_channel(bias, x, "the bias")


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
