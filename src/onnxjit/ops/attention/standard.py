"""ONNX's own attention operators."""

import math
from collections.abc import Callable

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dtypes import BOOL, is_float
from onnxjit.ir.elementwise import cast
from onnxjit.ir.graph import Operand, Tensor
from onnxjit.ir.trace import assume, require
from onnxjit.ir.views import pad, positions, reshape
from onnxjit.ops.arguments import dtype_of
from onnxjit.ops.attention.core import (
    attend,
    band,
    both,
    extend,
    merge_heads,
    need_rank,
    split_heads,
)
from onnxjit.ops.registry import op
from onnxjit.ops.values import Body


def _by_head(x: Tensor, heads: int | None, what: str) -> Tensor:
    need_rank(x, what, 3, 4)
    if x.rank == 4:
        return x
    if heads is None:
        raise ModelError(
            f"{what} has rank 3, and no head count.", "set q_num_heads and kv_num_heads."
        )
    return split_heads(x, heads)


def _over_all_keys(mask: Tensor, total: dims.Dim) -> Tensor:
    """A mask that stops short hides the remaining keys."""
    if mask.rank == 0 or assume(dims.same(mask.shape[-1], total)):
        return mask
    problem, fix = "its mask covers {} keys, but there are {}.", "feed a mask with no more keys."
    require(dims.at_most(mask.shape[-1], total), problem, mask.shape[-1], total, fix=fix)
    return pad(mask, [(0, total - mask.shape[-1])], -math.inf if is_float(mask.dtype) else False)


@op("Attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    key_counts: Tensor | None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Tensor, ...]:
    if (past_key is None) != (past_value is None):
        raise ModelError("it has only one of past_key and past_value.", "give both, or neither.")
    query = _by_head(q, q_num_heads, "the query")
    key = extend(past_key, _by_head(k, kv_num_heads, "the key"))
    value = extend(past_value, _by_head(v, kv_num_heads, "the value"))
    length, total = query.shape[2], key.shape[2]
    bias = visible = None
    if mask is not None and mask.dtype == BOOL:
        visible = _over_all_keys(mask, total)
    elif mask is not None:
        bias = _over_all_keys(mask if is_float(mask.dtype) else cast(mask, q.dtype), total)
    offset: Operand = 0 if past_key is None else past_key.shape[2]
    if key_counts is not None:
        counts = reshape(key_counts, [key_counts.size, 1, 1, 1])
        visible = both(visible, positions([total], 0) < counts)
        offset = counts - length if past_key is None else offset
    before = left_window_size if left_window_size >= 0 else None
    after = 0 if is_causal else right_window_size if right_window_size >= 0 else None
    result = attend(
        query,
        key,
        value,
        scale=scale,
        softcap=softcap,
        bias=bias,
        visible=both(visible, band(length, total, offset, before, after)),
        zero_blind_rows=any(limit is not None for limit in (mask, key_counts, before)),
        precision=dtype_of(softmax_precision) if softmax_precision else None,
    )
    scores = (result.scaled, result.capped, result.masked, result.weights)[qk_matmul_output_mode]
    return merge_heads(result.output) if q.rank == 3 else result.output, key, value, scores


def _as_edit(body: Body | None) -> Callable[[Tensor], Tensor] | None:
    if body is None:
        return None

    def edit(x: Tensor) -> Tensor:
        match body(x):
            case [Tensor() as result]:
                return result
        raise ModelError("its subgraph does not give one tensor.", "return the edited input.")

    return edit


@op("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    prob_mod: Body | None = None,
    scale: float | None = None,
    score_mod: Body | None = None,
    softmax_precision: int | None = None,
) -> Tensor:
    return attend(
        query,
        key,
        value,
        scale=scale,
        precision=dtype_of(softmax_precision) if softmax_precision else None,
        edit_scores=_as_edit(score_mod),
        edit_weights=_as_edit(prob_mod),
    ).output
