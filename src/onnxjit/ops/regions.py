"""Pooling regions of interest, for object detectors."""

import functools
from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.control import loop
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import INT64
from onnxjit.ir.elementwise import apply, as_tensor, cast, clip, floor, maximum, minimum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import checked_indices, gather, holds, to_dim, to_dims
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, require
from onnxjit.ir.views import narrow, positions, replaced, reshape, select, squeeze, with_shape
from onnxjit.ir.windows import per_axis
from onnxjit.ops.arguments import one_of
from onnxjit.ops.interpolation import blend, linear_taps, weighted_corners, with_channels_last
from onnxjit.ops.registry import op

_FARTHEST = 2.0**24
"""Beyond this, float32 cannot name every pixel."""


def _column(rows: Tensor, column: int) -> Tensor:
    """One value for each region, to broadcast with `[regions, channels, *bins, *samples]`."""
    return reshape(select(rows, 1, column), [rows.shape[0], 1, 1, 1, 1, 1])


def _check_images(x: Tensor) -> None:
    if x.rank != 4:
        problem = f"its input has rank {x.rank}, but needs rank 4."
        raise ModelError(problem, "feed an input shaped [batch, channels, height, width].")


def _check_boxes(boxes: Tensor) -> None:
    problem = "a region of interest is not finite, or is millions of pixels away."
    require(holds(abs(boxes) < _FARTHEST), problem, fix="clip the boxes to the image.")


def _align(
    x: Tensor,
    images: Tensor,
    starts: Tensor,
    sizes: Tensor,
    bins: Sequence[int],
    samples: Sequence[Dim],
    mode: str,
) -> Tensor:
    """Pools a grid of `samples` in each bin. `starts` and `sizes` have a row of x, y for each."""
    shape = (starts.shape[0], x.shape[1], *bins, *samples)
    axes = []
    for axis, extent in enumerate(x.shape[2:]):
        cell, sample = (cast(positions(shape, a + axis), starts.dtype) for a in (2, 4))
        width = _column(sizes, 1 - axis) / bins[axis]
        place = _column(starts, 1 - axis) + cell * width + (sample + 0.5) * width / samples[axis]
        # A sample up to one pixel outside the image reads its edge.
        near = (place >= -1) & (place <= extent)
        axes.append([t._replace(inside=near) for t in linear_taps(clip(place, 0, extent - 1))])
    leading = [reshape(images, [shape[0], 1, 1, 1, 1, 1]), positions(shape, 1)]
    count = dims.product(samples)
    if mode == "avg":
        return reduce("add", blend(x, leading, axes), [4, 5], keep=False) / dims.larger(count, 1)
    # ONNX takes the largest weighted corner, and not the largest interpolated sample.
    corners = functools.reduce(maximum, weighted_corners(x, leading, axes))
    return where(as_tensor(count, INT64) > 0, reduce("fmax", corners, [4, 5], keep=False), 0)


@op("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    default = "half_pixel" if opset >= 16 else "output_half_pixel"
    transform = coordinate_transformation_mode or default
    one_of("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    one_of("mode", mode, ("avg", "max"))
    _check_images(x)
    x = with_channels_last(x)
    count, bins = rois.shape[0], per_axis([output_height, output_width], 2, "the output size")
    images = checked_indices(with_shape(batch_indices, [count], "the batch indices"), x.shape[0])
    boxes = widen(with_shape(rois, [count, 4], "the rois")) * spatial_scale
    boxes = boxes - 0.5 if transform == "half_pixel" else boxes
    starts = narrow(boxes, 1, 0, 2)
    sizes = narrow(boxes, 1, 2, 2) - starts
    sizes = sizes if transform == "half_pixel" else maximum(sizes, 1)
    if sampling_ratio > 0:
        return cast(_align(x, images, starts, sizes, bins, [sampling_ratio] * 2, mode), x.dtype)
    _check_boxes(boxes)
    grids = cast(apply("ceil", sizes / constant(bins[::-1], sizes.dtype)), INT64)

    def region(row: Symbol, _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each region has a number of samples of its own, about one for each pixel."""
        samples = to_dims(select(grids, 0, row), low=0)[::-1]
        image, start, size = (narrow(rows, 0, row, 1) for rows in (images, starts, sizes))
        return [], [squeeze(cast(_align(x, image, start, size, bins, samples, mode), x.dtype), 0)]

    return loop(count, [], region)[1][0]


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    _check_images(x)
    count, bins = rois.shape[0], per_axis(pooled_shape, 2, "pooled_shape")
    rois = widen(with_shape(rois, [count, 5], "the rois"))
    _check_boxes(scaled := narrow(rois, 1, 1, 4) * spatial_scale)
    boxes = where(scaled < 0, -floor(0.5 - scaled), floor(scaled + 0.5))
    shape = (count, x.shape[1], *bins, 1, 1)
    indices = [checked_indices(cast(_column(rois, 0), INT64), x.shape[0]), positions(shape, 1)]
    filled = []
    for axis, extent in enumerate(x.shape[2:]):
        start, end = _column(boxes, 1 - axis), _column(boxes, 3 - axis)
        width = maximum(end - start + 1, 1) / bins[axis]
        cell = cast(positions(shape, 2 + axis), boxes.dtype)
        edges = floor(cell * width), apply("ceil", (cell + 1) * width)
        first, stop = (cast(clip(start + edge, 0, extent), INT64) for edge in edges)
        widest = to_dim(reduce("max", stop - first), low=0)
        # A narrower bin reads its last pixel again, which changes no maximum.
        steps = positions(replaced(shape, 4 + axis, widest), 4 + axis)
        indices.append(minimum(first + steps, stop - 1))
        filled.append(first < stop)
    largest = reduce("fmax", gather(with_channels_last(x), indices), [4, 5])
    return squeeze(where(filled[0] & filled[1], largest, 0), 4, 5)
