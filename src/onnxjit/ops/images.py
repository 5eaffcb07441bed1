"""Decoding, cropping and rearranging images."""

import io
from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxjit.errors import UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir.control import host
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import UINT8, Array
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dims
from onnxjit.ir.trace import require
from onnxjit.ir.views import (
    as_size,
    flip,
    reindex,
    require_countable,
    reshape,
    transpose,
    with_shape,
    wrap_axes,
)
from onnxjit.ops.arguments import one_of
from onnxjit.ops.padding import blank
from onnxjit.ops.registry import op

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""Those that ONNX names. Pillow knows more, and hands some of them to other programs."""


def _blocks(size: Dim, block: int, what: str) -> Dim:
    problem = f"its {what} is {{}}, which does not divide into blocks of {block}."
    fits = dims.divides(block, size)
    require(fits, problem, size, fix=f"feed an input whose {what} is a multiple of {block}.")
    return size // block


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, ("DCR", "CRD"))
    batch, depth, height, width = x.shape
    channels = _blocks(depth, blocksize * abs(blocksize), "depth")
    parts: tuple[Dim, ...]
    if mode == "DCR":
        parts, order = (blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    y = transpose(reshape(x, [batch, *parts, height, width]), order)
    return reshape(y, [batch, channels, height * blocksize, width * blocksize])


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    one_of("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    rows, columns = _blocks(height, blocksize, "height"), _blocks(width, blocksize, "width")
    y = reshape(x, [batch, channels, rows, blocksize, columns, blocksize])
    y = transpose(y, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(y, [batch, channels * blocksize**2, rows, columns])


@op("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    chosen = wrap_axes(axes or range(x.rank), x.rank)
    asked = dict(zip(chosen, to_dims(with_shape(shape, [len(chosen)], "the shape"))))
    sizes = [as_size(asked.get(axis, own), "a size") for axis, own in enumerate(x.shape)]
    require_countable(sizes)
    # An odd element is cut from the end, or added there.
    starts = [(own - size + dims.below(own, size)) // 2 for own, size in zip(x.shape, sizes)]
    return reindex(x, sizes, lambda *at: [i + s for i, s in zip(at, starts)], blank(x.dtype))


def _decode(channels: int, encoded: Array) -> Array:
    try:
        from PIL import Image
    except ImportError as error:
        problem = "decoding images needs Pillow, which is not installed."
        raise UnsupportedError(problem, "run `pip install pillow`.") from error
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            pixels = np.asarray(image.convert("RGB" if channels == 3 else "L"))
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError):
        # The specification asks for an empty image, not for an error.
        return np.empty((0, 0, channels), UINT8)
    return np.atleast_3d(pixels)


@op("ImageDecoder", host=True)
def image_decoder(encoded: Tensor, *, pixel_format: str = "RGB") -> Tensor:
    one_of("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    channels = 1 if pixel_format == "Grayscale" else 3
    (image,) = host(partial(_decode, channels), [encoded], (UINT8, [None, None, channels]))
    return flip(image, 2) if pixel_format == "BGR" else image
