"""ConvTranspose and Col2Im, which spread each input element over a window of the output.

Both are computed from the output's side, where only every few taps reach a given element.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.errors import ModelError
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import BOOL
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dims
from onnxjit.ir.reductions import reduce
from onnxjit.ir.trace import constant, require, static_int
from onnxjit.ir.views import as_size, reindex, reshape, with_shape
from onnxjit.ir.windows import Window, check_kernel, convolve, per_axis, plan_windows, spatial
from onnxjit.ops.arguments import one_of
from onnxjit.ops.convolution import Ints, add_bias, shaped_kernel
from onnxjit.ops.registry import op


@dataclass(frozen=True)
class _Spread:
    """One axis, on which input `i` reaches output `i * stride + tap * dilation - before`.

    Taps that are `period` apart form a phase. Each output hears from one phase at most: its j-th
    tap brings the input at `stop - j * gap`.
    """

    size: Dim
    stride: int
    dilation: int
    before: Dim
    length: Dim

    @property
    def spacing(self) -> int:
        """How far apart the outputs are that anything reaches."""
        return math.gcd(self.stride, self.dilation)

    @property
    def period(self) -> int:
        return self.stride // self.spacing

    @property
    def gap(self) -> int:
        return self.dilation // self.spacing

    @property
    def phases(self) -> Dim:
        return dims.smaller(self.period, self.size)

    @property
    def taps(self) -> Dim:
        return dims.ceil_div(self.size, self.period)

    @property
    def first_stop(self) -> Dim:
        return dims.ceil_div(
            self.before // self.spacing - (self.period - 1) * self.gap, self.period
        )

    def locate(self, output: Dim) -> tuple[Dim, Dim]:
        """An output's phase and stop. If nothing reaches it, the phase is past the last."""
        place, stray = (output + self.before) // self.spacing, (output + self.before) % self.spacing
        phase = place * pow(self.gap, -1, self.period) % self.period
        return phase + stray * self.size, (place - phase * self.gap) // self.period

    def window(self, extent: Dim) -> Window:
        """The ordinary window, over reversed taps, that makes just the stops that are needed."""
        count = (self.before + self.length - 1) // self.stride + 1 - self.first_stop
        before = (self.taps - 1) * self.gap - self.first_stop
        after = count + self.first_stop - extent
        return Window(self.taps, 1, self.gap, before, after, dims.larger(count, 0))


def _phase_filters(weights: Tensor, spreads: Sequence[_Spread], groups: int) -> Tensor:
    """`[channels, filters / groups, *window]` as a kernel with each phase of each filter."""
    channels, filters = (static_int(n, "the shape of a kernel") for n in weights.shape[:2])
    if groups < 1 or channels % groups:
        problem = f"its {channels} channels do not divide into {groups} groups."
        raise ModelError(problem, "export the model again.")
    rank, depth = len(spreads), channels // groups

    def source(group: Dim, *at: Dim) -> list[Dim]:
        phases, (own, channel), taps = at[:rank], at[rank : rank + 2], at[rank + 2 :]
        moved = (p + (s.taps - 1 - t) * s.period for s, p, t in zip(spreads, phases, taps))
        return [group * depth + channel, own, *moved]

    outer = [groups, *(s.phases for s in spreads), filters]
    inner = [depth, *(s.taps for s in spreads)]
    kernel = reindex(weights, [*outer, *inner], source, constant(0, weights.dtype))
    return reshape(kernel, [dims.product(outer), *inner])


