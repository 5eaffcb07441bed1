"""Convolutions."""

from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import sigmoid
from onnxjit.ir.dims import Shape
from onnxjit.ir.dtypes import is_float, widened
from onnxjit.ir.elementwise import cast, full
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import known, require, static_int
from onnxjit.ir.views import as_size, concat, narrow, reindex, reshape, transpose, with_shape
from onnxjit.ir.windows import Window, convolve, per_axis, plan_windows, slide, spatial
from onnxjit.ops.arguments import one_of
from onnxjit.ops.registry import op

Ints = Sequence[int] | None

_FEW_FILTERS, _ENOUGH_COLUMNS = 4, 8
"""A matrix product has a column for each filter, and so few would leave most lanes idle."""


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
    if group == 1 and (unfolded := _taps_to_unfold(weights, windows)):
        return add_bias(_convolve_then_shift(x, weights, windows, unfolded), bias)
    return add_bias(convolve(x, weights, windows, group), bias)


def _taps_to_unfold(weights: Tensor, windows: Sequence[Window]) -> int:
    """How many of the last axes of a kernel with very few filters should count as filters too."""
    stored = known(weights)
    if stored is None or not is_float(weights.dtype) or not 0 < len(stored) <= _FEW_FILTERS:
        return 0
    # This form skips the padding, whose product with an infinite weight must be NaN.
    if stored.shape[1] < _ENOUGH_COLUMNS or not np.isfinite(stored).all():
        return 0
    count, columns = 0, len(stored)
    for window, size in zip(windows[::-1], stored.shape[::-1]):
        if window.stride != 1 or columns >= _ENOUGH_COLUMNS:
            break
        count, columns = count + 1, columns * size
    return count if columns > _FEW_FILTERS else 0


def _convolve_then_shift(
    x: Tensor, weights: Tensor, windows: Sequence[Window], count: int
) -> Tensor:
    """Each tap on the last `count` axes is a filter of its own. Their results are then lined up."""
    kept, rank = weights.rank - count, weights.rank
    filters, taps = weights.shape[0], weights.shape[kept:]
    kernel = transpose(weights, [*range(kept, rank), *range(kept)])
    kernel = reshape(kernel, [filters * dims.product(taps), *weights.shape[1:kept], *[1] * count])
    points = [Window(1, 1, 1, 0, 0, extent) for extent in x.shape[kept:]]
    parts = convolve(x, kernel, [*windows[:-count], *points], 1, widened(x.dtype))
    parts = reshape(parts, [x.shape[0], *taps, filters, *parts.shape[2:]])
    shifted = slide(parts, windows[-count:])
    shape = [x.shape[0], filters, *(window.count for window in windows), *taps]
    terms = reindex(shifted, shape, lambda n, *at: (n, *at[-count:], *at))
    return cast(reduce("add", terms, range(-count, 0), keep=False), x.dtype)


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
