"""Decision trees. Several are walked at once without branching, so their loads overlap."""

from onnxjit.cpu.arithmetic import memory_kind
from onnxjit.cpu.schedule import Machine, Schedule, Span, Task
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir.dims import ceil_div, grouped
from onnxjit.kernels.program import Descend
from onnxjit.native.function import Variable
from onnxjit.native.values import I32, I64, Value

_TOGETHER = 8
_STEPS_PER_TEST = 2
_ROWS = 128
"""So many rows go through one group of trees while that is in the cache."""


def schedule_descend(kernel: Descend, machine: Machine) -> Schedule:
    rows, trees = kernel.leaves.shape
    groups, blocks = ceil_div(trees, _TOGETHER), grouped(ceil_div(rows, _ROWS))

    def body(site: Site, task: Task) -> None:
        f, kind = site.f, memory_kind(kernel.features.dtype)
        with f.loop(*task.share(site.dim(blocks * groups))) as unit:
            block = unsigned_quotient(unit, site.dim(groups))
            first = (unit - block * site.dim(groups)) * _TOGETHER
            members = [(first + i).at_most(site.dim(trees - 1)) for i in range(_TOGETHER)]
            with f.loop(*Span(block, block + 1).scaled(_ROWS, site.dim(rows))) as row:
                x = site.pointer(kernel.features).moved(
                    row * site.dim(kernel.features.shape[1]), kind
                )
                roots = (f.load(site.pointer(kernel.roots).moved(i, I32), I32) for i in members)
                leaves = site.pointer(kernel.leaves).moved(row * site.dim(trees), I32)
                for tree, leaf in zip(
                    members, _walk(site, kernel, x, [root.to(I64) for root in roots])
                ):
                    f.store(leaf.to(I32), leaves.moved(tree, I32))

    return Schedule(rows * trees, machine.tasks(rows * trees * 250, blocks * groups), body)


def _walk(site: Site, kernel: Descend, x: Value, roots: list[Value]) -> list[Value]:
    f, record, kind = site.f, kernel.record, memory_kind(kernel.features.dtype)
    nodes = [Variable(root) for root in roots]

    def field(node: Value, name: str) -> Value:
        assert record.fields is not None
        dtype, offset = record.fields[name][:2]
        place = site.pointer(kernel.nodes).moved(node * record.itemsize).moved(offset)
        return f.load(place, memory_kind(dtype))

    with f.forever() as leave:
        for _ in range(_STEPS_PER_TEST):
            moved = f.constant(0)
            for node in nodes:
                at = node.get()
                feature = f.load(x.moved(field(at, "column").to(I64), kind), kind)
                step = field(at, "step").to(I64)
                node.set(at + step + (field(at, "threshold") < feature).to(I64))
                moved |= step
        leave.when(moved.equals(0))
    return [node.get() for node in nodes]