def _convolve_transposed(
    x: Tensor, weights: Tensor, spreads: Sequence[_Spread], groups: int
) -> Tensor:
    """One ordinary convolution makes every phase as more channels. Views then interleave them."""
    windows = [spread.window(extent) for spread, extent in zip(spreads, spatial(x))]
    y = convolve(x, _phase_filters(weights, spreads, groups), windows, groups)
    batch, filters, lengths = x.shape[0], weights.shape[1], [s.length for s in spreads]
    y = reshape(y, [batch, groups, *(s.phases for s in spreads), filters, *y.shape[2:]])

    def source(image: Dim, group: Dim, own: Dim, *at: Dim) -> list[Dim]:
        phases, stops = zip(*map(_Spread.locate, spreads, at))
        moved = (stop - spread.first_stop for spread, stop in zip(spreads, stops))
        return [image, group, *phases, own, *moved]

    dense = all(spread.phases == spread.stride for spread in spreads)
    y = reindex(
        y, [batch, groups, filters, *lengths], source, None if dense else constant(0, y.dtype)
    )
    return reshape(y, [batch, groups * filters, *lengths])


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    one_of("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    weights, sizes = shaped_kernel(weights, kernel_shape)
    rank = len(spatial(x))
    check_kernel(sizes, rank)
    if output_shape:
        # Some exporters start it with the batch and the channels.
        given = output_shape[2:] if len(output_shape) == x.rank else output_shape
        output_shape = per_axis(given, rank, "output_shape", 0)
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    pads = per_axis(None if auto_pad == "VALID" else pads, 2 * rank, "pads", 0)
    extra = per_axis(output_padding, rank, "output_padding", 0)
    spreads = []
    for axis, (extent, own) in enumerate(zip(spatial(x), sizes)):
        size, stride = static_int(own, "the shape of a kernel"), strides[axis]
        whole = (extent - 1) * stride + (size - 1) * dilations[axis] + 1 + extra[axis]
        before: Dim = pads[axis]
        length = whole - before - pads[rank + axis]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis] if output_shape else extent * stride
            before = (dims.larger(whole - length, 0) + (auto_pad != "SAME_UPPER")) // 2
        length = as_size(length, "an output size")
        spreads.append(_Spread(size, stride, dilations[axis], before, length))
    return add_bias(_convolve_transposed(x, weights, spreads, group), bias)


def _checked_product(sizes: Sequence[Dim], what: str) -> Dim:
    """A product that wrapped around could pass for the size of a small input."""
    product: Dim = 1
    for size in sizes:
        fits = dims.at_most(product, dims.LARGEST // dims.larger(size, 1))
        fix = "use a smaller image, block and pads."
        require(fits, f"it would have {{}} {what}, which is too many.", tuple(sizes), fix=fix)
        product *= size
    return product


@op("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    extents = [as_size(size, "an image size") for size in to_dims(image_shape)]
    sizes = [as_size(size, "a block size") for size in to_dims(block_shape)]
    windows = plan_windows(extents, sizes, strides, dilations, pads)
    (batch, rows, _), counts = x.shape, [w.count for w in windows]
    area = _checked_product(sizes, "elements in a block")
    problem = "its {} rows do not divide into blocks of {}."
    fix = "feed an input shaped [batch, channels * block elements, blocks]."
    require(dims.same(rows % area, 0), problem, rows, tuple(sizes), fix=fix)
    x = with_shape(x, [batch, rows, _checked_product(counts, "blocks")], "the input")
    rank, channels = len(windows), rows // area
    spreads = [_Spread(w.size, w.stride, w.dilation, w.before, n) for w, n in zip(windows, extents)]

    def source(image: Dim, channel: Dim, *at: Dim) -> list[Dim]:
        phases, stops = zip(*map(_Spread.locate, spreads, at[:rank]))
        taps = (phase + j * s.period for s, phase, j in zip(spreads, phases, at[rank:]))
        blocks = (stop - j * s.gap for s, stop, j in zip(spreads, stops, at[rank:]))
        return [image, channel, *taps, *blocks]

    shape = [batch, channels, *extents, *(spread.taps for spread in spreads)]
    blocks = reshape(x, [batch, channels, *sizes, *counts])
    terms = reindex(blocks, shape, source, constant(0, x.dtype))
    return reduce("max" if x.dtype == BOOL else "add", terms, range(-rank, 0), keep=False)
