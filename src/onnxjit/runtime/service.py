"""What generated code asks of Python in the middle of a run: memory, host steps and errors."""

import ctypes
import math
from typing import NamedTuple

import numpy as np

from onnxjit.errors import RunError
from onnxjit.ir.dims import Symbol
from onnxjit.ir.dtypes import INT64, OBJECT, Array, DType
from onnxjit.ir.evaluate import call_host, concrete, within_memory
from onnxjit.runtime import image as layout
from onnxjit.runtime.budget import Budget, require_memory
from onnxjit.runtime.handles import Handles
from onnxjit.runtime.image import HostCall, Image, Place, Sweep
from onnxjit.runtime.memory import ALIGNMENT, allocate
from onnxjit.runtime.stop import Stop


class _Swept(NamedTuple):
    """A loop's last sweep. The first `settled` handles stay, and the next is `due` at so many."""

    trips: int
    settled: int
    due: int


def stored_as(dtype: DType) -> DType:
    return INT64 if dtype == OBJECT else dtype


class Service:
    """Owns one frame, and the arena: the blocks that its slots point to."""

    def __init__(self, image: Image, frame: Array, handles: Handles, budget: Budget) -> None:
        self.image, self.frame, self.handles = image, frame, handles
        self.budget = budget
        self.stop: Stop | None = None
        frame[layout.SERVICE] = id(self)
        self._blank = frame.copy()
        self.blocks: dict[int, Array] = {}
        self.leases: dict[int, memoryview] = {}
        self._swept: dict[Symbol, _Swept] = {}

    def __call__(self, request: int, slot: int, size: int, origin: int) -> None:
        if request < layout.POLL:
            with within_memory(self.image.origins[origin]):
                if request == layout.RENEW:
                    self._renew(slot, size)
                else:
                    self._grow(slot, size, keep=request == layout.GROW_KEEPING)
        elif request == layout.POLL:  # Entering Python has already run any signal handler.
            if self.stop:
                self.stop.check()
        else:
            action = self.image.requests[request - layout.FIRST_REQUEST]
            if isinstance(action, HostCall):
                with within_memory(action.origin):
                    self._call_host(action)
            elif isinstance(action, Sweep):
                self._sweep(action)
            else:
                raise action.check.failure(self.sizes(), action.origin)

    def sizes(self) -> dict[Symbol, int]:
        return dict(zip(self.image.symbols, self.frame[list(self.image.symbols.values())].tolist()))

    def _grow(self, slot: int, size: int, *, keep: bool = False) -> None:
        address, capacity = self.frame[slot : slot + 2].tolist()
        # Sizes that creep up, as a cache's do, would otherwise cost an allocation in each run.
        roomy = keep or self.budget.limit is None
        size = max(size + ALIGNMENT, capacity + capacity // 2 if roomy else 0)
        try:
            self.budget.change(self, size - len(self.blocks.get(address, ())))
            block = allocate(size)
        except RunError:
            self._empty()
            raise
        if keep and address:
            block[:capacity] = self.blocks[address]
        self.blocks[block.ctypes.data] = block
        self.frame[slot : slot + 2] = block.ctypes.data, block.size
        self.blocks.pop(address, None)

    def _empty(self) -> None:
        """Gives back what a run that is too large has taken, which would starve smaller ones."""
        self.frame[:] = self._blank
        self.blocks.clear()
        self.leases.clear()
        self.budget.release(self)

    def _renew(self, lease: int, size: int) -> None:
        others = sum(held.nbytes for place, held in self.leases.items() if place != lease)
        try:
            require_memory(self.budget.used + others + size, size)
            block = allocate(size + size // 8)
        except RunError:
            self._empty()
            raise
        # NumPy would point a view's base past an array, and so not count as using it.
        self.leases[lease] = holder = block.data
        self.frame[lease : lease + layout.LEASE_WORDS] = id(holder), block.ctypes.data, block.size

    def _view(self, place: Place, shape: tuple[int, ...]) -> Array:
        dtype = stored_as(place.dtype)
        size = math.prod(shape) * dtype.itemsize
        memory = (ctypes.c_char * size).from_address(int(self.frame[place.slot]))
        return np.ndarray(shape, dtype, memoryview(memory)) if size else np.empty(shape, dtype)

    def _sweep(self, sweep: Sweep) -> None:
        handles, trips = self.handles, int(self.frame[self.image.symbols[sweep.trip]])
        if trips == 1:
            self._swept[sweep.trip] = _Swept(trips, len(handles), len(handles))
        last = self._swept[sweep.trip]
        if len(handles) <= last.due:
            return
        sizes = self.sizes()
        stacks, states = (
            [self._view(place, concrete(place.shape, sizes)) for place in places]
            for places in (sweep.stacks, sweep.states)
        )
        settled = handles.compact(last.settled, [x[last.trips :] for x in stacks], states)
        # Waiting for new handles in proportion keeps sweeping a small part of the loop's time.
        wait = 4 * (1 + sum(state.size for state in states))
        self._swept[sweep.trip] = _Swept(trips, settled, len(handles) + wait)

    def _call_host(self, call: HostCall) -> None:
        host, sizes = call.host, self.sizes()
        inputs = []
        for place in call.inputs:
            array = self._view(place, concrete(place.shape, sizes))
            array.flags.writeable = False
            inputs.append(self.handles.decode(array) if place.dtype == OBJECT else array)
        types = [(place.dtype, place.shape) for place in call.outputs]
        for symbol in host.symbols:
            del sizes[symbol]
        results = call_host(host, inputs, types, sizes, call.origin)
        for symbol in host.symbols:
            self.frame[self.image.symbols[symbol]] = sizes[symbol]
        for place, result in zip(call.outputs, map(self.handles.encode, results)):
            if result.nbytes >= self.frame[place.slot + 1]:
                self._grow(place.slot, result.nbytes)
            self._view(place, result.shape)[...] = result
