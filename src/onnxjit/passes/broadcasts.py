"""Work on what a broadcast repeats is done once, as for a mask or for a batch of equal queries."""

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.graph import Node, Tensor
from onnxjit.ir.scalars import LAID_OUT
from onnxjit.ir.trace import emit
from onnxjit.ir.views import expand, replaced


def compute_before_broadcasting(node: Node) -> Tensor | None:
    (result,), kind = node.outputs, node.primitive
    match kind:
        case p.Map() | p.Reduce() | p.Contract() if kind != p.Map(LAID_OUT):
            fixed = 0
        # With a batch of none, an empty table is never read.
        case p.Gather() if dims.bounds(node.inputs[0].size)[0] > 0:
            fixed = 1
        case _:
            return None
    operands, shape = list(node.inputs[fixed:]), result.shape
    for axis, size in enumerate(result.shape):
        if size != 1 and all(_repeats(x, axis) for x in operands):
            operands, shape = [_once(x, axis) for x in operands], replaced(shape, axis, 1)
    if shape == result.shape:
        return None
    return expand(emit(kind, [*node.inputs[:fixed], *operands], result.dtype, shape), result.shape)


def _repeats(x: Tensor, axis: int) -> bool:
    while x.shape[axis] != 1:
        if not (behind := _axes_behind(x, axis)):
            return behind is not None
        x, axis = x.node.inputs[0], behind[0]
    return True


def _once(x: Tensor, axis: int) -> Tensor:
    """An `x` that repeats along `axis`, with a size of 1 there."""
    if x.shape[axis] == 1:
        return x
    (source,), view, shape = x.node.inputs, x.node.primitive, replaced(x.shape, axis, 1)
    for behind in _axes_behind(x, axis) or ():
        source = _once(source, behind)
    if isinstance(view, p.Reindex):
        at = {p.axes_of(x.shape)[axis]: 0}
        view = p.Reindex(tuple(dims.substitute(index, at) for index in view.source))
    return emit(view, [source], x.dtype, shape)


def _axes_behind(x: Tensor, axis: int) -> list[int] | None:
    """Which axis of its input a view shows as `axis`, if any. Anything less plain gives None."""
    view = x.node.primitive
    if isinstance(view, p.Reshape):
        shape = x.node.inputs[0].shape
        return [a for a in range(len(shape)) if _cut(shape, a) == _cut(x.shape, axis)][:1] or None
    if not isinstance(view, p.Reindex) or view.valid != 1:
        return None
    own = p.axes_of(x.shape)
    sizes: dict[Dim, Dim] = dict(zip((0, *own), (1, *x.shape)))
    if any(sizes.get(index) != size for index, size in zip(view.source, x.node.inputs[0].shape)):
        return None
    found = [a for a, index in enumerate(view.source) if index is own[axis]]
    return found if len(found) <= 1 else None


def _cut(shape: Shape, axis: int) -> Shape:
    return dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])
