"""Random operators. A host step draws one key in each run, and compiled code hashes positions."""

import math
from collections.abc import Sequence

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.control import host
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT64, DType, is_float
from onnxjit.ir.elementwise import apply, cast, exp, full, log, sqrt, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.hosts import RandomKeys
from onnxjit.ir.indexing import holds
from onnxjit.ir.reductions import reduce, scan
from onnxjit.ir.trace import constant, known, require
from onnxjit.ir.views import as_size, iota, narrow, reshape, select, unsqueeze
from onnxjit.ops.arguments import dtype_of, matrix_shape
from onnxjit.ops.casting import as_number, convert
from onnxjit.ops.registry import op


def _random_bits(shape: Sequence[Dim], seed: float | None) -> Tensor:
    """SplitMix64, whose n-th output needs none of those before it."""
    keys = RandomKeys(None if seed is None else int(np.float64(seed).view(UINT64)))
    (key,) = host(keys, [], (UINT64, ()))
    shape = [as_size(size, "a size") for size in shape]
    counter = cast(reshape(iota([dims.product(shape)], lambda i: i), shape), UINT64)
    bits = counter * 0x9E3779B97F4A7C15 + key
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


def _unit_uniform(shape: Sequence[Dim], dtype: DType, seed: float | None) -> Tensor:
    """Draws from [0, 1), in the type that arithmetic on `dtype` uses."""
    if not is_float(dtype):
        raise ModelError(f"it cannot draw {dtype.name} values.", "use a float type.")
    wide, digits = (FLOAT64, 53) if dtype == FLOAT64 else (FLOAT32, 24)
    return cast(_random_bits(shape, seed) >> (64 - digits), wide) * 2.0**-digits


def _uniform(
    shape: Sequence[Dim], dtype: DType, low: float, high: float, seed: float | None
) -> Tensor:
    return cast(_unit_uniform(shape, dtype, seed) * (high - low) + low, dtype)


def _normal(
    shape: Sequence[Dim], dtype: DType, mean: float, scale: float, seed: float | None
) -> Tensor:
    """The Box-Muller transform."""
    pair = _unit_uniform([2, *shape], dtype, seed)
    radius = sqrt(-2 * log(1 - select(pair, 0, 0)))
    return cast(radius * apply("cos", select(pair, 0, 1) * math.tau) * scale + mean, dtype)


def _type_like(x: Tensor, code: int | None) -> DType:
    return x.dtype if code is None else dtype_of(code)


@op("RandomUniform", host=True)
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _uniform(shape, dtype_of(dtype), low, high, seed)


@op("RandomUniformLike", host=True)
def random_uniform_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _uniform(x.shape, _type_like(x, dtype), low, high, seed)


@op("RandomNormal", host=True)
def random_normal(
    *,
    shape: Sequence[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _normal(shape, dtype_of(dtype), mean, scale, seed)


@op("RandomNormalLike", host=True)
def random_normal_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _normal(x.shape, _type_like(x, dtype), mean, scale, seed)


@op("Bernoulli", host=True)
def bernoulli(x: Tensor, *, dtype: int | None = None, seed: float | None = None) -> Tensor:
    return cast(_unit_uniform(x.shape, x.dtype, seed) < widen(x), _type_like(x, dtype))


@op("Multinomial", host=True)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    """Each sample is the number of running totals of the weights that a uniform draw reaches."""
    batch, classes = matrix_shape(logits, "the input")
    require(dims.below(0, classes), "there are no classes to draw.", fix="feed at least one logit.")
    wide = cast(logits, FLOAT64)
    totals = unsqueeze(scan("add", exp(wide - reduce("fmax", wide, 1)), 1), 1)
    whole = narrow(totals, 2, classes - 1, 1)
    draws = _unit_uniform([batch, sample_size, 1], FLOAT64, seed) * whole
    return cast(reduce("add", cast(totals <= draws, INT32), 2, keep=False), dtype_of(dtype))


@op("Dropout")
def dropout(
    x: Tensor,
    given_ratio: Tensor | None,
    training: Tensor | None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    opset: int,
) -> tuple[Tensor, Tensor]:
    if training is None or ((mode := known(training)) is not None and not mode.item()):
        return x, full(x.shape, 1, BOOL if opset >= 10 else x.dtype)
    values = widen(as_number(x))
    asked = constant(ratio) if given_ratio is None else reshape(given_ratio, ())
    share = where(reshape(training, ()), convert(asked, values.dtype), 0)
    sound = holds((share >= 0) & (share < 1))
    require(sound, "its ratio is outside [0, 1).", fix="drop a share of at least 0 and below 1.")
    kept = _unit_uniform(x.shape, values.dtype, seed) >= share
    return convert(values * cast(kept, values.dtype) * (1 / (1 - share)), x.dtype), kept
