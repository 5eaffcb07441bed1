"""DequantizePacked: GGUF's block formats, decoded from `[blocks, bytes]` to `[blocks, values]`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir.dtypes import FLOAT16, FLOAT32, INT8, UINT8, UINT16, UINT32, DType
from onnxjit.ir.elementwise import bitcast, cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import take
from onnxjit.ir.trace import constant
from onnxjit.ir.views import concat, move_axis, narrow, reshape, unsqueeze, with_shape
from onnxjit.ops.arguments import dtype_of
from onnxjit.ops.quantisation.bits import fields
from onnxjit.ops.registry import op

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = tuple(sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12))


class _Reader:
    """Reads the fields of all blocks, one after another."""

    def __init__(self, blocks: Tensor) -> None:
        self.blocks, self.offset = blocks, 0

    def bytes(self, count: int) -> Tensor:
        self.offset += count
        return narrow(self.blocks, 1, self.offset - count, count)

    def signed(self, count: int) -> Tensor:
        return _real(bitcast(self.bytes(count), INT8))

    def scale(self, dtype: DType = FLOAT16) -> Tensor:
        word = UINT16 if dtype == FLOAT16 else UINT32
        low, *others = (cast(self.bytes(1), word) for _ in range(word.itemsize))
        for place, byte in enumerate(others, 1):
            low |= byte << 8 * place
        return _real(bitcast(low, dtype))

    def codes(self, count: int, bits: int, run: int = 1) -> Tensor:
        """`count` codes. Each `run` of bytes gives all its lowest codes first, then the next."""
        rows, packed = self.blocks.shape[0], self.bytes(count * bits // 8)
        runs = reshape(packed, [rows, packed.shape[1] // run, run])
        return reshape(move_axis(fields(runs, bits), 3, 2), [rows, count])


def _real(x: Tensor) -> Tensor:
    return cast(x, FLOAT32)


def _from_table(table: Sequence[float], codes: Tensor) -> Tensor:
    return take(constant(table, FLOAT32), codes)


def _in_groups(values: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    """`values * scales - minima`, where a block's values are shared evenly among its scales."""
    groups = reshape(values, [*scales.shape, values.shape[1] // scales.shape[1]])
    groups *= unsqueeze(scales, -1)
    return reshape(groups if minima is None else groups - unsqueeze(minima, -1), values.shape)


def _plain(read: _Reader, bits: int, affine: bool) -> Tensor:
    scale = read.scale()
    minimum = read.scale() if affine else None
    top = read.codes(32, 1) << 4 if bits == 5 else 0
    codes = _real(read.codes(32, 4, 16) | top)
    return scale * (codes - 2 ** (bits - 1)) if minimum is None else scale * codes + minimum


def _q8_1(read: _Reader) -> Tensor:
    scale, _cached_sum = read.scale(), read.bytes(2)
    return scale * read.signed(32)


def _q2_k(read: _Reader) -> Tensor:
    both, codes = read.bytes(16), _real(read.codes(256, 2, 32))
    return _in_groups(codes, read.scale() * _real(both & 15), read.scale() * _real(both >> 4))


def _q3_k(read: _Reader) -> Tensor:
    codes = _real(read.codes(256, 1, 32) << 2 | read.codes(256, 2, 32)) - 4
    scales = _real(read.codes(16, 4, 8) | read.codes(16, 2, 4) << 4) - 32
    return _in_groups(codes, read.scale() * scales)


def _q4_k(read: _Reader, bits: int = 4) -> Tensor:
    scale, minimum = read.scale(), read.scale()
    # Of eight 6-bit scales, and of as many minima, the last four are spread over two bytes each.
    first_scales, first_minima, rest = read.bytes(4), read.bytes(4), read.bytes(4)
    scales = concat([first_scales & 63, first_scales >> 6 << 4 | rest & 15], 1)
    minima = concat([first_minima & 63, first_minima >> 6 << 4 | rest >> 4], 1)
    top = read.codes(256, 1, 32) << 4 if bits == 5 else 0
    codes = _real(read.codes(256, 4, 32) | top)
    return _in_groups(codes, scale * _real(scales), minimum * _real(minima))


def _q6_k(read: _Reader) -> Tensor:
    codes = _real(read.codes(256, 4, 64) | read.codes(256, 2, 32) << 4) - 32
    return _in_groups(codes, read.signed(16) * read.scale())


def _iq4_nl(read: _Reader) -> Tensor:
    return read.scale() * _from_table(_NONLINEAR_LEVELS, read.codes(32, 4, 16))


def _iq4_xs(read: _Reader) -> Tensor:
    scales = read.scale() * (_real(read.codes(8, 2) << 4 | read.codes(8, 4)) - 32)
    return _in_groups(_from_table(_NONLINEAR_LEVELS, read.codes(256, 4, 16)), scales)


def _tq1_0(read: _Reader) -> Tensor:
    def digits(run: int, count: int) -> Tensor:
        """A byte is a fraction of 256, whose leading base-3 digits are the codes."""
        moved = unsqueeze(read.bytes(run), 1) * constant(3 ** np.arange(count)[:, None], UINT8)
        return reshape(cast(moved, UINT16) * 3 >> 8, [moved.shape[0], count * run])

    return (_real(concat([digits(32, 5), digits(16, 5), digits(4, 4)], 1)) - 1) * read.scale()


def _mxfp4(read: _Reader) -> Tensor:
    half_scales = _from_table([2.0 ** (code - 128) for code in range(256)], read.bytes(1))
    return half_scales * _from_table(_DOUBLED_FLOAT4, read.codes(32, 4, 16))


def _nvfp4(read: _Reader) -> Tensor:
    def half_scale(code: int) -> float:
        exponent, fraction = divmod(code % 128, 8)
        return (
            0 if code == 127 else (fraction + 8 * (exponent > 0)) * 2.0 ** (max(exponent, 1) - 11)
        )

    scales = _from_table(list(map(half_scale, range(256))), read.bytes(4))
    return _in_groups(_from_table(_DOUBLED_FLOAT4, read.codes(64, 4, 8)), scales)


_FORMATS: dict[str, tuple[int, int, Callable[[_Reader], Tensor]]] = {
    "gguf:q1_0": (128, 18, lambda read: read.scale() * (_real(read.codes(128, 1)) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda read: read.scale() * (_real(read.codes(64, 2)) - 1)),
    "gguf:q4_0": (32, 18, partial(_plain, bits=4, affine=False)),
    "gguf:q4_1": (32, 20, partial(_plain, bits=4, affine=True)),
    "gguf:q5_0": (32, 22, partial(_plain, bits=5, affine=False)),
    "gguf:q5_1": (32, 24, partial(_plain, bits=5, affine=True)),
    "gguf:q8_0": (32, 34, lambda read: read.scale() * read.signed(32)),
    "gguf:q8_1": (32, 36, _q8_1),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, _q4_k),
    "gguf:q5_k": (256, 176, partial(_q4_k, bits=5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda read: read.scale(FLOAT32) * read.signed(256)),
    "gguf:iq4_nl": (32, 18, _iq4_nl),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda read: (_real(read.codes(256, 2, 32)) - 1) * read.scale()),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}
"""The values in a block, its bytes, and its decoder."""


@op("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    if format not in _FORMATS:
        fix = f"quantise the tensor to one of {', '.join(_FORMATS)}."
        raise UnsupportedError(f"the format {format!r} is not supported.", fix)
    count, size, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % count:
        problem = f"its shape is {list(shape)}, but {format} has blocks of {count} values."
        raise ModelError(problem, f"make the last size a multiple of {count}.")
    blocks = dims.product(shape) // count
    values = decode(_Reader(reshape(with_shape(x, [blocks * size], "the payload"), [blocks, size])))
    return cast(reshape(values, shape), dtype_of(output_dtype))
