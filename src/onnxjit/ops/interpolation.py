"""Reading a tensor between its elements. Coordinates are floats, counted in elements."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    extremes,
    is_float,
    is_integer,
    widened,
)
from onnxjit.ir.elementwise import apply, cast, clip, floor, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import gather
from onnxjit.ir.scalars import LAID_OUT
from onnxjit.ir.views import move_axis

CUBIC_SLOPE = -0.75
"""The usual free coefficient of Keys' cubic kernel."""


def with_channels_last(x: Tensor) -> Tensor:
    """The same images, stored so that all the channels of a sample are read together."""
    return move_axis(apply(LAID_OUT, move_axis(x, 1, -1)), -1, 1)


class Tap(NamedTuple):
    """One neighbour along one axis. It counts as zero where `inside` is false."""

    place: Tensor
    weight: Tensor
    inside: Tensor | None = None


def blending_type(dtype: DType) -> DType:
    """The float type in which to take weighted sums of `dtype`."""
    if is_float(dtype):
        return widened(dtype)
    return FLOAT32 if dtype.itemsize <= 2 else FLOAT64


def from_blend(x: Tensor, dtype: DType) -> Tensor:
    """A weighted sum back in `dtype`. Integers are truncated, and saturate."""
    if is_integer(dtype):
        low, high = extremes(dtype)
        # The largest 64-bit integers round up as floats, to beyond their type.
        x = clip(x, float(low), float(np.nextafter(float(high), 0)) if high > 2**53 else high)
    return cast(x, dtype)


def cubic_weight(distance: Tensor, slope: float = CUBIC_SLOPE) -> Tensor:
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance <= 1, near, where(distance < 2, far, 0))


def linear_taps(coordinate: Tensor) -> list[Tap]:
    base = floor(coordinate)
    fraction = coordinate - base
    return [Tap(base, 1 - fraction), Tap(base + 1, fraction)]


def cubic_taps(coordinate: Tensor) -> list[Tap]:
    base = floor(coordinate)
    return [Tap(base + step, cubic_weight(abs(coordinate - base - step))) for step in range(-1, 3)]


def lies_inside(coordinate: Tensor, extent: Dim) -> Tensor:
    return (coordinate >= 0) & (coordinate <= extent - 1)


def zero_outside(taps: Iterable[Tap], extent: Dim) -> list[Tap]:
    return [tap._replace(inside=lies_inside(tap.place, extent)) for tap in taps]


def as_index(place: Tensor, extent: Dim) -> Tensor:
    """The nearest index on the axis to a whole float. Casting NaN or infinity is unspecified."""
    return cast(where(place > 0, where(place < extent, place, extent - 1), 0), INT64)


def weighted_corners(
    x: Tensor, leading: Sequence[Tensor], axes: Sequence[Sequence[Tap]]
) -> Iterator[Tensor]:
    """`x[*leading, *places] * weights`, for each choice of one tap on each of the last axes."""
    extents = x.shape[len(leading) :]
    indexed = [
        [tap._replace(place=as_index(tap.place, extent)) for tap in taps]
        for taps, extent in zip(axes, extents, strict=True)
    ]
    for corner in product(*indexed):
        weight = reduce(Tensor.__mul__, (tap.weight for tap in corner))
        values = gather(x, [*leading, *(tap.place for tap in corner)])
        term = cast(values, weight.dtype) * weight
        masks = [tap.inside for tap in corner if tap.inside is not None]
        yield where(reduce(Tensor.__and__, masks), term, 0) if masks else term


def blend(x: Tensor, leading: Sequence[Tensor], axes: Sequence[Sequence[Tap]]) -> Tensor:
    return reduce(Tensor.__add__, weighted_corners(x, leading, axes))
