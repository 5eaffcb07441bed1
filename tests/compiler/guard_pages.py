"""A mode in which generated code cannot stray unnoticed.

Every input, constant, intermediate value and output is exactly its size, and lies against a page
that cannot be touched. Inputs and constants cannot be written. Fresh memory holds NaN, or -1, and
memory that has been given up is unmapped.
"""

import ctypes
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np
from llvmlite.binding import Target

from onnxjit.cpu import entry
from onnxjit.errors import RunError
from onnxjit.runtime import executable
from onnxjit.runtime import image as layout
from onnxjit.runtime.service import Service

_PROT_NONE = 0
_LARGEST = 1 << 28
_NO_ROOM = -1
"""A capacity that makes generated code ask for memory each time that it is about to use some."""


def _protect(block, start, size, access):
    address = ctypes.c_void_p(block.ctypes.data + start)
    assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(size), access) == 0


def _rounded(size):
    return size + -size % mmap.PAGESIZE


class Guards:
    """`at_end` says which end of each block touches its guard page."""

    def __init__(self, at_end):
        self.at_end = at_end

    def _blocks(self, sizes, contents=None):
        """One mapping, and the offset in it of a block of each size."""
        total = mmap.PAGESIZE + sum(_rounded(size) + mmap.PAGESIZE for size in sizes)
        whole = np.frombuffer(mmap.mmap(-1, total, mmap.MAP_PRIVATE), np.uint8)
        whole[:] = 0xFF
        starts = np.cumsum([mmap.PAGESIZE, *(_rounded(n) + mmap.PAGESIZE for n in sizes)]).tolist()
        offsets = [start + self.at_end * (_rounded(n) - n) for start, n in zip(starts, sizes)]
        if contents is not None:
            for offset, array in zip(offsets, contents):
                np.ndarray(array.shape, array.dtype, whole.data, offset)[...] = array
            _protect(whole, 0, total, mmap.PROT_READ)
        for start in starts:
            _protect(whole, start - mmap.PAGESIZE, mmap.PAGESIZE, _PROT_NONE)
        return whole, offsets

    def poisoned(self, size):
        """The bytes, and their address, which NumPy does not keep for an empty slice."""
        if size > _LARGEST:
            raise RunError(f"{size} bytes are too many to poison.", "use a smaller value.")
        whole, (offset,) = self._blocks([size])
        return whole[offset : offset + size], whole.ctypes.data + offset

    def read_only(self, array):
        whole, (offset,) = self._blocks([array.nbytes], [array])
        return np.ndarray(array.shape, array.dtype, whole.data, offset)

    def pack_together(self, arrays, *_):
        whole, offsets = self._blocks([x.nbytes for x in arrays.values()], arrays.values())
        return whole, dict(zip(arrays, offsets))

    def feeds(self, feeds):
        plain = (n for n, x in feeds.items() if isinstance(x, np.ndarray) and x.dtype != object)
        return feeds | {name: self.read_only(feeds[name]) for name in plain}


class _GuardedService(Service):
    guards = None

    def _grow(self, slot, size, *, keep=False):
        old = self.blocks.pop(int(self.frame[slot]), None)
        block, address = self.guards.poisoned(size)
        # Several kernels may fill one value, and each of them asks for it.
        if old is not None and slot != layout.SCRATCH and (keep or old.size == size):
            block[: old.size] = old[:size]
        self.blocks[address] = block
        self.frame[slot : slot + 2] = address, _NO_ROOM

    def _renew(self, lease, size):
        block, address = self.guards.poisoned(size)
        self.leases[lease] = holder = block.data
        self.frame[lease : lease + layout.LEASE_WORDS] = id(holder), address, _NO_ROOM


@contextmanager
def guarded(*, at_end=True):
    """Sessions that are loaded and run inside this are guarded. Guard their feeds yourself."""
    guards = Guards(at_end)
    with (
        mock.patch.object(_GuardedService, "guards", guards),
        mock.patch.object(executable, "Service", _GuardedService),
        mock.patch.object(executable, "pack_together", guards.pack_together),
        mock.patch.object(entry, "_SMALLEST_LEASE", 1),
    ):
        yield guards


def literal_llvm():
    """Turns LLVM's optimisations off. They take time, and can move a stray load out of sight."""
    create = Target.create_target_machine
    return mock.patch.object(
        Target, "create_target_machine", lambda *a, **keywords: create(*a, **keywords | {"opt": 0})
    )
