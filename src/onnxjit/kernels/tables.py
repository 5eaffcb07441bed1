"""Finds the constants of which a run reads only a few rows, such as a transformer's embeddings."""

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.kernels import program as k
from onnxjit.kernels import scalar
from onnxjit.kernels.scalar import Buffer

SMALLEST_TABLE = 4 << 20

_OPERATIONS_PER_ELEMENT = 10_000
"""With this much arithmetic for each element looked up, the speed of a lookup does not matter."""


def lookup_tables(steps: list[k.Step]) -> list[Buffer]:
    kernels: dict[k.Step, k.Kernel] = {
        x: x.kernel for x in k.every_step(steps) if isinstance(x, k.Launch)
    }
    readers: dict[Buffer, list[k.Step]] = {}
    for step in k.every_step(steps):
        for buffer in step.reads():
            if buffer.array is not None and buffer.array.nbytes >= SMALLEST_TABLE:
                readers.setdefault(buffer, []).append(step)
    if not readers:
        return []
    allowed = dims.typical(dims.total(map(k.operations, kernels.values())))
    allowed //= _OPERATIONS_PER_ELEMENT

    def is_table(buffer: Buffer) -> bool:
        counts = [_loaded(kernels.get(step), buffer) for step in readers[buffer]]
        known = [dims.typical(count) for count in counts if count is not None]
        return len(known) == len(counts) and sum(known) <= allowed

    return list(filter(is_table, readers))


def elements_used(kernel: k.Kernel, buffer: Buffer) -> Dim:
    """All of them, but for a constant of which the kernel reads fewer."""
    is_large = buffer.array is not None and buffer.array.size > 4096
    count = _loaded(kernel, buffer) if is_large else None
    return buffer.size if count is None else dims.smaller(count, buffer.size)


def _loaded(kernel: k.Kernel | None, buffer: Buffer) -> Dim | None:
    """How many elements of `buffer` the kernel reads, unless it is a product or the like."""
    if not isinstance(kernel, k.Store | k.Rows):
        return None
    elements: Dim = 0
    for store in k.stores(kernel):
        loads = [x for x in scalar.loads(store.value) if x.buffer is buffer]
        loops = store.loops + (store.fold.loops if store.fold else ())
        loops += (kernel.row,) if isinstance(kernel, k.Rows) else ()
        elements += len(loads) * k.trips(loops)
    return elements
