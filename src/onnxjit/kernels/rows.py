"""Finds kernels that work on the same rows, such as the steps of a norm, a softmax or attention."""

from collections.abc import Iterable, Mapping

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.kernels import nests, scalar
from onnxjit.kernels.program import Chain, Gemm, Kernel, Loops, Rows, Store, extent, trips
from onnxjit.kernels.scalar import Buffer, Choose, Fold, Load, Scalar, is_constant

_LONGEST_ROW = 16384
"""Longer rows fall out of the cache anyway, and each stage is then better shared among threads."""

_MOST_STAGES = 16
_CACHED_WEIGHT_BYTES = 320 << 10


def as_rows(first: Kernel, second: Kernel) -> Rows | None:
    if not isinstance(first, Store | Rows) or not isinstance(second, Store | Rows):
        return None
    counts = [count for kernel in (first, second) if (count := _row_count(kernel)) is not None]
    if not counts:
        return None
    row = dims.index("r", counts[0])
    before, after = _stages(first, row), _stages(second, row)
    if not before or not after or len(before + after) > _MOST_STAGES:
        return None
    # A lone symbol is often a batch of one, whose rows are whole signals that threads must share.
    works = [_work(stage) for stage in before + after]
    long = dict.fromkeys(dims.symbols_in(works), 2048) if isinstance(counts[0], Symbol) else {}
    if any(dims.typical(dims.substitute(work, long)) > _LONGEST_ROW for work in works):
        return None
    lengths = row_lengths(before, row)
    if not _stays_in_row((stage.value for stage in after), row, lengths):
        return None
    return Rows(row, before + after)


def _row_count(kernel: Store | Rows) -> Dim | None:
    if isinstance(kernel, Rows):
        return extent(kernel.row)
    return trips(kernel.loops) if is_row_fold(kernel) else None


def is_row_fold(kernel: Kernel) -> bool:
    return isinstance(kernel, Store) and nests.folds_along_rows(kernel)


def _work(stage: Store) -> Dim:
    return trips(stage.loops + (stage.fold.loops if stage.fold else ()))


def _stages(kernel: Store | Rows, row: Symbol) -> tuple[Store, ...]:
    """The kernel with its outer loops replaced by `row`, if they have that many trips."""
    if isinstance(kernel, Rows):
        return kernel.stages if kernel.row is row else ()
    store, count = kernel, 0
    while (covered := trips(store.loops[:count])) != extent(row):
        if count == len(store.loops):
            return ()
        loop = store.loops[count]
        inner = dims.exact_quotient(covered * extent(loop), extent(row))
        if inner is not None and (pair := nests.split(loop, inner)):
            loops = (*store.loops[:count], *pair, *store.loops[count + 1 :])
            store = store.substituted(loops, {loop: pair[0] * inner + pair[1]})
        count += 1
    # Neighbouring windows share their loads, which is worth more than a row in the cache.
    if store.fold and _slides(store.fold, store.loops[:count]):
        return ()
    outer = store.loops[:count]
    apart = dict(zip(outer, dims.unflatten(row, map(extent, outer))))
    stage = store.substituted(store.loops[count:], apart)
    keeps_its_vectors = (
        stage.loops or not store.loops or not stage.fold or nests.folds_along_rows(store)
    )
    return (stage,) if keeps_its_vectors else ()


def _slides(fold: Fold, pixels: Loops) -> bool:
    """Whether it folds a window of several pixels, which moves with the last of `pixels`."""
    if not (fold.loops and pixels):
        return False
    steps = (
        [dims.stride(x.offset, loop) for loop in (fold.loops[-1], pixels[-1])]
        for x in scalar.loads(fold.body)
    )
    return any(tap == pixel and tap not in (None, 0, 1) for tap, pixel in steps)


def row_lengths(stages: Iterable[Store], row: Symbol) -> dict[Buffer, Dim | None]:
    """For each stage's buffer, the length of a row, or None unless rows are whole and in order."""
    lengths: dict[Buffer, Dim | None] = {}
    for stage in stages:
        length, buffer = trips(stage.loops), stage.target.buffer
        in_order = extent(row) == 1 or dims.stride(stage.target.offset, row) == length
        lengths[buffer] = length if in_order and buffer.size == extent(row) * length else None
    return lengths


def _stays_in_row(
    values: Iterable[Scalar], row: Symbol, lengths: Mapping[Buffer, Dim | None]
) -> bool:
    """A load that is in bounds on the first row and the last, and moves a row each time, must."""
    for x in scalar.walk(*values):
        if isinstance(x, Choose) and dims.depends(x.condition, row):
            return False
        if isinstance(x, Load) and x.buffer in lengths:
            length = lengths[x.buffer]
            if length is None or not (extent(row) == 1 or dims.stride(x.offset, row) == length):
                return False
    return True


def as_feed_forward(first: Kernel, last: Kernel) -> Chain | None:
    """Two products with weights, and nothing between them."""
    if not isinstance(first, Gemm) or not isinstance(last, Gemm):
        return None
    if not (is_constant(first.right) and is_constant(last.right)):
        return None
    return as_chain(first, Rows(dims.index("r", trips((first.batch, first.row))), ()), last)


def as_chain(first: Kernel, middle: Kernel, last: Gemm) -> Chain | None:
    """One kernel, if each row of `last` needs just the same row of `first`, through `middle`."""
    if not isinstance(first, Gemm) or not isinstance(middle, Rows) or last.taps:
        return None
    if first.scales or last.scales or first.window or last.window:
        return None
    # Each block of rows goes through all the weights, so they have to stay in the cache.
    loads = scalar.loads(*(gemm.right for gemm in (first, last) if is_constant(gemm.right)))
    if sum(dims.typical(x.buffer.size) * x.dtype.itemsize for x in loads) > _CACHED_WEIGHT_BYTES:
        return None
    batch, row, count = first.batch, first.row, extent(first.row)
    if (batch, row) != (last.batch, last.row) or extent(middle.row) != extent(batch) * count:
        return None
    position = dims.flatten([batch if extent(batch) != 1 else 0, row], [extent(batch), count])
    scores, width = first.epilogue.target, extent(first.column)
    lengths = {scores.buffer: width, **row_lengths(middle.stages, middle.row)}
    weights = last.left
    if (
        scores.offset != position * width + first.column
        or not _stays_in_row((stage.value for stage in middle.stages), middle.row, lengths)
        or not isinstance(weights, Load)
        or None in lengths.values()
        or lengths.get(weights.buffer) != extent(last.run)
        or weights.offset != position * extent(last.run) + last.run
        or any(load.buffer in lengths for load in scalar.loads(last.right, last.epilogue.value))
    ):
        return None
    private = (scores.buffer, weights.buffer)
    inner = tuple(buffer for buffer in lengths if buffer not in private)
    return Chain(first, Rows(middle.row, middle.stages, inner), last, tuple(dict.fromkeys(private)))
