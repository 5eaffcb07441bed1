"""Moves a pointwise kernel into the kernel that makes one of its operands."""

from dataclasses import replace

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.kernels import nests, scalar
from onnxjit.kernels.program import Gemm, Kernel, Loops, Store, extent, trips
from onnxjit.kernels.scalar import Choose, Load, Scalar

_FEWEST_CROSSED = 16

_LARGEST_EPILOGUE = 200
"""In subexpressions. It keeps a long chain of kernels from becoming one that is slow to compile."""


def with_epilogue(maker: Kernel, reader: Store) -> Kernel | None:
    """One kernel for both, if `reader` visits each element of `maker`'s result exactly once."""
    if reader.fold or not isinstance(maker, Gemm | Store):
        return None
    made = maker.epilogue if isinstance(maker, Gemm) else maker
    buffer = made.target.buffer
    reads = [load for load in scalar.loads(reader.value) if load.buffer is buffer]
    guarded = [x for x in scalar.walk(reader.value) if isinstance(x, Choose)]
    if (
        len({load.offset for load in reads}) != 1
        or any(load.lookups or load in scalar.loads(*guarded) for load in reads)
        or trips(reader.loops) != buffer.size
        or sum(1 for _ in scalar.walk(made.value, reader.value)) > _LARGEST_EPILOGUE
    ):
        return None
    place = _inverse(reads[0].offset, reader.loops, made.target.offset)
    if place is None:
        return None

    def inlined(x: Scalar) -> Scalar:
        return made.value if isinstance(x, Load) and x.buffer is buffer else x

    store = reader.substituted(made.loops, place).mapped(inlined)
    if isinstance(maker, Gemm):
        # Reading or writing across the product's rows is a job for a transposing kernel.
        moving = (x for x in scalar.loads(store.target, store.value) if x.buffer.array is None)
        crosses = any(dims.stride(x.offset, maker.column) not in (None, 0, 1) for x in moving)
        wide = (
            min(dims.typical(extent(loop)) for loop in (maker.row, maker.column)) >= _FEWEST_CROSSED
        )
        return None if crosses and wide else replace(maker, epilogue=store)
    # A fold has to keep the order of loops that suits what it reads.
    tidied = nests.tidy(store)
    inner = made.loops[-1:]
    if made.fold and any(nests.pace(store.target, loop) != 1 for loop in inner):
        return None
    return tidied


def _inverse(offset: Dim, loops: Loops, position: Dim) -> dict[Symbol, Dim] | None:
    """The indices at which `offset` equals `position`, if it is the loops packed in some order."""
    strides = {dims.stride(offset, loop): loop for loop in loops}
    order: list[Symbol] = []
    while (loop := strides.pop(trips(tuple(order)), None)) is not None:
        order.insert(0, loop)
    sizes = [extent(loop) for loop in order]
    if len(order) < len(loops) or offset != dims.flatten(order, sizes):
        return None
    return dict(zip(order, dims.unflatten(position, sizes)))
