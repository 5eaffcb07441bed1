"""Decision trees. Several are walked at once without branching, so their loads overlap."""

from onnxjit.cpu.arithmetic import from_memory, memory_kind
from onnxjit.cpu.schedule import Machine, Schedule, Task
from onnxjit.cpu.site import Site, unsigned_quotient
from onnxjit.ir.dims import ceil_div, grouped
from onnxjit.kernels.program import Descend
from onnxjit.kernels.scalar import Buffer
from onnxjit.native.function import Variable
from onnxjit.native.values import I32, I64, U32, Value

_TOGETHER = 8
_STEPS_PER_TEST = 2
_ROWS = 128
"""So many rows go through one group of trees while that is in the cache."""


def schedule_descend(kernel: Descend, machine: Machine) -> Schedule:
    rows, trees = kernel.leaves.shape
    groups, blocks = ceil_div(trees, _TOGETHER), grouped(ceil_div(rows, _ROWS))
    dtype = kernel.features.dtype

    def body(site: Site, task: Task) -> None:
        f, kind = site.f, memory_kind(dtype)

        def link(table: Buffer, node: Value) -> Value:
            return f.load(site.pointer(table).moved(node, U32), U32).to(I64)

        def number(pointer: Value, index: Value) -> Value:
            return from_memory(f.load(pointer.moved(index, kind), kind), dtype, site.target)

        with f.loop(*task.share(site.dim(blocks * groups))) as unit:
            block = unsigned_quotient(unit, site.dim(groups))
            first = (unit - block * site.dim(groups)) * _TOGETHER
            members = [(first + i).at_most(site.dim(trees - 1)) for i in range(_TOGETHER)]
            with f.loop(block * _ROWS, (block * _ROWS + _ROWS).at_most(site.dim(rows))) as row:
                x = site.pointer(kernel.features).moved(
                    row * site.dim(kernel.features.shape[1]), kind
                )
                nodes = [Variable(link(kernel.roots, tree)) for tree in members]
                with f.forever() as leave:
                    for _ in range(_STEPS_PER_TEST):
                        moved = f.constant(0)
                        for node in nodes:
                            at, child = node.get(), link(kernel.children, node.get())
                            limit = number(site.pointer(kernel.thresholds), at)
                            node.set(child + (limit < number(x, link(kernel.columns, at))).to(I64))
                            moved |= child ^ at
                    leave.when(moved.equals(0))
                leaves = site.pointer(kernel.leaves).moved(row * site.dim(trees), I32)
                for tree, node in zip(members, nodes):
                    f.store(node.get().to(I32), leaves.moved(tree, I32))

    return Schedule(rows * trees, machine.tasks(rows * trees * 250, blocks * groups), body)
