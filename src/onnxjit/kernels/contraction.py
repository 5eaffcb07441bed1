"""Lowers a contraction: to a matrix product if each operand is reused, and otherwise to a fold."""

from collections.abc import Mapping

from onnxjit.ir import dims
from onnxjit.ir import primitives as p
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import is_float, widened
from onnxjit.ir.graph import Node, Tensor
from onnxjit.kernels import nests, scalar
from onnxjit.kernels.placement import expands
from onnxjit.kernels.program import Gemm, Loops, Slide, Store, Window, extent, trips
from onnxjit.kernels.scalar import (
    Apply,
    Buffer,
    Choose,
    Fold,
    Literal,
    Load,
    Product,
    Scalar,
    is_constant,
)
from onnxjit.kernels.values import Storage, Values, broadcast, source_index

_FEWEST_COLUMNS = 4
"""With fewer, most lanes of a product's vectors would be idle."""

NARROW_GROUPS = (4, 8, 16)
"""With so many filters to a group, a convolution runs best across the groups of each pixel."""

_SHORTEST_RUN = 8
"""Following a pointer for each tap costs too much if each leads to fewer elements."""


def lower_contraction(values: Values, node: Node, summed: tuple[int, ...]) -> Storage:
    (result,) = node.outputs
    shape = [a if b == 1 else b for a, b in zip(*(x.shape for x in node.inputs))]
    loops, index = nests.new_loops("i", shape)
    depth = tuple(loop for loop in loops if index.index(loop) in summed)
    kept = tuple(loop for loop in loops if loop not in depth)
    place = tuple(0 if axis in summed else i for axis, i in enumerate(index))
    (a, left), (b, right) = ((x, values.at(x, broadcast(x, index))) for x in node.inputs)
    if is_constant(left) and not is_constant(right):
        a, b, left, right = b, a, right, left

    columns = tuple(loop for loop in kept if loop not in left.symbols)
    rows = tuple(loop for loop in kept if loop in left.symbols - right.symbols)
    wide = widened(result.dtype)
    if (
        dims.typical(trips(columns)) < _FEWEST_COLUMNS
        or not (rows or is_constant(right))
        or not depth
        or trips(depth) == 0
    ):
        term = Apply(wide, "mul", (scalar.cast(left, wide), scalar.cast(right, wide)))
        total = nests.tidy_fold(Fold(wide, "add", depth, term))
        return values.write(result, kept, place, scalar.cast(total, result.dtype))

    batch = tuple(loop for loop in kept if loop not in rows + columns)
    # The groups of a convolution stay inside its pixels, like the channels that they are.
    groups_inside = is_constant(right) and len(rows) > 1
    narrow = bool(batch) and groups_inside and is_float(wide) and trips(columns) in NARROW_GROUPS
    shortest = min(NARROW_GROUPS) if narrow else _SHORTEST_RUN
    if not _has_long_runs(left, depth, shortest) or (groups_inside and _is_resampled(left, depth)):
        last, bare = depth + batch if narrow else depth, _channels(left, depth) >= shortest
        left = _rearranged(values, a, broadcast(a, index), last, without_padding=bare)
        # The copy may spell out axes along which the operand never changes.
        left = scalar.substitute(left, dict.fromkeys(columns, 0))
    outer = rows + batch if groups_inside else batch + rows
    order = [index.index(loop) for loop in outer + columns]
    storage = Storage.dense(Buffer(result.dtype, result.shape), result.shape, order)
    depth = nests.ordered_by(_padded_load(left), depth)
    window = _window(left, rows, depth)
    depth, (left, right, target) = _with_one_run(depth, left, right, storage.load(place))
    groups = {"g": batch, "m": rows, "n": columns}
    flat = [dims.index(name, trips(group)) for name, group in groups.items()]
    apart = {
        loop: at
        for whole, group in zip(flat, groups.values())
        for loop, at in zip(group, dims.unflatten(whole, map(extent, group)))
    }
    left, right, target = (scalar.substitute(x, apart) for x in (left, right, target))
    assert isinstance(target, Load)
    epilogue = Store((), target, scalar.cast(Product(wide), result.dtype))
    gemm = Gemm(
        flat[0], flat[1], flat[2], depth[:-1], depth[-1], left, right, wide, epilogue, window
    )
    values.launch(gemm, node.origin)
    return storage


def lower_block_product(values: Values, node: Node) -> Storage:
    (result,), (a, a_scales, b, b_scales) = node.outputs, node.inputs
    sizes = 1, *result.shape, *a.shape[1:]
    batch, row, column, block, run = map(dims.index, "gmnjk", map(dims.grouped, sizes))
    left = Storage.dense(values.dense(a), a.shape).load((row, block, run))
    scales = (
        values.strided(a_scales).load((row, block)),
        values.strided(b_scales).load((column, block)),
    )
    right = values.strided(b).load((column, block, run))
    storage = Storage.dense(Buffer(result.dtype, result.shape), result.shape)
    epilogue = Store((), storage.load((row, column)), Product(result.dtype))
    gemm = Gemm(
        batch, row, column, (block,), run, left, right, result.dtype, epilogue, None, scales
    )
    values.launch(gemm, node.origin)
    return storage


