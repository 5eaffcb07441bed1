"""GroupQueryAttention: attention over a cache that each batch entry fills to its own length."""

from onnxjit.errors import ModelError
from onnxjit.ir import dims, symbolic
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import INT64
from onnxjit.ir.elementwise import cast, maximum, minimum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import gather, holds, to_dim
from onnxjit.ir.trace import constant, decide, require
from onnxjit.ir.views import narrow, pad, positions, replaced, reshape, split, squeeze, with_shape
from onnxjit.ops.attention.core import attend, band, extend, merge_heads, split_heads
from onnxjit.ops.attention.rotary import angles_at, rotate
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.contrib.attention import refuse
from onnxjit.ops.normalisation import rms_normalization
from onnxjit.ops.registry import op


def _slices(x: Tensor, axis: int, places: Tensor) -> Tensor:
    """For each batch entry, the slices along `axis` at its own `places`, which are clamped."""
    shape = replaced(x.shape, axis, places.shape[axis])
    return gather(x, [places if a == axis else positions(shape, a) for a in range(4)])


def _write(past: Tensor | None, new: Tensor, kept: Tensor, size: Dim) -> Tensor:
    """A cache of `size` rows: `kept` rows of the past, then the new ones, then zeros."""
    rows = positions([1, 1, size, 1], 2)
    spare = pad(new, [(0, 1), (0, 0)])  # With no new rows, places would have nowhere to clamp to.
    fresh = where(rows < kept + new.shape[2], _slices(spare, 2, rows - kept), 0)
    if past is None:
        return fresh
    past = with_shape(past, replaced(new.shape, 2, past.shape[2]), "the cache")
    counts, room = symbolic.elements(kept), past.shape[2]
    if counts is not None and set(counts.flat) == {room} and size == room + new.shape[2]:
        return extend(past, new)
    return where(rows < kept, pad(past, [(0, size - past.shape[2]), (0, 0)]), fresh)


def _evicted(count: Tensor, room: Dim, window: int) -> Tensor:
    """How many of `count` tokens have left a windowed cache, which drops its slack all at once."""
    problem = f"its cache has room for {{}} tokens, and local_window_size is {window}."
    fix = "set a positive window, and feed a cache that is at least as long."
    require(dims.at_most(window, room) * (window > 0), problem, room, fix=fix)
    slack = room - window + 1
    return (maximum(count - room, 0) + (slack - 1)) / slack * slack


def _per_entry(counts: Tensor, batch: Dim) -> Tensor:
    return reshape(cast(counts, INT64), [batch, 1, 1, 1])


@op("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    position_ids: Tensor | None,
    bias: Tensor | None,
    head_sink: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    q_gain: Tensor | None,
    k_gain: Tensor | None,
    query_lengths: Tensor | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Tensor]:
    refuse(
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        qk_output=qk_output and sliding_window_cache,
    )
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = split(split_heads(q, sum(counts)), 1, counts)
    else:
        query, key, value = map(split_heads, (q, k, v), (num_heads, kv_num_heads, kv_num_heads))
    if q_gain is not None:
        query = rms_normalization(query, q_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_gain is not None:
        key = rms_normalization(key, k_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)

    batch, _, length, _ = query.shape
    total, room = to_dim(total_length, low=0), 0 if past_key is None else past_key.shape[2]
    ends = _per_entry(last_places, batch) + 1
    own = minimum(ends, length) if query_lengths is None else _per_entry(query_lengths, batch)
    starts = ends - own
    # A layer that brings no keys of its own reads a cache that another has already filled.
    borrows = decide(dims.below(key.shape[2], length), guess=False)
    shape = [batch, kv_num_heads, 0 if borrows else length, query.shape[3]]
    key, value = with_shape(key, shape, "the key"), with_shape(value, shape, "the value")
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary is set, but a cache is missing.", "give both caches.")
        places = squeeze(starts, 2, 3) + positions([1, length], 1)
        angles = angles_at(cos, sin, places if position_ids is None else position_ids)
        turn = bool(rotary_interleaved), 2 * cos.shape[-1]
        query, key = rotate(query, *angles, *turn), key if borrows else rotate(key, *angles, *turn)

    sound = (ends > 0) & (ends <= total) & (starts >= 0)
    span, size = total, dims.larger(total, room)
    if sliding_window_cache:
        gone, going = (_evicted(count, room, local_window_size) for count in (starts, ends))
        starts, ends, span, size = starts - gone, ends - gone, room + length, room + length
        if bias is not None:
            bias = _slices(bias, 3, positions([1, 1, 1, span], 3) + gone)
    kept = ends if borrows else starts
    problem = "seqlens_k does not fit a total length of {} with {} cached and {} new tokens."
    fix = "set seqlens_k to each entry's length less 1, and total_sequence_length to the longest."
    require(holds(sound & (kept <= room)), problem, total, room, length, fix=fix)
    caches = [_write(past_key, key, kept, size), _write(past_value, value, kept, size)]

    before = local_window_size - 1 if local_window_size >= 0 else None
    visible = positions([span], 0) < ends
    if (near := band(length, span, starts, before, 0 if causal else None)) is not None:
        visible &= near
    sink = constant(0.0, q.dtype) if smooth_softmax == 1 else None
    result = attend(
        query,
        *(narrow(cache, 2, 0, span) for cache in caches),
        scale=scale or None,
        softcap=softcap,
        bias=bias,
        visible=visible,
        sink=sink if head_sink is None else reshape(head_sink, [num_heads, 1, 1]),
        zero_blind_rows=before is not None,
    )
    if sliding_window_cache:
        rows = positions([1, 1, room, 1], 2) + (going - gone)
        caches = [_slices(cache, 2, rows) for cache in caches]
    outputs = [merge_heads(result.output), *caches]
    if qk_output:
        outputs.append(where(visible, result.masked, 0) if qk_output == 1 else result.weights)
    return outputs
