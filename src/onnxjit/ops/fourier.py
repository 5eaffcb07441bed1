"""Fast Fourier transforms, as products with small constant matrices.

A signal is `[..., parts, length]`. Its parts are the real one and, if it has one, the imaginary.
"""

import math

import numpy as np

from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import Array, DType
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import contract
from onnxjit.ir.trace import constant, static_int
from onnxjit.ir.views import flip, narrow, pad, reshape, transpose, unsqueeze

_USUAL_RADIX = 32
"""Up to about here, a pass costs what moving its data does, so fewer and larger passes win."""

_LARGEST_RADIX = 256
"""Beyond this, Bluestein's two longer transforms cost less than one matrix."""


def fft(x: Tensor, length: int, bins: int, *, inverse: bool = False, parts: int = 2) -> Tensor:
    """The first `bins` of the unscaled transform of `x`, which is cut or padded to `length`.

    With one part, only the real one is computed.
    """
    given = min(static_int(x.shape[-1], "the length of a transform"), length)
    x, sign = narrow(x, -1, 0, given), 1 if inverse else -1
    radix = _radix(length)
    if radix == length:
        matrix = _matrix(x.dtype, x.shape[-2], _roots(bins, given, length, sign), parts)
        return contract(unsqueeze(x, -3, -4), matrix, [-2, -1])
    if radix is None:
        return narrow(_bluestein(x, given, length, bins, sign), -2, 0, parts)
    # Cooley and Tukey: transform the columns of a matrix, turn them, then transform its rows.
    columns, leading = length // radix, x.rank - 2
    rows = -(-given // columns)
    x = reshape(
        pad(x, [(0, rows * columns - given)]), [*x.shape[:-2], 1, 1, x.shape[-2], rows, columns]
    )
    matrix = transpose(
        _matrix(x.dtype, x.shape[-3], _roots(radix, rows, radix, sign), 2), (1, 0, 2, 3)
    )
    x = _times(contract(unsqueeze(matrix, -1), x, [-3, -2]), _roots(radix, columns, length, sign))
    needed = -(-bins // radix)
    x = fft(x, columns, needed, inverse=inverse, parts=parts)
    x = transpose(x, [*range(leading), -2, -1, -3])
    return narrow(reshape(x, [*x.shape[:-2], needed * radix]), -1, 0, bins)


def _radix(length: int) -> int | None:
    """The factor for the first pass, so that all passes are of a size, unless all are too large."""
    if length <= 2 * _USUAL_RADIX:
        return length
    ideal = math.log(length) / math.ceil(math.log(length, _USUAL_RADIX) - 1e-9)
    factors = (n for n in range(2, _LARGEST_RADIX + 1) if length % n == 0)
    return min(factors, key=lambda n: abs(math.log(n) - ideal), default=None)


def _turn(steps: Array, whole: int) -> Array:
    """Points on the unit circle. Those on an axis are exact, so symmetric terms cancel."""
    points = np.exp(2j * np.pi * (steps % whole) / whole)
    return np.asarray(np.where(4 * steps % whole == 0, points.round(), points))


def _roots(rows: int, columns: int, whole: int, sign: int) -> Array:
    return _turn(sign * np.outer(np.arange(rows), np.arange(columns)), whole)


def _matrix(dtype: DType, given: Dim, roots: Array, parts: int) -> Tensor:
    """A complex matrix as the real `[parts, rows, given parts, columns]`."""
    blocks = np.array([[roots.real, -roots.imag], [roots.imag, roots.real]]).swapaxes(1, 2)
    return narrow(constant(np.ascontiguousarray(blocks[:parts]), dtype), 2, 0, given)


def _times(x: Tensor, factors: Array) -> Tensor:
    """`x` times complex constants, which line up with its axes other than the parts."""
    real, imaginary = factors.real[..., None, :], factors.imag[..., None, :]
    if x.shape[-2] == 1:
        return x * constant(np.concatenate([real, imaginary], -2), x.dtype)
    crossed = constant(np.concatenate([-imaginary, imaginary], -2), x.dtype)
    return x * constant(real, x.dtype) + flip(x, -2) * crossed


def _bluestein(x: Tensor, given: int, length: int, bins: int, sign: int) -> Tensor:
    """A transform of any length is a convolution with a chirp, which any longer one can do."""
    size = 1 << (given + bins - 2).bit_length()
    chirp = _turn(sign * np.arange(length) ** 2, 2 * length)
    lags = np.arange(1 - given, bins)
    response = np.zeros(size, complex)
    response[lags] = chirp[abs(lags)].conj()
    spectrum = _times(fft(_times(x, chirp[:given]), size, size), np.fft.fft(response) / size)
    return _times(fft(spectrum, size, bins, inverse=True), chirp[:bins])
