"""Codes of a few bits each, packed into words from the lowest bits up."""

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import INT64, UINT8, UINT64
from onnxjit.ir.elementwise import apply, cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dim
from onnxjit.ir.trace import constant
from onnxjit.ir.views import (
    as_size,
    iota,
    move_axis,
    narrow,
    reindex,
    replaced,
    reshape,
    unsqueeze,
    with_shape,
)
from onnxjit.ops.registry import op


def codes_per_byte(bits: int) -> int:
    if bits not in (1, 2, 4, 8):
        raise UnsupportedError(f"bits is {bits}.", "quantise the weights to 2, 4 or 8 bits.")
    return 8 // bits


def fields(packed: Tensor, bits: int) -> Tensor:
    """The codes in each byte, along a new last axis."""
    if codes_per_byte(bits) == 1:
        return unsqueeze(packed, -1)
    return (unsqueeze(packed, -1) >> constant(range(0, 8, bits), UINT8)) & ((1 << bits) - 1)


def unpack_bytes(packed: Tensor, bits: int) -> Tensor:
    """The codes in order along the last axis, one to a byte."""
    shape = replaced(packed.shape, -1, packed.shape[-1] * codes_per_byte(bits))
    return reshape(fields(packed, bits), shape)


def _numbers(words: Tensor, width: int, count: Dim) -> Tensor:
    """The first `count` numbers of `width` bits along the last axis. They may straddle words."""
    word = 8 * words.dtype.itemsize
    if word == 8 and 8 % width == 0:
        return narrow(unpack_bytes(words, width), -1, 0, count)
    shape, zero = replaced(words.shape, -1, count), constant(0, words.dtype)

    def covering(later: int) -> Tensor:
        view = reindex(words, shape, lambda *at: (*at[:-1], at[-1] * width // word + later), zero)
        return cast(view, UINT64)

    skipped = cast(iota([count], lambda i: i * width % word), UINT64)
    numbers = covering(0) >> skipped
    for later in range(1, (width + word - 2) // word + 1):
        numbers |= covering(later) << (later * word - skipped)
    return cast(numbers & ((1 << width) - 1), INT64)


@op("Unpack")
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Tensor:
    if bits is not None and group_size is None and radix is None:
        radix, group_size = 1 << bits, 1
    elif bits is not None:
        radix = None
    if not (
        radix and group_size and 2 <= radix <= 256 and 1 < radix ** min(group_size, 63) < 2**63
    ):
        fix = "give bits from 1 to 8, or else a radix from 2 to 256 and a group that fits 63 bits."
        raise ModelError("its bits, radix and group_size describe no packing.", fix)
    length, width = as_size(to_dim(count), "the count"), (radix**group_size - 1).bit_length()
    groups, words = dims.ceil_div(length, group_size), move_axis(x, axis, -1)
    needed = dims.ceil_div(groups * width, 8 * x.dtype.itemsize)
    words = with_shape(words, replaced(words.shape, -1, needed), "the input, with its axis last,")
    codes = _numbers(words, width, groups)
    if group_size > 1:
        powers = constant([radix**place for place in range(group_size)], INT64)
        digits = apply("rem", unsqueeze(cast(codes, INT64), -1) / powers, radix)
        digits = reshape(digits, replaced(codes.shape, -1, groups * group_size))
        codes = narrow(digits, -1, 0, length)
    return move_axis(cast(codes, UINT8), -1, axis)
