"""A program: kernels, which are plain data, and the steps that order and connect them.

Every buffer is written once, by one kernel or in disjoint parts by several, apart from those that
`Scatter` updates and those that `Move` and `Append` fill. A kernel that writes to an input adds
to what is there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape, Symbol
from onnxjit.ir.dtypes import DType
from onnxjit.ir.graph import Node
from onnxjit.ir.primitives import Combiner
from onnxjit.kernels import scalar
from onnxjit.kernels.scalar import Apply, Buffer, Fold, Load, Product, Scalar

Loops = tuple[Symbol, ...]


def extent(loop: Symbol) -> Dim:
    assert loop.extent is not None
    return loop.extent


def trips(loops: Loops) -> Dim:
    return dims.product(map(extent, loops))


@dataclass(frozen=True)
class Store:
    """`for loops: target = value`. As a kernel it is pointwise, or a reduction if it folds."""

    loops: Loops
    target: Load
    value: Scalar

    @cached_property
    def fold(self) -> Fold | None:
        return next((x for x in scalar.walk(self.value) if isinstance(x, Fold)), None)

    def substituted(self, loops: Loops, values: Mapping[Symbol, Dim]) -> Store:
        target = scalar.substitute(self.target, values)
        assert isinstance(target, Load)
        return Store(loops, target, scalar.substitute(self.value, values))

    def mapped(self, change: Callable[[Scalar], Scalar]) -> Self:
        target = scalar.transform(self.target, change)
        assert isinstance(target, Load)
        return replace(self, target=target, value=scalar.transform(self.value, change))


@dataclass(frozen=True)
class Rows:
    """Runs all its stages on one row, then on the next, so that the row stays in the cache.

    A stage reads only its own row of what earlier stages wrote. Nothing outside reads `private`,
    so those buffers need room for just the current row.
    """

    row: Symbol
    stages: tuple[Store, ...]
    private: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Slide:
    """An axis of a window, whose next tap is what the result `dilation` further on starts with."""

    stop: int
    taps: int
    dilation: int


@dataclass(frozen=True)
class Window:
    """Says that a product is a convolution with unit strides.

    Its rows are the places in `stops`, and its depth is the taps of `axes`, then `channels`.
    """

    stops: Shape
    axes: tuple[Slide, ...]
    channels: int


@dataclass(frozen=True)
class Gemm:
    """For each batch, row and column, runs `epilogue` on the sum of `left * right` over the depth.

    The depth is `taps`, then `run`. `left` is a load that moves by one element along `run`, perhaps
    padded by a condition that ignores `run`: a convolution's taps are the places in its window.
    `left` ignores the column, and `right` the row. `scales` multiply the sum of each run, as in
    `primitives.BlockProduct`.
    """

    batch: Symbol
    row: Symbol
    column: Symbol
    taps: Loops
    run: Symbol
    left: Scalar
    right: Scalar
    dtype: DType
    epilogue: Store
    window: Window | None = None
    scales: tuple[Scalar, Scalar] | None = None

    def finished(self, product: Scalar) -> Store:
        """The epilogue, given where the sum is."""
        return self.epilogue.mapped(lambda x: product if isinstance(x, Product) else x)

    def as_fold(self) -> Store:
        """One row of the product and its epilogue, spelt out."""
        factors = tuple(scalar.cast(x, self.dtype) for x in (self.left, self.right))
        fold = Fold(self.dtype, "add", (*self.taps, self.run), Apply(self.dtype, "mul", factors))
        return replace(self.finished(fold), loops=(self.column,))


@dataclass(frozen=True)
class Chain:
    """Two products with row stages between, run a few rows at a time. `private` is as in `Rows`."""

    scores: Gemm
    rows: Rows
    mix: Gemm
    private: tuple[Buffer, ...]


@dataclass(frozen=True)
class Scatter:
    """A store whose target may repeat, so it runs in order, joining values with `combiner`."""

    store: Store
    combiner: Combiner | None


@dataclass(frozen=True)
class Scan:
    """A store that joins each value with those before it in its last loop."""

    store: Store
    combiner: Combiner


@dataclass(frozen=True)
class Sort:
    """Writes, for each of `rows` dense rows of `keys`, where its first `count` elements are."""

    keys: Buffer
    order: Buffer
    rows: Dim
    length: Dim
    count: Dim
    descending: bool


@dataclass(frozen=True)
class Descend:
    """`primitives.Descend` on dense `features`, into `leaves`.

    `nodes` has a `record` for each node: its threshold, its column, and the step to its children.
    """

    features: Buffer
    roots: Buffer
    nodes: Buffer
    record: DType
    leaves: Buffer


Kernel = Store | Rows | Gemm | Chain | Scatter | Scan | Sort | Descend


def stores(kernel: Kernel) -> tuple[Store, ...]:
    match kernel:
        case Store():
            return (kernel,)
        case Rows():
            return kernel.stages
        case Gemm():
            return (kernel.epilogue,)
        case Chain():
            return (kernel.scores.epilogue, *kernel.rows.stages, kernel.mix.epilogue)
        case Scatter() | Scan():
            return (kernel.store,)
    return ()


def private_buffers(kernel: Kernel) -> tuple[Buffer, ...]:
    if isinstance(kernel, Chain):
        return kernel.private + kernel.rows.private
    return kernel.private if isinstance(kernel, Rows) else ()


def products(kernel: Kernel) -> tuple[Gemm, ...]:
    if isinstance(kernel, Chain):
        return kernel.scores, kernel.mix
    return (kernel,) if isinstance(kernel, Gemm) else ()


def operations(kernel: Kernel) -> Dim:
    """The multiplications and additions in the kernel's matrix products and convolutions."""
    nests = [(x.batch, x.row, x.column, *x.taps, x.run) for x in products(kernel)]
    if isinstance(kernel, Store) and (fold := kernel.fold) and fold.factors:
        nests.append(kernel.loops + fold.loops)
    return 2 * dims.total(map(trips, nests))


