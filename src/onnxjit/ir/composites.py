"""Building blocks of networks, shared by the standard operators and the contrib ones.

No backend knows these by name. Fusion finds their structure, so the forms that exporters spell out
run as fast.
"""

import math

from onnxjit.ir.dtypes import widened
from onnxjit.ir.elementwise import apply, cast, equal, erf, exp, maximum, sqrt, tanh, where
from onnxjit.ir.graph import Operand, Tensor
from onnxjit.ir.reductions import Axes, mean, reduce


def widen(x: Tensor) -> Tensor:
    """A 16-bit float as float32, for steps whose rounding errors would add up."""
    return cast(x, widened(x.dtype))


def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


def sigmoid(x: Tensor) -> Tensor:
    return cast(1 / (1 + exp(-widen(x))), x.dtype)


def gelu(x: Tensor) -> Tensor:
    wide = widen(x)
    return cast(wide * 0.5 * (1 + erf(wide * math.sqrt(0.5))), x.dtype)


def gelu_tanh(x: Tensor) -> Tensor:
    wide, scale = widen(x), math.sqrt(2 / math.pi)
    return cast(wide * 0.5 * (1 + tanh(wide * (scale + scale * 0.044715 * wide * wide))), x.dtype)


def softmax(x: Tensor, axes: Axes) -> Tensor:
    wide = widen(x)
    weights = exp(wide - reduce("fmax", wide, axes))
    return cast(weights * (1 / reduce("add", weights, axes)), x.dtype)


def log_partition(shifted: Tensor, axes: Axes) -> Tensor:
    """The log of the sum of the exponentials of values whose largest is 0."""
    # The peak's own weight of 1 stays out of the sum, where it would swallow the tiny ones.
    # Two different comparisons are quicker than one that has to be stored.
    ties = reduce("add", cast(~(shifted < 0), shifted.dtype), axes) - 1
    others = reduce("add", where(equal(shifted, 0), 0, exp(shifted)), axes) + ties
    return apply("log1p", others)


def log_softmax(x: Tensor, axes: Axes) -> Tensor:
    shifted = widen(x) - reduce("fmax", widen(x), axes)
    return cast(shifted - log_partition(shifted, axes), x.dtype)


def inverse_rms(x: Tensor, axes: Axes, epsilon: Operand) -> Tensor:
    return 1 / sqrt(mean(x * x, axes) + epsilon)


def standardise(x: Tensor, axes: Axes, epsilon: Operand) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1, its mean, and its inverse standard deviation.

    The mean comes off before squaring, so a large one costs no precision.
    """
    centre = mean(x, axes)
    centred = x - centre
    scale = inverse_rms(centred, axes, epsilon)
    return centred * scale, centre, scale
