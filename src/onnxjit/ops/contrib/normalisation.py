"""Layer normalisation fused with what comes before it in a transformer."""

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import inverse_rms, standardise, widen
from onnxjit.ir.dtypes import INT32
from onnxjit.ir.elementwise import cast, equal, full
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import checked_indices, take
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import require
from onnxjit.ir.views import expand, narrow, wrap_axis
from onnxjit.ops.arguments import dtype_of
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.normalisation import rms_normalization
from onnxjit.ops.registry import op


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x` plus an optional bias, with 16-bit floats as float32."""
    return widen(x) if bias is None else widen(x) + widen(bias)


@op("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Tensor,
    gain: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    output_count: int,
) -> list[Tensor]:
    y = rms_normalization(x, gain, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if output_count == 1:
        return [y]
    scale = inverse_rms(widen(x), range(wrap_axis(axis, x.rank), x.rank), epsilon)
    return [y, cast(scale, dtype_of(stash_type))]


@op("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gain: Tensor,
    shift: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = add_bias(x, bias) + widen(skip)
    normal, centre, scale = standardise(total, -1, epsilon)
    y = add_bias(normal * widen(gain), shift)
    return cast(y, x.dtype), centre, scale, cast(total, x.dtype)


@op("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, gain: Tensor, bias: Tensor | None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = add_bias(x, bias) + widen(skip)
    scale = inverse_rms(total, -1, epsilon)
    y = total * scale * widen(gain)
    return cast(y, x.dtype), full(scale.shape, 0, scale.dtype), scale, cast(total, x.dtype)


def _look_up(table: Tensor, ids: Tensor) -> Tensor:
    return widen(take(table, checked_indices(ids, table.shape[0])))


@op("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gain: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    place_ids: Tensor | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mask_index_type` only tells shape inference whether the second output is there."""
    batch, length = ids.shape
    total = _look_up(words, ids)
    if place_ids is None:
        problem = "it has {} tokens, but embeddings for only {} positions."
        fits = dims.at_most(length, places.shape[0])
        require(fits, problem, length, places.shape[0], fix="feed a shorter sequence.")
        total += widen(narrow(places, 0, 0, length))
    else:
        total += _look_up(places, expand(place_ids, ids.shape))
    if segments is not None and segment_ids is not None:
        total += _look_up(segments, segment_ids)
    elif segments is not segment_ids:
        problem = "it has only one of segment_ids and segment_embedding."
        raise ModelError(problem, "give both, or neither.")
    y = add_bias(standardise(total, -1, epsilon)[0] * widen(gain), shift)
    if mask is None:
        counts = full([batch], 0, INT32)
    else:
        counts = reduce("add", cast(equal(mask, 1), INT32), 1, keep=False)
    return cast(y, words.dtype), counts, cast(total, words.dtype)
