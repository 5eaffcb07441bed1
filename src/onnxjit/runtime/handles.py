"""Python values as integers that generated code can move and compare."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count, filterfalse

import numpy as np

from onnxjit.ir.dtypes import INT64, OBJECT, Array


def are_strings(items: list[object]) -> bool:
    return all(issubclass(kind, str) for kind in set(map(type, items)))


class Handles:
    """Equal strings get equal handles. Handle 0 is the empty string."""

    def __init__(self, values: Sequence[object] = ("",)) -> None:
        self.values = list(values)
        self._strings = self._index(values)

    def _handle(self, value: object) -> int:
        fresh = len(self.values)
        handle = self._strings.setdefault(value, fresh) if isinstance(value, str) else fresh
        if handle == fresh:
            self.values.append(value)
        return handle

    def encode(self, array: Array) -> Array:
        if array.dtype != OBJECT:
            return array
        items = array.ravel().tolist()
        if not are_strings(items):
            return np.fromiter(map(self._handle, items), INT64, len(items)).reshape(array.shape)
        return self.encode_strings(items).reshape(array.shape)

    def encode_strings(self, items: list[str]) -> Array:
        """Every pass over the items is one of Python's own, which is several times as fast."""
        fresh = list(filterfalse(self._strings.__contains__, dict.fromkeys(items)))
        self._strings.update(zip(fresh, count(len(self.values))))
        self.values += fresh
        return np.fromiter(map(self._strings.__getitem__, items), INT64, len(items))

    def decode(self, handles: Array) -> Array:
        values = map(self.values.__getitem__, handles.ravel().tolist())
        return np.fromiter(values, OBJECT, handles.size).reshape(handles.shape)

    def __len__(self) -> int:
        return len(self.values)

    def compact(self, settled: int, lasting: list[Array], passing: list[Array]) -> int:
        """Of the handles from `settled` on, keeps those in these arrays, and renumbers them there.

        The result counts the handles up to the last that `lasting` holds.
        """
        fresh = [(array, array >= settled) for array in (*lasting, *passing)]
        alive = [self.decode(array[mask]) for array, mask in fresh]
        self.truncate(settled)
        counts = [settled]
        for (array, mask), values in zip(fresh, alive):
            array[mask] = self.encode(values)
            counts.append(len(self))
        return counts[len(lasting)]

    def truncate(self, kept: int) -> None:
        """Forgets all but the first `kept` values."""
        if len(self.values) > 2 * kept:
            self._strings = self._index(self.values[:kept])
        else:
            for text in self._index(self.values[kept:]):
                del self._strings[text]
        del self.values[kept:]

    @staticmethod
    def _index(values: Sequence[object]) -> dict[str, int]:
        return {x: handle for handle, x in enumerate(values) if isinstance(x, str)}
