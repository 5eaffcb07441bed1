"""What generated code asks of Python in the middle of a run: memory, host steps and errors."""

import ctypes
import sys

import numpy as np

from onnxjit.errors import RunError
from onnxjit.ir.dims import Symbol
from onnxjit.ir.dtypes import Array
from onnxjit.ir.evaluate import call_host, within_memory
from onnxjit.runtime import image as layout
from onnxjit.runtime.budget import Budget, require_memory
from onnxjit.runtime.image import HostCall, Image, Operand, Sweep
from onnxjit.runtime.memory import ALIGNMENT, allocate
from onnxjit.runtime.stop import Stop

_WRITABLE = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
_READABLE = _WRITABLE.toreadonly()
"""Every address. Slicing this is several times as fast as asking ctypes for each buffer."""


class Service:
    """Owns one frame, and the arena: the blocks that its slots point to."""

    def __init__(self, image: Image, frame: Array, budget: Budget) -> None:
        self.image, self.frame, self.budget = image, frame, budget
        self._words = frame.data
        self.kept: list[object] = []
        self.stop: Stop | None = None
        frame[layout.SERVICE], frame[layout.KEPT] = id(self), id(self.kept)
        self._blank = frame.copy()
        self.blocks: dict[int, Array] = {}
        self.leases: dict[int, memoryview] = {}
        self._settled: dict[int, int] = {}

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

    def _read(self, operand: Operand) -> Array:
        words = self._words
        shape = [words[extent] for extent in operand.extents]
        return np.ndarray(shape, operand.dtype, _READABLE[words[operand.slot] :])

    def _sweep(self, sweep: Sweep) -> None:
        """What `kept` has gained since the first trip gives way to the new rows and the states."""
        if self._words[sweep.trip] == 1:
            self._settled[sweep.trip] = len(self.kept)
            return
        rows = [item for x in sweep.stacks for item in self._read(x)[-1:].flat]
        self.kept[self._settled[sweep.trip] :] = rows + [self._read(x).copy() for x in sweep.states]
        self._settled[sweep.trip] += len(rows)

    def _call_host(self, call: HostCall) -> None:
        words, inputs = self._words, []
        for operand in call.inputs:
            array = self._read(operand)
            # A view owns none of its objects, and a traceback may hold it after they are gone.
            if operand.dtype.hasobject:
                (array := array.copy()).setflags(write=False)
            inputs.append(array)
        types = [(x.dtype, tuple([words[extent] for extent in x.extents])) for x in call.outputs]
        for operand, result in zip(call.outputs, call_host(call.function, inputs, types)):
            slot, size = operand.slot, result.nbytes
            for extent, actual in zip(operand.extents, result.shape):
                words[extent] = actual
            if size >= words[slot + 1]:
                self._grow(slot, size)
            target = _WRITABLE[words[slot] : words[slot] + size]
            if operand.dtype.hasobject:
                self.kept.append(result := result.copy())
                target[:] = result.tobytes()
            else:
                np.ndarray(result.shape, result.dtype, target)[...] = result
