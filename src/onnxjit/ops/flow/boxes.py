"""Puts sequences into Python lists, for when their length is known only at run time.

A tensor is copied once, on entering a box. After that lists share it, and no box ever changes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from onnxjit.ir.control import host
from onnxjit.ir.dims import Dim
from onnxjit.ir.dtypes import INT64, OBJECT, Array, DType, box
from onnxjit.ir.graph import Tensor
from onnxjit.ir.indexing import to_dim
from onnxjit.ops.values import Boxed, Outline, TensorList

TensorSequence = TensorList | Boxed


class _Prefix(Sequence[Array]):
    """The items that a list has now, whatever is appended to it later."""

    def __init__(self, shared: list[Array]) -> None:
        self.shared, self._length = shared, len(shared)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> Any:
        places = range(self._length)[at]
        return [self.shared[i] for i in places] if isinstance(at, slice) else self.shared[places]


def appended(items: Sequence[Array], item: Array) -> Sequence[Array]:
    """A loop that copied the list on each trip would take quadratic time."""
    if not (isinstance(items, _Prefix) and len(items) == len(items.shared)):
        items = _Prefix(list(items))
    items.shared.append(item)
    return _Prefix(items.shared)


def outlines(sequence: TensorSequence) -> list[Outline]:
    return [sequence.outline] if isinstance(sequence, Boxed) else [x.shape for x in sequence.items]


def shared_outline(each: Iterable[Outline]) -> Outline:
    """What all of the outlines agree on."""
    given = list(each)
    shapes = [outline for outline in given if outline is not None]
    if len(shapes) < len(given) or len(set(map(len, shapes))) != 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))


def make_box(
    function: Callable[..., Any], inputs: Iterable[Tensor], dtype: DType, outline: Outline
) -> Boxed:
    """The list that `function` returns for the arrays of `inputs`."""
    (handle,) = host(lambda *arrays: box(function(*arrays)), list(inputs), (OBJECT, ()))
    return Boxed(handle, dtype, outline)


def boxed(sequence: TensorSequence) -> Boxed:
    if isinstance(sequence, Boxed):
        return sequence
    outline = shared_outline(outlines(sequence))
    return make_box(lambda *xs: [x.copy() for x in xs], sequence.items, sequence.dtype, outline)


def measure(function: Callable[..., int], *inputs: Tensor) -> Dim:
    """The count that `function` returns for the arrays of `inputs`."""
    (count,) = host(lambda *arrays: np.int64(function(*arrays)), inputs, (INT64, ()))
    return to_dim(count, low=0)


def length(sequence: TensorSequence) -> Dim:
    if isinstance(sequence, TensorList):
        return len(sequence.items)
    return measure(lambda handle: len(handle.item()), sequence.handle)
