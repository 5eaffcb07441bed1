"""Pooling over windows, and over whole images."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.composites import widen
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import INT64, DType, extremes, is_float
from onnxjit.ir.elementwise import apply, cast, equal, full, maximum, sqrt, where
from onnxjit.ir.graph import Operand, Tensor
from onnxjit.ir.indexing import checked_indices, scatter, to_dims
from onnxjit.ir.primitives import Combiner
from onnxjit.ir.reductions import mean, reduce
from onnxjit.ir.views import as_size, iota, require_countable, reshape, unsqueeze, with_shape
from onnxjit.ir.windows import Window, overhang, per_axis, plan_windows, slide, spatial
from onnxjit.ops.convolution import Ints
from onnxjit.ops.registry import op


def pool(combiner: Combiner, x: Tensor, windows: Sequence[Window], fill: float = 0) -> Tensor:
    """Joins the elements in each window over the last axes of `x`."""
    return reduce(combiner, slide(x, windows, fill), range(-len(windows), 0), keep=False)


def _largest(dtype: DType) -> Combiner:
    return "fmax" if is_float(dtype) else "max"


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    output_count: int = 1,
) -> list[Tensor]:
    windows = plan_windows(
        spatial(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode=bool(ceil_mode)
    )
    y = pool(_largest(x.dtype), x, windows, extremes(x.dtype)[0])
    if output_count < 2:
        return [y]
    return [y, _winners(x, y, windows, column_major=bool(storage_order))]


def _winners(x: Tensor, y: Tensor, windows: Sequence[Window], *, column_major: bool) -> Tensor:
    """Where in all of `x` each maximum `y` first occurs within its window."""
    extents, lowest = spatial(x), extremes(x.dtype)[0]
    best = reshape(y, [*y.shape, *[1] * len(windows)])
    # A window of nothing but NaN has the lowest value as its maximum, which none of them equals.
    found = equal(slide(x, windows, lowest), best) | equal(best, lowest)
    places = slide(iota(extents, lambda *at: dims.flatten(at, extents)), windows, dims.LARGEST)
    first = reduce("min", where(found, places, dims.LARGEST), range(-len(windows), 0), keep=False)
    if column_major:
        rest, first = first, full((), 0, INT64)
        for extent in reversed(extents):
            first, rest = first * extent + apply("rem", rest, extent), rest / extent
    planes = (*x.shape[:2], *[1] * len(windows))
    return first + iota(planes, lambda *at: dims.flatten(at, planes)) * dims.product(extents)


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = plan_windows(
        spatial(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode=bool(ceil_mode)
    )
    total = pool("add", widen(x), windows)
    count = full((), 1, total.dtype)
    for window, extent in zip(windows, spatial(x)):
        counted = _counted(window, extent, total.dtype, padding=bool(count_include_pad))
        count = unsqueeze(count, -1) * counted
    return cast(total / count, x.dtype)


def _counted(window: Window, extent: Dim, dtype: DType, *, padding: bool) -> Operand:
    """How many elements an average counts along one axis, at each stop.

    What `ceil_mode` lets stick out beyond the padding does not count, as in PyTorch. For dilated
    windows, which PyTorch lacks, ONNX's conformance data counts it as more padding.
    """
    if padding and window.dilation > 1:
        return window.size
    if padding:
        extent += window.before + window.after
        window = replace(window, before=0, after=0)
    if window.before == 0 and overhang(window, extent) == 0:
        return window.size
    return maximum(pool("add", full([extent], 1, dtype), [window]), 1)


def lp_norm(x: Tensor, p: float, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm of each group of elements that `add_up` sums."""
    if p <= 0:
        raise ModelError(f"p is {p}.", "use a p above 0.")
    if p == 1:
        return add_up(abs(x))
    if p == 2:
        return sqrt(add_up(x * x))
    return apply("pow", add_up(apply("pow", abs(x), p)), 1 / p)


@op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    windows = plan_windows(
        spatial(x), kernel_shape, strides, dilations, pads, auto_pad, ceil_mode=bool(ceil_mode)
    )
    return cast(lp_norm(widen(x), p, lambda terms: pool("add", terms, windows)), x.dtype)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce(_largest(x.dtype), x, range(2, x.rank))


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return cast(lp_norm(widen(x), p, lambda terms: reduce("add", terms, range(2, x.rank))), x.dtype)


@op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if output_shape is None:
        rank = len(spatial(x))
        sizes, steps = (
            per_axis(kernel_shape, rank, "kernel_shape"),
            per_axis(strides, rank, "strides"),
        )
        pads = per_axis(pads, 2 * rank, "pads", 0)
        axes = zip(spatial(x), sizes, steps, pads, pads[rank:])
        shape = (*x.shape[:2], *((n - 1) * step + size - a - b for n, size, step, a, b in axes))
    else:
        shape = to_dims(with_shape(output_shape, [x.rank], "the output shape"))
    shape = tuple(as_size(size, "an output size") for size in shape)
    require_countable(shape)
    length = dims.product(shape)
    places = checked_indices(with_shape(indices, x.shape, "the indices"), length)
    return reshape(scatter(full([length], 0, x.dtype), [places], x), shape)
