"""Rotary position embeddings."""

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dims import Dim
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import checked_indices, take
from onnxjit.ir.trace import require
from onnxjit.ir.views import concat, expand, narrow, replaced, reshape, stack, unsqueeze, with_shape
from onnxjit.ops.attention.core import merge_heads, need_rank, split_heads
from onnxjit.ops.registry import op


def angles_at(cos: Tensor, sin: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the two caches for tokens at `places`."""
    sin = with_shape(sin, cos.shape, "the cache of sines")
    places = checked_indices(places, cos.shape[0])
    return take(cos, places), take(sin, places)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, count: Dim) -> Tensor:
    """Turns the first `count` features of `[batch, heads, length, width]` in pairs.

    The angles broadcast to `[batch, length, count / 2]`.
    """
    batch, _, length, width = x.shape
    half = count // 2
    problem = "it cannot rotate {} of {} features by {} angles."
    fits = dims.at_most(count, width) * dims.same(2 * cos.shape[-1], count)
    fix = "rotate an even number of features, with one angle in the caches for each pair."
    require(fits, problem, count, width, cos.shape[-1], fix=fix)
    cos, sin = (unsqueeze(expand(widen(table), [batch, length, half]), 1) for table in (cos, sin))
    second, step = (1, 2) if interleaved else (half, 1)
    real, imaginary = (widen(narrow(x, -1, start, half, step)) for start in (0, second))
    pair = [
        cast(real * cos - imaginary * sin, x.dtype),
        cast(real * sin + imaginary * cos, x.dtype),
    ]
    if interleaved:
        pair = [reshape(stack(pair, -1), replaced(x.shape, -1, 2 * half))]
    rest = [] if count == width else [narrow(x, -1, count, dims.larger(width - count, 0))]
    return with_shape(concat(pair + rest, -1), x.shape, "the rotated input")


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    places: Tensor | None,
    *,
    interleaved: int = 0,
    num_heads: Dim = 0,
    rotary_embedding_dim: Dim = 0,
) -> Tensor:
    need_rank(x, "the input", 3, 4)
    if x.rank == 3 and num_heads == 0:
        raise ModelError("its input has rank 3, and no head count.", "set num_heads.")
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    if places is not None:
        cos, sin = angles_at(cos, sin, places)
    count = heads.shape[-1] if rotary_embedding_dim == 0 else rotary_embedding_dim
    turned = rotate(heads, cos, sin, bool(interleaved), count)
    return reshape(merge_heads(turned), x.shape) if x.rank == 3 else turned
