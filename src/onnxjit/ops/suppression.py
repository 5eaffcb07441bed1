"""Non-maximum suppression, as a loop over the classes around a loop over the boxes that win."""

import math

from onnxjit.ir import dims
from onnxjit.ir.control import loop, loop_while
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import BOOL, INT64
from onnxjit.ir.elementwise import as_tensor, full, maximum, minimum, where
from onnxjit.ir.graph import Operand, Tensor
from onnxjit.ir.indexing import gather, take, to_dim, true_positions
from onnxjit.ir.reductions import argsort, reduce
from onnxjit.ir.views import concat, expand, positions, reshape, select, stack, with_shape
from onnxjit.ops.registry import op


def _survivors(edges: list[Tensor], limit: Dim, overlap: Operand) -> Tensor:
    """The places of the boxes, best first, that no better survivor covers by over `overlap`."""
    top, left, bottom, right = edges
    (count,), areas = top.shape, (bottom - top) * (right - left)
    places = positions([count], 0)

    def pick(_: Symbol, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        _going, alive, best = states
        height = minimum(bottom, take(bottom, best)) - maximum(top, take(top, best))
        width = minimum(right, take(right, best)) - maximum(left, take(left, best))
        shared = maximum(height, 0) * maximum(width, 0)
        covered = shared / (areas + take(areas, best) - shared) > overlap
        alive = alive & ~covered & (places > best)
        following = reduce("min", where(alive, places, count), 0, keep=False)
        return [following < count, alive, following], [best]

    start = [as_tensor(count, INT64) > 0, full([count], True, BOOL), full([], 0, INT64)]
    return loop_while(limit, start, pick)[1][0]


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor | None,
    iou_threshold: Tensor | None,
    score_threshold: Tensor | None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    batch, classes, count = scores.shape
    boxes = with_shape(boxes, [batch, count, 4], "the boxes")
    a, b, c, d = (select(boxes, 2, column) for column in range(4))
    if center_point_box:
        edges = [a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5]
    else:
        edges = [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]
    most = 0 if limit is None else to_dim(limit, low=0)
    overlap = 0 if iou_threshold is None else reshape(iou_threshold, ())
    scores = reshape(scores, [batch * classes, count])
    wanted = (
        scores >= -math.inf if score_threshold is None else scores > reshape(score_threshold, ())
    )
    groups = true_positions(reduce("max", wanted, 1, keep=False))

    def suppress(trip: Symbol, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        group = to_dim(select(groups, 0, trip), low=0)
        row, each = as_tensor(group, INT64), dims.larger(classes, 1)
        image, label = as_tensor(group // each, INT64), as_tensor(group % each, INT64)
        candidates = true_positions(gather(wanted, [row, positions([count], 0)]))
        ranked = take(candidates, argsort(gather(scores, [row, candidates]), 0, descending=True))
        kept = take(ranked, _survivors([gather(x, [image, ranked]) for x in edges], most, overlap))
        rows = stack([expand(image, kept.shape), expand(label, kept.shape), kept], 1)
        return [concat([states[0], rows], 0)], []

    return loop(groups.shape[0], [full([0, 3], 0, INT64)], suppress)[0][0]