@dataclass(eq=False)
class Step:
    def reads(self) -> list[Buffer]:
        return []

    def writes(self) -> list[Buffer]:
        return []

    def bodies(self) -> tuple[list[Step], ...]:
        return ()


@dataclass(eq=False)
class Launch(Step):
    """`origins` names the ONNX nodes whose work the kernel does."""

    kernel: Kernel
    origins: tuple[str, ...]

    _read: tuple[Kernel, list[Buffer]] | None = field(default=None, init=False, repr=False)

    def reads(self) -> list[Buffer]:
        # Fusion asks many times over, and finding out means walking every expression.
        if self._read is None or self._read[0] is not self.kernel:
            self._read = self.kernel, self._find_reads()
        return self._read[1]

    def _find_reads(self) -> list[Buffer]:
        match kernel := self.kernel:
            case Sort():
                return [kernel.keys]
            case Descend():
                return [kernel.features, kernel.roots, kernel.nodes]
        roots = [x for store in stores(kernel) for x in (store.value, *store.target.operands())]
        roots += [
            x for gemm in products(kernel) for x in (gemm.left, gemm.right, *(gemm.scales or ()))
        ]
        return list({load.buffer: 0 for load in scalar.loads(*roots)})

    def writes(self) -> list[Buffer]:
        match kernel := self.kernel:
            case Sort():
                return [kernel.order]
            case Descend():
                return [kernel.leaves]
        return [store.target.buffer for store in stores(kernel)]


@dataclass(eq=False)
class Verify(Step):
    """A node whose primitive is a Check or a Guard."""

    node: Node


@dataclass(eq=False)
class Read(Step):
    """Gives each symbol an element of an int64 buffer, clamped to its bounds."""

    source: Buffer
    symbols: tuple[Symbol, ...]

    def reads(self) -> list[Buffer]:
        return [self.source]


@dataclass(eq=False)
class Assign(Step):
    """Sets symbols, all at once."""

    values: dict[Symbol, Dim]


@dataclass(eq=False)
class CallHost(Step):
    """A node that needs Python, which is a Host or a Find, on dense buffers."""

    node: Node
    inputs: list[Buffer]
    outputs: list[Buffer]

    def reads(self) -> list[Buffer]:
        return self.inputs

    def writes(self) -> list[Buffer]:
        return self.outputs


@dataclass(eq=False)
class Move(Step):
    """Hands the memory of `source`, which is never read again, to `target`."""

    source: Buffer
    target: Buffer

    def reads(self) -> list[Buffer]:
        return [self.source]

    def writes(self) -> list[Buffer]:
        return [self.target]


@dataclass(eq=False)
class Append(Step):
    """Copies `source` to row `position` of `target`, which grows and keeps the rows before.

    Each pair in `steady` is a symbol for one of the row's sizes, and that size on this trip.
    """

    source: Buffer
    shape: Shape
    target: Buffer
    position: Symbol
    steady: dict[Symbol, Dim]
    origin: str

    def reads(self) -> list[Buffer]:
        return [self.source]

    def writes(self) -> list[Buffer]:
        return [self.target]


@dataclass(eq=False)
class Branch(Step):
    condition: Dim
    if_true: list[Step]
    if_false: list[Step]

    def bodies(self) -> tuple[list[Step], ...]:
        return self.if_true, self.if_false


@dataclass(eq=False)
class Repeat(Step):
    """Runs `body` while `trip` is below `limit` and `going` is true, filling `stacks`.

    Each trip hands `states` on to the next. Nothing else that it writes is read afterwards.
    """

    trip: Symbol
    limit: Dim
    going: Buffer
    body: list[Step]
    stacks: list[Buffer]
    states: list[Buffer]

    def reads(self) -> list[Buffer]:
        return [self.going]

    def writes(self) -> list[Buffer]:
        return self.stacks

    def bodies(self) -> tuple[list[Step], ...]:
        return (self.body,)


def every_step(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies():
            yield from every_step(body)


@dataclass
class Program:
    """Inputs and outputs are dense and row-major. No output is an input or another output."""

    inputs: dict[str, Buffer]
    steps: list[Step]
    outputs: list[tuple[Buffer, Shape]]
