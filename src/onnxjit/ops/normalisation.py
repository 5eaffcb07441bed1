"""Normalisations."""

from onnxjit.ir.composites import inverse_rms, standardise, widen
from onnxjit.ir.dtypes import FLOAT64, DType, widened
from onnxjit.ir.elementwise import cast, sqrt
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import mean
from onnxjit.ir.views import expand, reshape, with_shape, wrap_axis
from onnxjit.ops.arguments import dtype_of
from onnxjit.ops.convolution import per_channel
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
