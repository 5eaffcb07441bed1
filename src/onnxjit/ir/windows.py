"""Sliding windows over the spatial axes of `[batch, channels, *spatial]`, and convolution."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.dtypes import DType
from onnxjit.ir.graph import Tensor
from onnxjit.ir.reductions import contract
from onnxjit.ir.trace import as_symbol, named, require, static_int
from onnxjit.ir.views import as_size, pad, reindex, reshape, with_shape

_LARGEST_ATTRIBUTE = 2**31 - 1
"""Strides, dilations and pads up to this keep index arithmetic within 64 bits."""


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis. It stops `count` times, from `before` outside."""

    size: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim
    count: Dim

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1


def spatial(x: Tensor) -> Shape:
    """The sizes after the batch and the channels."""
    if x.rank < 3:
        problem = f"its input has rank {x.rank}, but needs at least 3."
        raise ModelError(problem, "feed an input shaped [batch, channels, *spatial].")
    return x.shape[2:]


def per_axis(values: Sequence[int] | None, count: int, name: str, least: int = 1) -> Sequence[int]:
    """An attribute that has `count` values, none below `least`, which is also their default."""
    if not values:
        return [least] * count
    if len(values) != count or min(values) < least or max(values) > _LARGEST_ATTRIBUTE:
        needed = f"{count} values from {least} to {_LARGEST_ATTRIBUTE}"
        raise ModelError(
            f"{name} is {list(values)}, but needs {needed}.", "export the model again."
        )
    return values


def check_kernel(sizes: Sequence[Dim], rank: int) -> None:
    """Refuses a kernel that is empty, or that has other than `rank` spatial axes."""
    if len(sizes) != rank:
        problem = f"its kernel has {len(sizes)} spatial axes, but its input has {rank}."
        raise ModelError(problem, "feed an input shaped [batch, channels, *spatial].")
    problem = f"its kernel has shape {{}}, but needs sizes from 1 to {_LARGEST_ATTRIBUTE}."
    for size in sizes:
        fits = dims.within(size, 1, _LARGEST_ATTRIBUTE + 1)
        require(fits, problem, tuple(sizes), fix="correct the shape of the kernel.")


def plan_windows(
    extents: Sequence[Dim],
    sizes: Sequence[Dim],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    *,
    ceil_mode: bool = False,
) -> list[Window]:
    """The windows that ONNX's convolution and pooling attributes describe."""
    rank = len(extents)
    check_kernel(sizes, rank)
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads = per_axis(pads, 2 * rank, "pads", 0)
    windows = []
    for axis, (extent, size, stride, dilation) in enumerate(
        zip(extents, sizes, strides, dilations)
    ):
        span = (size - 1) * dilation + 1
        before: Dim
        after: Dim
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            count = dims.ceil_div(extent, stride)
            missing = dims.larger((count - 1) * stride + span - extent, 0)
            before = (missing + (auto_pad == "SAME_LOWER")) // 2
            after = missing - before
        elif auto_pad in ("NOTSET", "VALID", ""):
            before, after = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[rank + axis])
            room = extent + before + after - span
            count = room // stride + 1
            if ceil_mode and auto_pad != "VALID":
                # No window may start in the padding at the end.
                starts = dims.ceil_div(extent + before, stride)
                count = dims.smaller(dims.ceil_div(room, stride) + 1, starts)
        else:
            fix = "use NOTSET, VALID, SAME_UPPER or SAME_LOWER."
            raise ModelError(f"auto_pad is {auto_pad!r}.", fix)
        count = as_size(count, "the input is smaller than the kernel: an output size")
        windows.append(Window(size, stride, dilation, before, after, _plausible(count)))
    return windows


def _plausible(count: Dim) -> Dim:
    """A network with great strides gets long inputs, so its sizes must not look tiny to schedules.

    They go by `dims.typical`, which puts 320 samples to a frame at less than one frame.
    """
    looks_tiny = dims.typical(count) < 4 and dims.bounds(count)[1] > 2**31
    return as_symbol(count) if looks_tiny else count


def slide(x: Tensor, windows: Sequence[Window], fill: Tensor | float = 0) -> Tensor:
    """A view of `[*leading, *spatial]` as `[*leading, *stops, *window]`, with `fill` outside."""
    rank = len(windows)
    leading = x.rank - rank
    widths = [(w.before, overhang(w, extent)) for w, extent in zip(windows, x.shape[leading:])]

    def source(*at: Dim) -> list[Dim]:
        stops, taps = at[leading : leading + rank], at[leading + rank :]
        moved = (s * w.stride + t * w.dilation for s, t, w in zip(stops, taps, windows))
        return [*at[:leading], *moved]

    shape = [*x.shape[:leading], *(w.count for w in windows), *(w.size for w in windows)]
    return reindex(pad(x, widths, fill), shape, source)


def overhang(window: Window, extent: Dim) -> Dim:
    """Padding at the end that covers the last window, which `ceil_mode` lets stick out."""
    fitting = (extent + window.before + window.after - window.span) // window.stride + 1
    if window.count in (fitting, dims.larger(fitting, 0), _plausible(named(fitting))):
        return window.after
    reach = (window.count - 1) * window.stride + window.span - window.before - extent
    return dims.larger(reach, window.after)


def convolve(
    x: Tensor,
    weights: Tensor,
    windows: Sequence[Window],
    groups: int = 1,
    dtype: DType | None = None,
    fill: Tensor | float = 0,
) -> Tensor:
    """Convolves with `[filters, channels / groups, *window]`, giving `[batch, filters, *stops]`."""
    batch, channels, *extents = x.shape
    filters, depth = (static_int(size, "the shape of a kernel") for size in weights.shape[:2])
    problem = f"its input has {{}} channels and it has {filters} filters in {groups} groups"
    fits = dims.same(channels, depth * groups) * int(groups > 0 and filters % groups == 0)
    fix = "feed an input shaped [batch, channels, *spatial], with the model's number of channels."
    require(fits, f"{problem} of {depth} channels.", channels, fix=fix)
    x = with_shape(x, [batch, depth * groups, *extents], "the input")
    patches = slide(reshape(x, [batch, groups, 1, depth, *extents]), windows, fill)
    rank = len(windows)
    kernel = reshape(
        weights, [1, groups, filters // groups, depth, *[1] * rank, *weights.shape[2:]]
    )
    result = contract(patches, kernel, [3, *range(4 + rank, 4 + 2 * rank)], dtype)
    return reshape(result, [batch, filters, *(w.count for w in windows)])
