"""Resize and Upsample, one axis at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT32, FLOAT64, INT64, OBJECT, is_float
from onnxjit.ir.elementwise import apply, as_tensor, cast, equal, floor, maximum, minimum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import holds, take, to_dim, to_dims
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import assume, constant, decide, known, require
from onnxjit.ir.views import (
    as_size,
    positions,
    reindex,
    replaced,
    require_countable,
    reshape,
    select,
    with_shape,
    wrap_axes,
)
from onnxjit.ops.arguments import one_of
from onnxjit.ops.interpolation import (
    CUBIC_SLOPE,
    blending_type,
    cubic_weight,
    from_blend,
    lies_inside,
)
from onnxjit.ops.padding import blank
from onnxjit.ops.registry import op

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_TRANSFORMS = (*_CENTRED, "align_corners", "asymmetric", "tf_half_pixel_for_nn", _CROP)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_BY_DIRECTION = "floor when growing, ceil when shrinking"
"""How nearest neighbours were chosen before opset 11."""

_MOST_UNROLLED = 4


@dataclass(frozen=True)
class _Axis:
    """An axis that goes from `extent` to `length`. Without a `scale`, that is their exact ratio."""

    axis: int
    extent: Dim
    length: Dim
    scale: Tensor | None = None

    @property
    def whole_factor(self) -> int | None:
        if self.scale is None:
            factor = dims.exact_quotient(self.length, self.extent)
            return factor if isinstance(factor, int) and factor > 0 else None
        return None

    def unscaled(self, distance: Tensor) -> Tensor:
        """A float64 distance in the output, as one in the input."""
        if self.scale is None:
            return distance * self.extent / dims.larger(self.length, 1)
        return distance / self.scale


@dataclass(frozen=True)
class _Method:
    mode: str
    transform: str
    rounding: str
    antialias: bool = False
    exclude_outside: bool = False
    slope: float = CUBIC_SLOPE


def _number(value: Dim) -> Tensor:
    return as_tensor(value, FLOAT64)


def _by_scale(axis: int, extent: Dim, scale: Tensor) -> _Axis:
    """The length is the float32 product rounded down, as in ONNX's shape inference."""
    problem, fix = f"the scale of axis {axis} is out of range.", "use finite scales above 0."
    require(holds((scale > 0) & (scale < 2.0**31)), problem, fix=fix)
    if (value := known(scale)) is not None:
        exact = Fraction(float(value))
        if exact.denominator == 1:
            return _Axis(axis, extent, extent * exact.numerator)
        # A scale that is a simple ratio, or one rounded up, gives that ratio's floor while the
        # product is small enough for float32 to tell it from the next integer.
        ratio = exact.limit_denominator(1024)
        close = ratio <= exact and np.float32(float(ratio)) == value
        if close and assume(dims.below(extent * ratio.numerator, 2**22)):
            length = extent * ratio.numerator // ratio.denominator
            return _Axis(axis, extent, length, cast(scale, FLOAT64))
    elif axis < 2 and assume(holds(equal(scale, 1))):
        return _Axis(axis, extent, extent)
    length = to_dim(cast(scale * extent, INT64), low=0)
    return _Axis(axis, extent, length, cast(scale, FLOAT64))


def _by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[_Axis]:
    scales = cast(with_shape(scales, [len(axes)], "the scales"), FLOAT32)
    return [_by_scale(a, x.shape[a], select(scales, 0, i)) for i, a in enumerate(axes)]


def _by_sizes(x: Tensor, axes: Sequence[int], sizes: Tensor, policy: str) -> list[_Axis]:
    asked = to_dims(with_shape(sizes, [len(axes)], "the sizes"))
    plans = []
    for axis, size in zip(axes, asked):
        # The batch and the channels nearly always stay as they are.
        likely = axis == 0 or (axis == 1 and not isinstance(size, int))
        if likely and x.rank > 2 and policy == "stretch" and assume(dims.same(size, x.shape[axis])):
            size = x.shape[axis]
        plans.append(_Axis(axis, x.shape[axis], as_size(size, "an output size")))
    if policy == "stretch":
        require_countable([plan.length for plan in plans])
        return plans
    ratios = (_number(plan.length) / dims.larger(plan.extent, 1) for plan in plans)
    scale = functools.reduce(minimum if policy == "not_larger" else maximum, ratios)
    lengths = (to_dim(cast(scale * plan.extent + 0.5, INT64), low=0) for plan in plans)
    return [_Axis(plan.axis, plan.extent, n, scale) for plan, n in zip(plans, lengths)]


