"""Operators that sample an image at coordinates which come from data."""

from functools import reduce

from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT64
from onnxjit.ir.elementwise import apply, cast, clip, floor, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import gather, to_dims
from onnxjit.ir.trace import assume, require
from onnxjit.ir.views import (
    as_size,
    move_axis,
    pad,
    positions,
    reshape,
    select,
    stack,
    unsqueeze,
    with_shape,
)
from onnxjit.ir.windows import convolve, plan_windows, spatial
from onnxjit.ops.arguments import one_of
from onnxjit.ops.convolution import Ints, add_bias, shaped_kernel
from onnxjit.ops.interpolation import (
    as_index,
    blend,
    blending_type,
    cubic_taps,
    from_blend,
    lies_inside,
    linear_taps,
    with_channels_last,
    zero_outside,
)
from onnxjit.ops.padding import blank
from onnxjit.ops.registry import op


def _mirrored(coordinate: Tensor, extent: Dim, align_corners: int) -> Tensor:
    """Reflected into the image, whose edges lie on its outer elements or half an element beyond."""
    edge, width = (0.0, dims.larger(extent - 1, 1)) if align_corners else (-0.5, extent)
    distance = abs(coordinate - edge)
    phase = distance - floor(distance / (2 * width)) * (2 * width)
    return where(phase > width, -phase + 2 * width, phase) + edge


@op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")
    one_of("mode", mode, ("linear", "nearest", "cubic"))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    extents = spatial(x)
    counts = grid.shape[1 : x.rank - 1]
    grid = widen(with_shape(grid, [x.shape[0], *counts, len(extents)], "the grid"))
    if mode != "nearest" and blending_type(x.dtype) == FLOAT64:
        grid = cast(grid, FLOAT64)
    coordinates = []
    for axis, extent in enumerate(extents):
        unit = unsqueeze(select(grid, -1, len(extents) - 1 - axis), 1) + 1
        coordinate = unit * 0.5 * (extent - 1) if align_corners else (unit * extent - 1) * 0.5
        if padding_mode == "reflection":
            coordinate = _mirrored(coordinate, extent, align_corners)
        if padding_mode != "zeros" and mode != "cubic":
            coordinate = clip(coordinate, 0, extent - 1)
        coordinates.append(coordinate)
    if padding_mode == "zeros" and not assume(dims.product(dims.below(0, n) for n in extents)):
        # Even a sample that is masked is read, so an empty image needs something to read.
        x = pad(x, [(0, 0), (0, 0), *[(0, 1)] * len(extents)], blank(x.dtype))
    leading = [positions(x.shape, axis) for axis in (0, 1)]
    if mode == "nearest":
        places = [apply("round", coordinate) for coordinate in coordinates]
        y = gather(x, [*leading, *map(as_index, places, extents)])
        if padding_mode != "zeros":
            return y
        return where(reduce(Tensor.__and__, map(lies_inside, places, extents)), y, blank(x.dtype))
    axes = list(map(cubic_taps if mode == "cubic" else linear_taps, coordinates))
    if padding_mode == "zeros":
        axes = list(map(zero_outside, axes, extents))
    elif padding_mode == "reflection" and mode == "cubic":
        axes = [
            [tap._replace(place=_mirrored(tap.place, extent, align_corners)) for tap in taps]
            for taps, extent in zip(axes, extents)
        ]
    return from_blend(blend(x, leading, axes), x.dtype)


@op("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *extents = (as_size(n, "a size") for n in to_dims(size))
    rank, dtype = len(extents), theta.dtype
    theta = with_shape(theta, [batch, rank, rank + 1], "theta")
    # The coordinates come last only at the end, so that the work runs along the image's lines.
    matrix = reshape(widen(theta), [batch, rank, *[1] * rank, rank + 1])
    grid = select(matrix, -1, rank)
    for axis, extent in enumerate(extents):
        steps = cast(positions(extents, axis), matrix.dtype) * 2
        unit = steps / dims.larger(extent - 1, 1) if align_corners else (steps + 1) / extent
        grid += select(matrix, -1, rank - 1 - axis) * (unit - 1)
    return stack([cast(select(grid, 1, axis), dtype) for axis in range(rank)], -1)


@op("DeformConv")
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    """Samples the input for every tap, which leaves a pointwise convolution over those samples."""
    weights, sizes = shaped_kernel(weights, kernel_shape)
    windows = plan_windows(spatial(x), sizes, strides, dilations, pads)
    (batch, channels, *extents), rank = x.shape, len(windows)
    fits = dims.divides(offset_group, channels)
    problem = f"its {{}} channels do not divide into {offset_group} offset groups."
    fix = "feed an input with the model's number of channels."
    require(fits, problem, channels, fix=fix)
    counts, area = [window.count for window in windows], dims.product(sizes)
    offsets = with_shape(offsets, [batch, offset_group * area * rank, *counts], "the offset")
    offsets = reshape(widen(offsets), [batch, offset_group, 1, *sizes, rank, *counts])
    shape = (batch, offset_group, channels // offset_group, *sizes, *counts)
    axes = []
    for axis, (window, extent) in enumerate(zip(windows, extents)):
        taps, stops = positions(shape, 3 + axis), positions(shape, 3 + rank + axis)
        regular = cast(
            stops * window.stride + taps * window.dilation - window.before, offsets.dtype
        )
        axes.append(zero_outside(linear_taps(regular + select(offsets, 3 + rank, axis)), extent))
    leading = [positions(shape, axis) for axis in range(3)]
    samples = blend(reshape(with_channels_last(x), [*shape[:3], *extents]), leading, axes)
    if mask is not None:
        mask = with_shape(mask, [batch, offset_group * area, *counts], "the mask")
        samples *= reshape(widen(mask), [batch, offset_group, 1, *sizes, *counts])
    # Within each group, the channels of one tap stay side by side, as they were read.
    filters, depth = weights.shape[:2]
    problem = f"its input has {{}} channels, but its weights are for {group} groups of {{}}."
    require(dims.same(channels, depth * group), problem, channels, depth, fix=fix)
    samples = reshape(cast(samples, x.dtype), [batch, group, depth, area, *counts])
    columns = reshape(move_axis(samples, 2, 3), [batch, group * area * depth, *counts])
    kernel = reshape(move_axis(weights, 1, -1), [filters, area * depth, *[1] * rank])
    return add_bias(convolve(columns, kernel, plan_windows(counts, [1] * rank), group), bias)
