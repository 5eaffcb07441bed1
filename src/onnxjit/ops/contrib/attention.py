"""Multi-head attention with padding masks, with or without its input projection."""

from collections.abc import Sequence

from onnxjit.errors import UnsupportedError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import INT64
from onnxjit.ir.elementwise import cast, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import matmul
from onnxjit.ir.trace import decide, require
from onnxjit.ir.views import (
    move_axis,
    positions,
    reshape,
    select,
    split,
    squeeze,
    stack,
    unsqueeze,
    with_shape,
)
from onnxjit.ops.attention.core import (
    Attended,
    attend,
    band,
    extend,
    merge_heads,
    need_rank,
    split_heads,
)
from onnxjit.ops.attention.rotary import rotary_embedding
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.contrib.normalisation import add_bias
from onnxjit.ops.quantisation.products import scaled_matmul
from onnxjit.ops.registry import op


def refuse(**features: object) -> None:
    """Fails if any of the named inputs or attributes is in use."""
    for name, value in features.items():
        if value is not None and value != 0:
            raise UnsupportedError(f"{name} is not supported.", f"export the model without {name}.")


def _unstack(x: Tensor, axis: int, count: int) -> list[Tensor]:
    return [squeeze(part, axis) for part in split(x, axis, [1] * count)]


def _unpadded(mask: Tensor, batch: Dim, total: Dim) -> Tensor:
    """Which keys are not padding, from flags, or from each row's end and perhaps its start."""
    need_rank(mask, "the mask", 1, 2, 3)
    if mask.rank > 1:
        return unsqueeze(mask > 0, *range(1, 5 - mask.rank))
    count = 1 if decide(dims.same(mask.size, batch)) else 2
    bounds = cast(with_shape(mask, [count * batch], "the mask"), INT64)
    bounds, keys = reshape(bounds, [count, batch, 1, 1, 1]), positions([total], 0)
    kept = keys < select(bounds, 0, 0)
    return kept if count == 1 else kept & (keys >= select(bounds, 0, 1))


def _attend_padded(
    heads: Sequence[Tensor],
    past_length: Dim,
    mask: Tensor | None,
    bias: Tensor | None,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
) -> Attended:
    """Padding is not hidden outright: `mask_filter_value` is added to its scores."""
    query, key, value = heads
    batch, _, length, _ = query.shape
    total = key.shape[2]
    if mask is not None:
        bias = add_bias(where(_unpadded(mask, batch, total), 0.0, mask_filter_value), bias)
    visible = band(length, total, past_length, None, 0 if unidirectional else None)
    return attend(query, key, value, scale=scale or None, bias=bias, visible=visible)


def _self_attention(
    projections: Sequence[Tensor],
    past: Tensor | None,
    num_heads: int,
    mask: Tensor | None,
    bias: Tensor | None,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    output_count: int,
) -> list[Tensor]:
    """The output, and if it is wanted the cache, in which keys and values are stacked."""
    query, key, value = (split_heads(x, num_heads) for x in projections)
    if past is not None:
        key, value = map(extend, _unstack(past, 0, 2), (key, value))
    start = 0 if past is None else past.shape[3]
    result = _attend_padded(
        (query, key, value), start, mask, bias, mask_filter_value, scale, unidirectional
    )
    return [merge_heads(result.output), *([stack([key, value], 0)] if output_count > 1 else [])]


@op("Attention", domain=MICROSOFT)
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    past_sequence_length: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    projected = cast(add_bias(matmul(x, weights), bias), x.dtype)
    parts = split(projected, -1, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    options = mask_filter_value, scale, unidirectional
    return _self_attention(parts, past, num_heads, mask, score_bias, *options, output_count)


@op("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None,
    x_zero: Tensor | None,
    weights_zero: Tensor | None,
    past: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    product = scaled_matmul(x, x_scale, x_zero, weights, weights_scale, weights_zero)
    parts = split(cast(product + widen(bias), bias.dtype), -1, [weights.shape[1] // 3] * 3)
    options = mask_filter_value, scale, unidirectional
    return _self_attention(parts, past, num_heads, mask, None, *options, output_count)


def _unpack_heads(x: Tensor, count: int) -> list[Tensor]:
    """The parts of `[batch, length, heads, count, width]`, each with its heads first."""
    need_rank(x, "a packed input", 5)
    return _unstack(move_axis(x, 2, 1), 3, count)


def _biased(x: Tensor, bias: Tensor) -> Tensor:
    return x + reshape(bias, [x.shape[1], 1, x.shape[3]])


@op("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    score_bias: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    past_sequence_length: Tensor | None,
    cache_indirection: Tensor | None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None:
        heads = _unpack_heads(q, 3)
    elif v is None:
        heads = [split_heads(q, num_heads), *_unpack_heads(k, 2)]
    else:
        heads = [x if x.rank == 4 else split_heads(x, num_heads) for x in (q, k, v)]
    if bias is not None:
        biases = split(bias, 0, [x.shape[1] * x.shape[3] for x in heads])
        # Keys and values of rank 4 come from a cache, and have their bias already.
        fresh = 1 if k is not None and k.rank == 4 else 3
        heads[:fresh] = map(_biased, heads[:fresh], biases)
    key, value = extend(past_key, heads[1]), extend(past_value, heads[2])
    start = 0 if past_key is None else past_key.shape[2]
    result = _attend_padded(
        (heads[0], key, value), start, mask, score_bias, mask_filter_value, scale, unidirectional
    )
    return merge_heads(result.output), key, value, result.masked


@op("RotaryEmbedding", domain=MICROSOFT)
def rotary(
    x: Tensor,
    places: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single place is that of the first token. `is_packed_batching` only lifts a size check."""
    refuse(scale=scale != 1)
    need_rank(x, "the input", 3, 4)
    if places.rank < 2:
        places = reshape(places, ()) + positions([1, x.shape[-2]], 1)
    count = rotary_embedding_dim or 2 * cos.shape[-1]
    problem = "it cannot rotate {} of {} features."
    fix = "give the caches one angle for each pair of a head's features that turns."
    require(dims.within(count, 1, x.shape[-1] + 1), problem, count, x.shape[-1], fix=fix)
    heads = num_heads or x.shape[-1] // count
    return rotary_embedding(
        x, cos, sin, places, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=count
    )