def _coordinates(plan: _Axis, method: _Method, crop: tuple[Tensor, Tensor] | None) -> Tensor:
    """Where each output lies in the input. Float64 keeps the ties between whole sizes exact."""
    steps, last = cast(positions([plan.length], 0), FLOAT64), plan.extent - 1
    several = _number(plan.length) > 1
    if crop is not None:
        start, end = crop
        spread = steps * (end - start) * last / dims.larger(plan.length - 1, 1)
        return where(several, start * last + spread, (start + end) * 0.5 * last)
    if method.transform == "align_corners":
        return steps * last / dims.larger(plan.length - 1, 1)
    symmetric = method.transform == "half_pixel_symmetric"
    places = steps if method.transform == "asymmetric" else steps + 0.5
    coordinates = plan.unscaled(places - _number(plan.length) * 0.5 if symmetric else places)
    if plan.scale is not None and method.mode == "nearest":
        # A scale of 0.6 is only nearly that. At its own precision, 3 / 0.6 is 5 again.
        coordinates = cast(cast(coordinates, FLOAT32), FLOAT64)
    if method.transform in _CENTRED:
        coordinates -= 0.5
    if method.transform == "tf_half_pixel_for_nn":
        # Its shift would otherwise move the axes that keep their size, such as the batch.
        return where(equal(plan.unscaled(_number(1)), 1), steps, coordinates)
    if symmetric:
        return coordinates + _number(plan.extent) * 0.5
    return (
        where(several, coordinates, 0) if method.transform == "pytorch_half_pixel" else coordinates
    )


def _nearest(coordinates: Tensor, plan: _Axis, rounding: str) -> Tensor:
    if rounding == "round_prefer_floor":
        return apply("ceil", coordinates - 0.5)
    if rounding == "round_prefer_ceil":
        return floor(coordinates + 0.5)
    if rounding == _BY_DIRECTION:
        shrinking = plan.unscaled(_number(1)) > 1
        return where(shrinking, apply("ceil", coordinates), floor(coordinates))
    return apply(rounding, coordinates)


def _repeats(method: _Method) -> bool:
    """Whether growing by a whole factor just repeats each element."""
    if method.mode != "nearest":
        return False
    if method.transform in _CENTRED:
        return method.rounding.startswith("round")
    return method.transform in ("asymmetric", "tf_half_pixel_for_nn") and method.rounding in (
        "floor",
        _BY_DIRECTION,
    )


def _filtered(x: Tensor, coordinates: Tensor, plan: _Axis, method: _Method) -> Tensor:
    """Weighted sums of neighbours along one axis. The edge elements repeat beyond it."""
    radius = 1 if method.mode == "linear" else 2
    stretch = maximum(plan.unscaled(_number(1)), 1) if method.antialias else _number(1)
    # With no outputs, nothing limits how small a scale is.
    stretch = where(_number(plan.length) > 0, stretch, 1) if method.antialias else stretch
    reach = to_dim(cast(apply("ceil", stretch * radius), INT64), low=1)
    places = floor(coordinates) + cast(positions([2 * reach, 1], 0) + (1 - reach), FLOAT64)
    distances = abs(places - coordinates) / stretch
    weights = maximum(1 - distances, 0) if radius == 1 else cubic_weight(distances, method.slope)
    if method.exclude_outside:
        weights = where(lies_inside(places, plan.extent), weights, 0)
    if method.exclude_outside or method.antialias:
        total = reduce("add", weights, 0)
        weights /= where(equal(total, 0), 1, total)
    indices, after = cast(places, INT64), [1] * (x.rank - 1 - plan.axis)
    weights = reshape(cast(weights, x.dtype), [*weights.shape, *after])
    if isinstance(reach, int) and 2 * reach <= _MOST_UNROLLED:
        terms = (
            take(x, select(indices, 0, tap), plan.axis) * select(weights, 0, tap)
            for tap in range(2 * reach)
        )
        return functools.reduce(Tensor.__add__, terms)
    return reduce("add", take(x, indices, plan.axis) * weights, plan.axis, keep=False)


