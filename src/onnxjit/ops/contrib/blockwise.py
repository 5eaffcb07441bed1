"""Operators on weights that are quantised in blocks, and stay packed in memory."""

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.dtypes import FLOAT32, INT8, INT64, UINT8, Array
from onnxjit.ir.elementwise import apply, bitcast, cast, full, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import checked_indices, take
from onnxjit.ir.primitives import BlockProduct
from onnxjit.ir.reductions import matmul, reduce
from onnxjit.ir.trace import constant, decide, emit, known
from onnxjit.ir.views import (
    expand,
    narrow,
    pad,
    replaced,
    reshape,
    squeeze,
    transpose,
    unsqueeze,
    with_shape,
    wrap_axis,
)
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.quantisation.bits import codes_per_byte, unpack_bytes
from onnxjit.ops.quantisation.linear import dequantize, over_blocks
from onnxjit.ops.registry import op


def _zero_points(given: Tensor | None, scales: Tensor, bits: int) -> Tensor:
    """A zero point for each scale, or one for all. Bytes hold them packed along the last axis."""
    if given is None:
        return constant(2 ** (bits - 1), UINT8)
    given = reshape(given, _zero_point_shape(given, scales, bits))
    if given.dtype != UINT8:
        return given
    return narrow(unpack_bytes(given, bits), -1, 0, scales.shape[-1])


def _zero_point_shape(given: Tensor, scales: Tensor, bits: int) -> Shape:
    packs = codes_per_byte(bits) if given.dtype == UINT8 else 1
    return replaced(scales.shape, -1, dims.ceil_div(scales.shape[-1], packs))


def _block_product(a: Tensor, codes: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """`a` times `[columns, blocks, block_size]` codes, which have a scale for each block."""
    columns, blocks, block_size = codes.shape
    weights = dequantize(codes, unsqueeze(scales, -1), unsqueeze(zero_points, -1))
    weights = narrow(reshape(weights, [columns, blocks * block_size]), 1, 0, a.shape[-1])
    return matmul(a, transpose(weights, [1, 0]))


def _integer_product(a: Tensor, weights: Array, scales: Array) -> Tensor:
    """As `_block_product`, with each block of `a` rounded to 8 bits on a scale of its own."""
    columns, blocks, block_size = weights.shape
    rows = dims.product(a.shape[:-1])
    padded = pad(a, [(0, blocks * block_size - a.shape[-1])])
    values = reshape(padded, [rows, blocks, block_size])
    largest = reduce("max", abs(values), -1)
    steps = where(largest > 0, 127 / largest, 0)
    codes = cast(apply("round", values * steps), INT8)
    operands = [codes, squeeze(largest / 127, -1), constant(weights), constant(scales)]
    y = emit(BlockProduct(), operands, FLOAT32, (rows, columns))
    return reshape(y, replaced(a.shape, -1, columns))


def _small_integers(
    codes: Tensor, scales: Tensor, zero_points: Tensor
) -> tuple[Array, Array] | None:
    """The weights less their zero points, and their scales, if all are constants of those kinds."""
    if zero_points.dtype != UINT8:
        return None
    weights = known(bitcast(codes, INT8) - bitcast(unsqueeze(zero_points, -1), INT8))
    factors = known(cast(scales, FLOAT32))
    return None if weights is None or factors is None else (weights, factors)


def _regrouped_product(
    a: Tensor, codes: Tensor, scales: Tensor, zero_points: Tensor, groups: Tensor
) -> Tensor:
    """As `_block_product`, where `groups` says which scale goes with each of a's features."""
    columns, blocks, block_size = codes.shape
    depth = a.shape[-1]
    codes = narrow(reshape(codes, [columns, blocks * block_size]), 1, 0, depth)
    used = narrow(with_shape(groups, [dims.larger(groups.size, depth)], "g_idx"), 0, 0, depth)
    groups = checked_indices(used, blocks)
    zero_points = take(expand(zero_points, scales.shape), groups, 1)
    return matmul(a, transpose(dequantize(codes, take(scales, groups, 1), zero_points), [1, 0]))


@op("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    groups: Tensor | None,
    bias: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that `a` may be reduced to: 4 allows 8 bits."""
    if weight_prepacked:
        fix = "export the model with weight_prepacked=0."
        raise UnsupportedError("its weights are laid out for a CUDA kernel.", fix)
    rows = widen(with_shape(a, replaced(a.shape, -1, K), "the input"))
    if decide(dims.same(packed.size, 0), guess=False):
        y = full(replaced(a.shape, -1, N), 0, rows.dtype)
    else:
        blocks = dims.ceil_div(K, block_size)
        codes = unpack_bytes(reshape(packed, [N, blocks, block_size // codes_per_byte(bits)]), bits)
        scales = reshape(scales, [N, blocks])
        weights = codes, scales, _zero_points(zero_points, scales, bits)
        may_round = accuracy_level == 4 and bits <= 4 and block_size >= 16 and rows.dtype == FLOAT32
        if groups is None and may_round and (integers := _small_integers(*weights)):
            y = _integer_product(rows, *integers)
        elif groups is None:
            y = _block_product(rows, *weights)
        else:
            y = _regrouped_product(rows, *weights, groups)
    return cast(y if bias is None else y + widen(bias), a.dtype)


@op("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if block_size < 0:
        raise ModelError(f"block_size is {block_size}.", "use a power of 2.")
    axis, blocked = wrap_axis(gather_axis, data.rank), wrap_axis(quantize_axis, data.rank)
    packs = codes_per_byte(bits) if data.dtype == UINT8 else 1
    shape = replaced(data.shape, -1, data.shape[-1] * packs)
    block: Dim = block_size or shape[blocked]
    scales = expand(scales, replaced(shape, blocked, dims.ceil_div(shape[blocked], block)))
    size, indices = shape[axis], cast(indices, INT64)
    places = where(indices < 0, indices + size, indices)
    chosen = reshape(places, [places.size])
    # Picking whole slices while they are still packed leaves the rest of the table undecoded.
    picks_first = axis not in (blocked, data.rank - 1)
    if picks_first:
        if zero_points is not None:
            sizes = _zero_point_shape(zero_points, scales, bits)
            zero_points = take(reshape(zero_points, sizes), chosen, axis)
        data, scales = take(data, chosen, axis), take(scales, chosen, axis)
    codes = data
    if data.dtype == UINT8:
        codes, zero_points = unpack_bytes(data, bits), _zero_points(zero_points, scales, bits)

    def picked(x: Tensor) -> Tensor:
        if x.rank == 0:
            return x
        x = x if x is codes else over_blocks(x, codes.shape, blocked, block)
        return x if picks_first else take(x, chosen, axis)

    offsets = None if zero_points is None else picked(zero_points)
    values = dequantize(picked(codes), picked(scales), offsets)
    values = reshape(values, replaced(shape, axis, *places.shape))
    # Unlike Gather's, an index that is out of range gives zeros.
    inside = reshape((places >= 0) & (places < size), places.shape + (1,) * (data.rank - 1 - axis))
    return cast(where(inside, values, 0), scales.dtype)
