"""Normalisations."""

from collections.abc import Sequence

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import inverse_rms, standardise, widen
from onnxjit.ir.dtypes import FLOAT64, DType, widened
from onnxjit.ir.elementwise import apply, cast, equal, sqrt, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.primitives import Reshape
from onnxjit.ir.reductions import mean, reduce
from onnxjit.ir.trace import require
from onnxjit.ir.views import expand, move_axis, reshape, with_shape, wrap_axis
from onnxjit.ir.windows import plan_windows
from onnxjit.ops.arguments import dtype_of
from onnxjit.ops.convolution import per_channel
from onnxjit.ops.pooling import lp_norm, pool
from onnxjit.ops.registry import op


def _for_statistics(x: Tensor, stash_type: int) -> Tensor:
    """`x` in a type that is as precise as both its own and the stash type."""
    return cast(x, FLOAT64) if dtype_of(stash_type) == FLOAT64 else widen(x)


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """`x * scale + bias`, which must keep the shape of x, rounded once to `dtype`."""
    wide = widened(dtype)
    y = cast(x, wide) * cast(scale, wide)
    return cast(expand(y if bias is None else y + cast(bias, wide), x.shape), dtype)


@op("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    axes = range(wrap_axis(axis, x.rank), x.rank)
    y, *statistics = standardise(_for_statistics(x, stash_type), axes, epsilon)
    return [_affine(y, scale, bias, x.dtype), *(cast(s, dtype_of(stash_type)) for s in statistics)]


@op("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    wide, axes = _for_statistics(x, stash_type), range(wrap_axis(axis, x.rank), x.rank)
    return _affine(wide * inverse_rms(wide, axes, epsilon), scale, None, scale.dtype)


@op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    given_mean: Tensor,
    given_variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    output_count: int,
) -> list[Tensor]:
    wide = widen(x if x.rank > 1 else reshape(x, [x.size, 1]))

    def aligned(values: Tensor, what: str) -> Tensor:
        values = cast(values, wide.dtype)
        if spatial:
            return per_channel(values, wide, what)
        return with_shape(values, wide.shape[1:], what)

    gain, shift = aligned(scale, "the scale"), aligned(bias, "the bias")
    centre, variance = aligned(given_mean, "the mean"), aligned(given_variance, "the variance")
    # Before opset 14, asking for the statistics is what selects training.
    if not (training_mode if opset >= 14 else output_count > 1):
        factor = gain / sqrt(variance + epsilon)
        return [reshape(cast(wide * factor + (shift - centre * factor), x.dtype), x.shape)]

    def stored(values: Tensor) -> Tensor:
        return cast(reshape(values, given_mean.shape), given_mean.dtype)

    axes = [0, *range(2, wide.rank)] if spatial else [0]
    batch_mean = mean(wide, axes)
    centred = wide - batch_mean
    batch_variance = mean(centred * centred, axes)
    y = centred * (gain / sqrt(batch_variance + epsilon)) + shift
    return [
        reshape(cast(y, x.dtype), x.shape),
        stored(centre * momentum + batch_mean * (1 - momentum)),
        stored(variance * momentum + batch_variance * (1 - momentum)),
        *(map(stored, (batch_mean, batch_variance)) if opset < 14 else ()),
    ]


def _affine_channels(x: Tensor, scale: Tensor, bias: Tensor, dtype: DType) -> Tensor:
    return _affine(x, per_channel(scale, x, "the scale"), per_channel(bias, x, "the bias"), dtype)


@op("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    groups = _unflattened(x)
    y, _, _ = standardise(widen(groups), range(2, groups.rank), epsilon)
    return _affine_channels(reshape(y, x.shape), scale, bias, x.dtype)


def _unflattened(x: Tensor) -> Tensor:
    """PyTorch writes a group norm as an instance norm of flattened groups.

    With their axes back, the groups can stay in the layout of the convolution that made them.
    """
    if not isinstance(x.node.primitive, Reshape) or x.rank != 3:
        return x
    (image,) = x.node.inputs
    members = dims.exact_quotient(image.shape[1], x.shape[1]) if image.rank >= 3 else None
    if members is None or image.shape[0] != x.shape[0]:
        return x
    return reshape(image, [*x.shape[:2], members, *image.shape[2:]])


@op("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int = 21,
) -> Tensor:
    batch, channels, *extents = x.shape
    fits = dims.divides(num_groups, channels)
    problem = f"its {{}} channels do not divide into {num_groups} groups."
    require(fits, problem, channels, fix="feed an input with the model's number of channels.")
    groups = reshape(x, [batch, num_groups, channels // num_groups, *extents])
    y, _, _ = standardise(_for_statistics(groups, stash_type), range(2, groups.rank), epsilon)
    # Before opset 21 each group has one scale and one bias. Since then, each channel does.
    y = y if opset < 21 else reshape(y, x.shape)
    return reshape(_affine_channels(y, scale, bias, x.dtype), x.shape)


@op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = widen(x)
    norm = lp_norm(wide, p, lambda terms: reduce("add", terms, axis))
    return cast(where(equal(norm, 0), 0, wide / norm), x.dtype)


@op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    wide = widen(x)
    centred = wide - mean(wide, axes or None)
    return cast(centred / (sqrt(mean(centred * centred, axes or None)) + epsilon), x.dtype)


@op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise ModelError(f"size is {size}.", "use a size of at least 1.")
    wide = widen(x)
    windows = plan_windows(x.shape[1:2], [size], pads=[(size - 1) // 2, size // 2])
    squares = move_axis(pool("add", move_axis(wide * wide, 1, -1), windows), -1, 1)
    base = squares * (alpha / size) + bias
    # Nearly every model has the default exponent, for which two roots are far cheaper.
    power = sqrt(base) * sqrt(sqrt(base)) if beta == 0.75 else apply("pow", base, beta)
    return cast(wide / power, x.dtype)
