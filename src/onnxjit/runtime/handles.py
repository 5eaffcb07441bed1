"""Python values as integers that generated code can move and compare."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.ir.dtypes import INT64, OBJECT, Array


class Handles:
    """Equal strings get equal handles. Handle 0 is the empty string."""

    def __init__(self, values: Sequence[object] = ("",)) -> None:
        self.values = list(values)
        self._strings = {x: handle for handle, x in enumerate(values) if isinstance(x, str)}

    def _handle(self, value: object) -> int:
        fresh = len(self.values)
        handle = self._strings.setdefault(value, fresh) if isinstance(value, str) else fresh
        if handle == fresh:
            self.values.append(value)
        return handle

    def encode(self, array: Array) -> Array:
        if array.dtype != OBJECT:
            return array
        return np.fromiter(map(self._handle, array.flat), INT64, array.size).reshape(array.shape)

    def decode(self, handles: Array) -> Array:
        values = map(self.values.__getitem__, handles.ravel().tolist())
        return np.fromiter(values, OBJECT, handles.size).reshape(handles.shape)

    def __len__(self) -> int:
        return len(self.values)

    def truncate(self, count: int) -> None:
        """Forgets all but the first `count` values."""
        for value in self.values[count:]:
            if isinstance(value, str):
                del self._strings[value]
        del self.values[count:]
