"""Signal processing: Fourier transforms, window functions and mel filters."""

import math
from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import FLOAT64
from onnxjit.ir.elementwise import apply, cast, floor, full, maximum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dim
from onnxjit.ir.trace import constant, require, static_int
from onnxjit.ir.views import (
    as_size,
    move_axis,
    narrow,
    positions,
    reindex,
    replaced,
    reshape,
    with_shape,
    wrap_axis,
)
from onnxjit.ops.arguments import dtype_of, static_ints
from onnxjit.ops.fourier import fft
from onnxjit.ops.registry import op

_LONGEST_TRANSFORM = 2**26
"""A transform's tables grow with its length, and beyond this they take many gigabytes."""


def _parts(x: Tensor) -> int:
    parts = static_int(x.shape[-1], "whether a signal is complex")
    fix = "end the shape with 1 for a real signal, or with 2 for a complex one."
    require(int(parts in (1, 2)), "the last axis of its signal has size {}.", parts, fix=fix)
    return parts


def _length(size: Dim) -> int:
    length = static_int(size, "the length of a transform")
    fix = f"use from 1 to {_LONGEST_TRANSFORM} samples."
    require(int(0 < length <= _LONGEST_TRANSFORM), "its transform has length {}.", length, fix=fix)
    return length


@op("DFT")
def dft(
    x: Tensor,
    dft_length: Tensor | None,
    given_axis: Tensor | None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    default = (-2 if opset >= 20 else 1) if axis is None else axis
    (chosen,) = static_ints(given_axis, None, "the axis") or [default]
    axis = wrap_axis(chosen, x.rank)
    if axis == x.rank - 1:
        problem = f"axis {chosen} holds the real and imaginary parts."
        raise ModelError(problem, "transform one of the other axes.")
    signal = move_axis(widen(with_shape(x, replaced(x.shape, -1, _parts(x)), "x")), axis, -1)
    to_real = inverse and onesided
    natural = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    length = _length(natural if dft_length is None else to_dim(dft_length))
    half = length // 2 + 1
    if to_real:
        # Each bin stands for its mirror image too, unless it is its own.
        bins = np.arange(min(half, static_int(x.shape[axis], "the length of a spectrum")))
        counts = constant(np.where(2 * bins % length == 0, 1, 2), signal.dtype)
        y = fft(narrow(signal, -1, 0, len(bins)) * counts, length, length, inverse=True, parts=1)
    else:
        y = fft(signal, length, half if onesided else length, inverse=bool(inverse))
    return cast(move_axis(y / length if inverse else y, -1, axis), x.dtype)


@op("STFT")
def stft(
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None,
    frame_length: Tensor | None,
    *,
    onesided: int = 1,
) -> Tensor:
    # Exporters leave out the last axis of a real signal.
    signal = reshape(signal, [*signal.shape, 1]) if signal.rank == 2 else signal
    (batch, samples, _), step = signal.shape, to_dim(frame_step)
    natural = samples if window is None else window.size
    length = _length(natural if frame_length is None else to_dim(frame_length))
    require(dims.below(0, step), "frame_step is {}.", step, fix="use a step of at least 1.")
    count = as_size((samples - length) // step + 1, "the signal is too short: the number of frames")
    shape = [batch, count, _parts(signal), length]
    frames = widen(reindex(signal, shape, lambda b, frame, part, i: [b, frame * step + i, part]))
    if window is not None:
        frames *= widen(with_shape(window, [length], "the window"))
    spectra = fft(frames, length, length // 2 + 1 if onesided else length)
    return cast(move_axis(spectra, -1, -2), signal.dtype)


def _cosine_sum(size: Tensor, factors: Sequence[float], periodic: int, datatype: int) -> Tensor:
    count = as_size(to_dim(size), "the size of the window")
    angles = cast(positions([count], 0), FLOAT64) * math.tau / (count if periodic else count - 1)
    window = full((), factors[0], FLOAT64)
    for harmonic, factor in enumerate(factors[1:], 1):
        window += apply("cos", angles * harmonic) * factor
    return cast(window, dtype_of(datatype))


@op("HannWindow")
def hann_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, [0.5, -0.5], periodic, output_datatype)


@op("HammingWindow")
def hamming_window(
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
    opset: int,
) -> Tensor:
    factors = [alpha, -beta] if opset >= 29 else [25 / 46, -21 / 46]
    return _cosine_sum(size, factors, periodic, output_datatype)


@op("BlackmanWindow")
def blackman_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@op("MelWeightMatrix")
def mel_weight_matrix(
    mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_hertz: Tensor,
    upper_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, then rounded down to whole bins."""
    count = as_size(to_dim(mel_bins), "the number of mel bins")
    length = as_size(to_dim(dft_length), "the length of the transform")
    rate, lower, upper = (
        cast(reshape(x, ()), FLOAT64) for x in (sample_rate, lower_hertz, upper_hertz)
    )
    # The mel scale is a multiple of this logarithm, and the factor cancels.
    low, high = apply("log1p", lower / 700), apply("log1p", upper / 700)
    mels = low + cast(positions([count + 2], 0), FLOAT64) * (high - low) / (count + 2)
    corners = floor(apply("expm1", mels) * 700 * (length + 1) / rate)
    left, peak, right = (narrow(corners, 0, shift, count) for shift in range(3))
    bins = cast(positions([length // 2 + 1, 1], 0), FLOAT64)
    side = where(bins < peak, peak - left, right - peak)
    weights = maximum(1 - abs(bins - peak) / maximum(side, 1), 0)
    return cast(weights, dtype_of(output_datatype))
