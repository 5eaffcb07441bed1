"""Sorting and top-k, as one heap: it keeps the best so far, with the worst of them on top.

Each element is one integer, with its key above its position, so one comparison orders two.
"""

from onnxjit.cpu.arithmetic import from_memory, memory_kind
from onnxjit.cpu.schedule import Machine, Schedule, Scratch, Span, Task
from onnxjit.cpu.site import Site
from onnxjit.ir import dims
from onnxjit.kernels.program import Sort
from onnxjit.native.function import Variable
from onnxjit.native.values import BIT, I32, I64, U32, U64, Kind, Value, intrinsic

_GLANCE = 8
_WIDE = Kind("i128", 128)


def _rank(key: Value) -> Value:
    """An unsigned integer of 32 or 64 bits that sorts as `key` does, with NaN last."""
    signed, unsigned = (I64, U64) if key.kind.bits == 64 else (I32, U32)
    top = 1 << signed.bits - 1
    if not key.kind.floating:
        return key.to(signed).to(unsigned) ^ top if key.kind.signed else key.to(unsigned)
    bits = (key + 0.0).bits_as(signed)  # The sum makes -0 equal to 0.
    return key.equals(key).select((bits ^ (bits >> signed.bits - 1 | top)).to(unsigned), -1)


def row_work(kernel: Sort) -> dims.Dim:
    return kernel.length * 16 + kernel.count * 400


def schedule_sort(kernel: Sort, machine: Machine) -> Schedule:
    scratch, dtype = Scratch(), kernel.keys.dtype
    heap_at = scratch.take(kernel.count * 16)
    fits = dims.below(kernel.length, 2**32) if dtype.itemsize <= 4 else 0

    def sort_row(site: Site, task: Task, row: Value, kind: Kind) -> None:
        f, length, count = site.f, site.dim(kernel.length), site.dim(kernel.count)
        keys = site.pointer(kernel.keys).moved(row * length, memory_kind(dtype))
        order, heap = site.pointer(kernel.order).moved(row * count, I64), task.memory(site, heap_at)

        def ranks(position: Value, lanes: int = 1) -> Value:
            stored = f.load(keys.moved(position, memory_kind(dtype)), memory_kind(dtype), lanes)
            rank = _rank(from_memory(stored, dtype, site.target))
            return ~rank if kernel.descending else rank

        def element(position: Value) -> Value:
            return ranks(position).to(kind) << kind.bits // 2 | position.to(kind)

        with f.loop(0, count) as filled:
            _sink(heap, count, count - 1 - filled, element(count - 1 - filled))
        for some in Span(count, length).pieces(_GLANCE):
            # Most elements are no better than the worst kept, which one vector can tell.
            promising = Variable(f.constant(1, BIT))
            with f.when(some.length.equals(_GLANCE)):
                seen = ranks(some.start, _GLANCE)
                promising.set(
                    (seen < (f.load(heap, kind) >> kind.bits // 2).to(seen.kind)).anywhere()
                )
            with f.when(promising.get()), f.loop(*some) as position:
                candidate = element(position)
                with f.when(candidate < f.load(heap, kind)):
                    _sink(heap, count, f.constant(0), candidate)
        with f.loop(0, count) as taken:
            last = count - 1 - taken
            position = f.load(heap, kind) & (1 << kind.bits // 2) - 1
            f.store(position.to(I64), order.moved(last, I64))
            _sink(heap, last, f.constant(0), f.load(heap.moved(last, kind), kind))

    def body(site: Site, task: Task) -> None:
        with site.f.loop(*task.share(site.dim(kernel.rows))) as row:
            for narrow in site.either(fits):
                sort_row(site, task, row, U64 if narrow else _WIDE)

    work = kernel.rows * row_work(kernel)
    return Schedule(
        kernel.rows * kernel.count, machine.tasks(work, kernel.rows), body, scratch.size
    )


def _sink(heap: Value, size: Value, start: Value, item: Value) -> None:
    """Puts `item` in the hole at `start`, or as far below it as it belongs."""
    f, kind = heap.function, item.kind
    hole = Variable(start)
    with f.forever() as leave:
        first = hole.get() * 2 + 1
        leave.when(first >= size)
        a, b = (f.load(heap.moved(i, kind), kind) for i in (first, (first + 1).at_most(size - 1)))
        worse = intrinsic("umax", a, b)
        leave.when(worse < item)
        f.store(worse, heap.moved(hole.get(), kind))
        hole.set(first + (a < b).to(I64))
    f.store(item, heap.moved(hole.get(), kind))
