"""GroupQueryAttention: attention over a cache that each batch entry fills to its own length."""

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import INT64
from onnxjit.ir.elementwise import cast, minimum, where
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import gather, holds, to_dim
from onnxjit.ir.trace import constant, require
from onnxjit.ir.views import narrow, pad, positions, replaced, reshape, split, squeeze, with_shape
from onnxjit.ops.attention.core import attend, band, both, merge_heads, split_heads
from onnxjit.ops.attention.rotary import angles_at, rotate
from onnxjit.ops.contrib import MICROSOFT
from onnxjit.ops.contrib.attention import refuse
from onnxjit.ops.normalisation import rms_normalization
from onnxjit.ops.registry import op


def _rows(x: Tensor, rows: Tensor) -> Tensor:
    """For each batch entry, the given rows of all its heads. Rows out of range are clamped."""
    shape = replaced(x.shape, 2, rows.shape[2])
    return gather(x, [rows if axis == 2 else positions(shape, axis) for axis in range(4)])


def _write(past: Tensor | None, new: Tensor, start: Tensor, added: Tensor, size: Dim) -> Tensor:
    """A cache of `size` rows: `start` rows of the past, then `added` new ones, then zeros."""
    rows = positions([1, 1, size, 1], 2)
    fresh = where(rows < start + added, _rows(new, rows - start), 0)
    if past is None:
        return fresh
    past = with_shape(past, replaced(new.shape, 2, past.shape[2]), "the cache")
    return where(rows < start, pad(past, [(0, size - past.shape[2]), (0, 0)]), fresh)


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
) -> tuple[Tensor, ...]:
    refuse(
        sliding_window_cache=sliding_window_cache,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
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
    key, value = (
        with_shape(x, replaced(query.shape, 1, kv_num_heads), "a key or value")
        for x in (key, value)
    )
    total, room = to_dim(total_length, low=0), 0 if past_key is None else past_key.shape[2]
    ends = _per_entry(last_places, batch) + 1
    own = minimum(ends, length) if query_lengths is None else _per_entry(query_lengths, batch)
    starts = ends - own
    problem = "seqlens_k does not fit a total length of {} with {} cached and {} new tokens."
    fix = "set seqlens_k to each entry's length less 1, and total_sequence_length to the longest."
    sound = (ends > 0) & (ends <= total) & (starts >= 0) & (starts <= room)
    require(holds(sound), problem, total, room, length, fix=fix)

    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary is set, but a cache is missing.", "give both caches.")
        places = squeeze(starts, 2, 3) + positions([1, length], 1)
        angles = angles_at(cos, sin, places if position_ids is None else position_ids)
        turn = bool(rotary_interleaved), 2 * cos.shape[-1]
        query, key = rotate(query, *angles, *turn), rotate(key, *angles, *turn)

    size = dims.larger(total, room)
    key, value = (
        _write(past_key, key, starts, own, size),
        _write(past_value, value, starts, own, size),
    )
    before = local_window_size - 1 if local_window_size >= 0 else None
    visible = both(
        positions([total], 0) < ends, band(length, total, starts, before, 0 if causal else None)
    )
    sink = constant(0.0, q.dtype) if smooth_softmax == 1 else None
    result = attend(
        query,
        narrow(key, 2, 0, total),
        narrow(value, 2, 0, total),
        scale=scale or None,
        softcap=softcap,
        bias=bias,
        visible=visible,
        sink=sink if head_sink is None else reshape(head_sink, [num_heads, 1, 1]),
        zero_blind_rows=before is not None,
    )
    scores = [None, result.scaled, result.weights][qk_output]
    return merge_heads(result.output), key, value, *([] if scores is None else [scores])
