"""Memory for weights and for the values between kernels."""

import mmap
import sys
from collections.abc import Mapping
from contextlib import suppress
from io import FileIO

import numpy as np

from onnxjit.errors import RunError
from onnxjit.ir.dtypes import Array
from onnxjit.native.crew import each

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ, _MADV_COLLAPSE = 22, 25
"""Collapsing succeeds only if the whole range is in huge pages afterwards."""


def allocate(size: int) -> Array:
    """Aligned bytes. Large blocks ask for huge pages, which spare the TLB as weights stream by."""
    try:
        if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            block, alignment = np.empty(size + ALIGNMENT, np.uint8), ALIGNMENT
        else:
            pages = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
            block, alignment = np.frombuffer(pages, np.uint8), _HUGE_PAGE
            # A huge page under the last few bytes would take 2 MB for nothing.
            first, whole = -block.ctypes.data % alignment, size - size % alignment
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE, first, whole)
    except (MemoryError, OSError, OverflowError, ValueError) as error:
        problem = f"a value needs {size / 1e9:,.1f} GB, which is more memory than there is."
        raise RunError(problem, "feed a smaller batch or a shorter input.") from error
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def map_file(file: FileIO, size: int) -> Array:
    return np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)


def map_in_huge_pages(file: FileIO, size: int) -> Array | None:
    """None where the system cannot do that, since weights would then stream slower than a copy."""
    if sys.platform != "linux":
        return None
    pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    block = np.frombuffer(pages, np.uint8)
    with suppress(OSError):
        if size >= _HUGE_PAGE and block.ctypes.data % _HUGE_PAGE == 0:
            pages.madvise(mmap.MADV_HUGEPAGE)
            pages.madvise(_MADV_POPULATE_READ)
            pages.madvise(_MADV_COLLAPSE, 0, size - size % _HUGE_PAGE)
            return block
    return None


def pack_together(arrays: Mapping[int, Array], threads: int) -> tuple[Array, dict[int, int]]:
    """One block with a row-major copy of each array, and the offset of each copy."""
    offsets, end = {}, 0
    for key, array in arrays.items():
        offsets[key] = end
        end += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
    block = allocate(end + ALIGNMENT)
    block[end:] = 0

    def copy(key: int) -> None:
        array = arrays[key]
        # The gaps go to disk too, and must not carry whatever this memory held before.
        block[offsets[key] + array.nbytes :][: -array.nbytes % ALIGNMENT] = 0
        np.ndarray(array.shape, array.dtype, block.data, offsets[key])[...] = array

    largest_first = sorted(arrays, key=lambda key: -arrays[key].nbytes)
    each(copy, largest_first, min(threads, 1 + end // (4 * _HUGE_PAGE)))
    return block, offsets