def _resize_axis(
    x: Tensor, plan: _Axis, method: _Method, crop: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor | None]:
    """The result and, when cropping, which of its places lie within the input."""
    axis, factor = plan.axis, plan.whole_factor
    if factor is not None and _repeats(method):
        shape = replaced(x.shape, axis, plan.length)
        return reindex(x, shape, lambda *at: replaced(at, axis, at[axis] // factor)), None
    filled = dims.either(dims.below(0, plan.extent), dims.same(plan.length, 0))
    problem = f"it cannot resize axis {axis} from 0 elements to {{}}."
    require(filled, problem, plan.length, fix="feed an input that is not empty.")
    coordinates = _coordinates(plan, method, crop)
    if method.mode == "nearest":
        y = take(x, cast(_nearest(coordinates, plan, method.rounding), INT64), axis)
    else:
        y = _filtered(x, coordinates, plan, method)
    if crop is None:
        return y, None
    inside = lies_inside(cast(coordinates, FLOAT32), plan.extent)
    return y, reshape(inside, replaced([1] * x.rank, axis, plan.length))


def _cost_order(plan: _Axis) -> tuple[bool, int]:
    """Shrinking comes first. Inner axes, whose reads are scattered, go while there is least."""
    grows = dims.typical(plan.length) > dims.typical(plan.extent)
    return grows, -plan.axis if grows else plan.axis


def _resize(
    x: Tensor, plans: Sequence[_Axis], method: _Method, roi: Tensor | None = None, fill: float = 0
) -> Tensor:
    one_of("mode", method.mode, ("nearest", "linear", "cubic"))
    y = x if method.mode == "nearest" else cast(x, blending_type(x.dtype))
    masks = []
    for position, plan in sorted(enumerate(plans), key=lambda item: _cost_order(item[1])):
        crop = None if roi is None else _crop(roi, position, len(plans))
        still = crop is None or [known(bound) for bound in crop] == [0, 1]
        if plan.scale is None and plan.length == plan.extent and still:
            continue
        y, inside = _resize_axis(y, plan, method, crop)
        masks += [] if inside is None else [inside]
    if masks:
        outside = blank(OBJECT) if y.dtype == OBJECT else cast(constant(fill, FLOAT32), y.dtype)
        y = where(functools.reduce(Tensor.__and__, masks), y, outside)
    if method.mode == "nearest":
        return y
    return from_blend(y if is_float(x.dtype) else apply("round", y), x.dtype)


def _crop(roi: Tensor, position: int, count: int) -> tuple[Tensor, Tensor]:
    bounds = cast(with_shape(roi, [2 * count], "the roi"), FLOAT64)
    return select(bounds, 0, position), select(bounds, 0, count + position)


def _given(x: Tensor | None) -> Tensor | None:
    """Exporters pass an empty tensor for an input that they leave out."""
    return None if x is None or x.size == 0 else x


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Tensor | None,
    scales: Tensor | None,
    sizes: Tensor | None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = CUBIC_SLOPE,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    transform, policy = coordinate_transformation_mode, keep_aspect_ratio_policy
    one_of("coordinate_transformation_mode", transform, _TRANSFORMS)
    one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    one_of("nearest_mode", nearest_mode, _ROUNDINGS)
    chosen = wrap_axes(axes or range(x.rank), x.rank)
    roi, scales, sizes = _given(roi), _given(scales), _given(sizes)
    if sizes is not None and (scales is None or decide(dims.below(0, sizes.size))):
        only_one = 1 if scales is None else dims.same(scales.size, 0)
        require(only_one, "it has both scales and sizes.", fix="give only one of them.")
        plans = _by_sizes(x, chosen, sizes, policy)
    elif scales is not None:
        plans = _by_scales(x, chosen, scales)
    else:
        raise ModelError("it has neither scales nor sizes.", "give one of them.")
    if transform == _CROP and roi is None:
        raise ModelError(f"it has no roi, which {_CROP} needs.", "give the region to crop.")
    method = _Method(
        mode, transform, nearest_mode, bool(antialias), bool(exclude_outside), cubic_coeff_a
    )
    return _resize(x, plans, method, roi if transform == _CROP else None, extrapolation_value)


@op("Resize")
@op("Upsample")
def upsample(
    x: Tensor, given: Tensor | None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Tensor:
    plans = _by_scales(x, range(x.rank), constant(scales, FLOAT32) if given is None else given)
    return _resize(x, plans, _Method(mode.removeprefix("bi"), "asymmetric", _BY_DIRECTION))
