"""Finds the constants of which a run reads only a few rows, such as a transformer's embeddings."""

from onnxjit.ir import dims
from onnxjit.kernels import program as k
from onnxjit.kernels import scalar
from onnxjit.kernels.scalar import Buffer

SMALLEST_TABLE = 4 << 20

_OPERATIONS_PER_ELEMENT = 10_000
"""With this much arithmetic for each element looked up, the speed of a lookup does not matter."""


def lookup_tables(steps: list[k.Step]) -> list[Buffer]:
    kernels = {x: x.kernel for x in k.every_step(steps) if isinstance(x, k.Launch)}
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
        elements = 0
        for step in readers[buffer]:
            if not (isinstance(step, k.Launch) and isinstance(step.kernel, k.Store | k.Rows)):
                return False
            for store in k.stores(step.kernel):
                loads = [x for x in scalar.loads(store.value) if x.buffer is buffer]
                if not all(load.lookups for load in loads):
                    return False
                loops = store.loops + (store.fold.loops if store.fold else ())
                loops += (step.kernel.row,) if isinstance(step.kernel, k.Rows) else ()
                elements += len(loads) * dims.typical(k.trips(loops))
        return elements <= allowed

    return list(filter(is_table, readers))