def _window(left: Scalar, rows: Loops, depth: Loops) -> Window | None:
    """The geometry of a convolution, if each tap but the last loop mirrors one of the rows'."""
    load, (*taps, channel) = _padded_load(left), depth
    used, channels = scalar.all_dims(left), extent(channel)
    if load is None or not taps or not isinstance(channels, int):
        return None
    axes: list[Slide] = []
    for tap in taps:
        count, step = extent(tap), dims.stride(load.offset, tap)
        for position, stop in enumerate(rows):
            move = dims.stride(load.offset, stop)
            dilation = None if step is None or move is None else dims.exact_quotient(step, move)
            if isinstance(dilation, int) and isinstance(count, int) and dilation > 0:
                by_tap, by_stop = {tap: tap + 1}, {stop: stop + dilation}
                if all(_shifted(dim, by_tap) == _shifted(dim, by_stop) for dim in used):
                    axes.append(Slide(position, count, dilation))
                    break
    if len({axis.stop for axis in axes}) < len(taps):
        return None
    return Window(tuple(map(extent, rows)), tuple(axes), channels)


def _shifted(dim: Dim, moves: Mapping[Symbol, Dim]) -> Dim:
    """`dim` after `moves`, simplified without regard to the loops' extents."""
    unbounded = {
        s: Symbol(s.text, -dims.LARGEST)
        for s in dims.symbols_in([dim, *moves.values()])
        if s.extent is not None
    }
    return dims.substitute(
        dim, {**unbounded, **{s: dims.substitute(to, unbounded) for s, to in moves.items()}}
    )


def _padded_load(value: Scalar) -> Load | None:
    if isinstance(value, Choose) and isinstance(value.if_false, Literal):
        value = value.if_true
    return value if isinstance(value, Load) and not value.lookups else None


def _run(left: Scalar, depth: Loops) -> Loops:
    """The last loops of `depth`, as far as they walk `left` one element at a time."""
    load = _padded_load(left)
    run: Loops = ()
    for loop in reversed(depth):
        guarded = isinstance(left, Choose) and dims.depends(left.condition, loop)
        if load is None or guarded or dims.stride(load.offset, loop) != trips(run):
            break
        run = (loop, *run)
    return run


def _has_long_runs(left: Scalar, depth: Loops, shortest: int) -> bool:
    run = _run(left, nests.ordered_by(_padded_load(left), depth))
    return len(run) == len(depth) or dims.typical(trips(run)) >= shortest


def _is_resampled(left: Scalar, depth: Loops) -> bool:
    """Whether taps move unevenly, as over an upsampled image. Winograd's method needs a copy."""
    load = _padded_load(left)
    return load is not None and any(dims.stride(load.offset, loop) is None for loop in depth)


def _channels(left: Scalar, depth: Loops) -> int:
    """For a padded image, the elements of a pixel that are summed. Otherwise 0."""
    if not isinstance(left, Choose) or not isinstance(left.if_false, Literal):
        return 0
    return dims.typical(trips(tuple(x for x in depth if not dims.depends(left.condition, x))))


def _with_one_run(depth: Loops, left: Scalar, *others: Scalar) -> nests.Nest:
    run = _run(left, depth)
    joined = dims.index("k", trips(run))
    apart = dict(zip(run, dims.unflatten(joined, map(extent, run))))
    taps = depth[: len(depth) - len(run)]
    return (*taps, joined), [scalar.substitute(x, apart) for x in (left, *others)]


def _rearranged(
    values: Values, operand: Tensor, index: Shape, depth: Loops, *, without_padding: bool
) -> Scalar:
    """`operand`, read from a copy that has the summed axes last.

    For a convolution the copy is of the image, not of its windows. With its padding, the taps of
    a line join into one run. Without, the copy is a plain transpose.
    """
    base, at = operand, index
    below, inner = operand, index
    while below not in values.storage and _is_plain_view(below.node):
        view = below.node
        below, inner = view.inputs[0], source_index(view, inner)
        if expands(view) and below.size != view.outputs[0].size:
            base, at = below, inner
            break
    if without_padding and base is not operand and _is_padding(base.node):
        base, at = base.node.inputs[0], source_index(base.node, at)

    def lateness(position: Dim) -> int:
        moving: frozenset[Symbol] = dims.symbols_in([position])
        summed = moving.intersection(depth)
        return len(summed) and 1 + all(s in depth or s.extent is None for s in moving)

    order = tuple(sorted(range(base.rank), key=lambda axis: lateness(at[axis])))
    with values.reading(base, values.copy(base, order)):
        return values.at(operand, index)


def _is_padding(node: Node) -> bool:
    return isinstance(node.primitive, p.Reindex) and node.primitive.valid != 1


def _is_plain_view(node: Node) -> bool:
    view = node.primitive
    return isinstance(view, p.Reshape) or (isinstance(view, p.Reindex) and view.valid == 1)
