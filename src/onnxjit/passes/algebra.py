"""Rules that do the same work more cheaply or exactly. Each says what makes it right."""

import numpy as np

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.composites import log_partition
from onnxjit.ir.dtypes import FLOAT32, FLOAT64, INT64, Array, is_float, is_integer
from onnxjit.ir.elementwise import cast, erf, where
from onnxjit.ir.graph import Node, Tensor
from onnxjit.ir.indexing import gather
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, emit
from onnxjit.ir.views import expand, positions, replaced, reshape, transpose

_WORTH_SHARING = 1 << 14
"""A reduction over more elements than this is worth spreading over threads."""

_SMALL_TABLE_BYTES = 1 << 15


def operands(x: Tensor, function: str) -> tuple[Tensor, ...]:
    """The operands of `x` if that scalar function made it, and otherwise none."""
    return x.node.inputs if x.node.primitive == p.Map(function) else ()


def stored(x: Tensor) -> Array | None:
    source = x.node.primitive
    return source.array if isinstance(source, p.Constant) else None


def unviewed(x: Tensor) -> Tensor:
    while isinstance(x.node.primitive, p.Reshape):
        x = x.node.inputs[0]
    return x


def _as_product(x: Tensor) -> Tensor | None:
    """A quotient by an ordinary constant as a product, which may differ in the last bit."""
    if x.dtype != FLOAT32 or not (pair := operands(x, "div")):
        return None
    divisor = stored(pair[1])
    if divisor is None or not ((np.abs(divisor) > 1e-30) & (np.abs(divisor) < 1e30)).all():
        return None
    return pair[0] * constant(1 / divisor)


def multiply_before_erf(node: Node) -> Tensor | None:
    """erf is approximated anyway, so its argument need not be rounded exactly."""
    if node.primitive != p.Map("erf") or (argument := _as_product(node.inputs[0])) is None:
        return None
    return erf(argument)


def multiply_after_contraction(node: Node) -> Tensor | None:
    """Scaled attention scores. A contraction's last bits already depend on its order of sums."""
    if node.primitive != p.Map("div"):
        return None
    contracted = isinstance(unviewed(node.inputs[0]).node.primitive, p.Contract)
    return _as_product(node.outputs[0]) if contracted else None


def log_partition_exactly(node: Node) -> Tensor | None:
    """A spelled-out log-softmax keeps tiny terms too. It must shift by the peak of its sum."""
    if node.primitive != p.Map("log"):
        return None
    total = node.inputs[0].node
    if not isinstance(kind := total.primitive, p.Reduce) or kind.combiner != "add":
        return None
    shifted = operands(total.inputs[0], "exp")
    if not shifted or not (pair := operands(shifted[0], "sub")):
        return None
    x, peak = pair
    if peak.node.primitive != p.Reduce("max", kind.axes) or peak.node.inputs[0] is not x:
        return None
    return log_partition(shifted[0], kind.axes)


def reduce_in_two_steps(node: Node) -> Tensor | None:
    """A long reduction over several axes leaves too few results for threads to share."""
    if not isinstance(kind := node.primitive, p.Reduce) or len(kind.axes) < 2:
        return None
    (x,) = node.inputs
    lengths = [x.shape[axis] for axis in kind.axes]
    if x.dtype not in (FLOAT32, FLOAT64):
        return None
    short = dims.bounds(lengths[-1])[1] < 16
    if short or dims.product(lengths[:-1]) == 1 or dims.typical(x.size) < _WORTH_SHARING:
        return None
    return reduce(kind.combiner, reduce(kind.combiner, x, kind.axes[-1]), kind.axes[:-1])


def one_hot_as_lookup(node: Node) -> Tensor | None:
    """A one-hot matrix picks rows of a table. The table must be finite, since 0 * inf is NaN."""
    if not isinstance(kind := node.primitive, p.Contract) or len(kind.axes) != 1:
        return None
    (axis,), (hot, table) = kind.axes, node.inputs
    flags = operands(unviewed(hot), "cast")
    sides = operands(flags[0], "equal") if flags else ()
    rows = stored(table)
    if not sides or rows is None or table.dtype != node.outputs[0].dtype:
        return None
    if not is_float(table.dtype) or not np.isfinite(rows).all():
        return None
    chosen, labels = sides if stored(sides[1]) is not None else sides[::-1]
    count, classes = rows.shape[axis], stored(labels)
    # The last axis of the comparison has to be the summed one, and to hold the classes alone.
    lined_up = hot.shape[axis:] == (count, *[1] * (hot.rank - axis - 1))
    if classes is None or not (lined_up and classes.size == count == labels.shape[-1]):
        return None
    if (
        chosen.shape[-1] != 1
        or not is_integer(chosen.dtype)
        or (classes.ravel() != np.arange(count)).any()
    ):
        return None
    index = reshape(expand(chosen, (*flags[0].shape[:-1], 1)), replaced(hot.shape, axis, 1))
    places = [index if a == axis else positions(table.shape, a) for a in range(table.rank)]
    wide = cast(index, INT64)
    return where((wide >= 0) & (wide < count), gather(table, places), 0)


def gather_before_decoding(node: Node) -> Tensor | None:
    """Looking rows up in a quantised table decodes only those rows."""
    if not isinstance(node.primitive, p.Gather):
        return None
    table, *indices = node.inputs
    if not isinstance(table.node.primitive, p.Map) or not _is_decoded(table):
        return None

    def picked(x: Tensor) -> Tensor:
        if not isinstance(x.node.primitive, p.Map):
            first = constant(np.zeros([1] * node.outputs[0].rank, np.int64))
            return gather(x, [first if size == 1 else i for size, i in zip(x.shape, indices)])
        parts = [picked(part) for part in x.node.inputs]
        shape = tuple(
            next((n for n in sizes if n != 1), 1) for sizes in zip(*(y.shape for y in parts))
        )
        return emit(x.node.primitive, parts, x.dtype, shape)

    return expand(picked(table), node.outputs[0].shape)


def transpose_before_gather(node: Node) -> Tensor | None:
    """Looking a small table up in the order of use spares each reader a transposing load."""
    if not isinstance(view := node.primitive, p.Reindex) or view.valid != 1:
        return None
    (x,), (result,) = node.inputs, node.outputs
    axes = p.axes_of(result.shape)
    if not isinstance(x.node.primitive, p.Gather) or set(view.source) != set(axes):
        return None
    table, *indices = x.node.inputs
    order = [view.source.index(axis) for axis in axes]
    permutes = x.rank == result.rank and tuple(x.shape[i] for i in order) == result.shape
    rows = stored(table)
    if not permutes or order[-1] == x.rank - 1 or rows is None or rows.nbytes > _SMALL_TABLE_BYTES:
        return None
    return gather(table, [transpose(index, order) for index in indices])


def _is_decoded(x: Tensor, depth: int = 8) -> bool:
    if not isinstance(x.node.primitive, p.Map):
        return stored(x) is not None
    return depth > 0 and all(_is_decoded(part, depth - 1) for part in x.node.inputs)
