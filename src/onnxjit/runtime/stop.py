"""Ends a run from another thread."""

import numpy as np

from onnxjit.errors import RunError


class Stop:
    """A flag that generated code reads before each kernel. Any number of runs may watch one."""

    def __init__(self) -> None:
        self._word = np.zeros(1, np.int64)

    @property
    def address(self) -> int:
        return self._word.ctypes.data

    @property
    def requested(self) -> bool:
        return bool(self._word[0])

    @requested.setter
    def requested(self, value: bool) -> None:
        self._word[0] = bool(value)

    def check(self) -> None:
        if self.requested:
            raise RunError(
                "the run was stopped, as its terminate flag is set.",
                "clear the flag before running again.",
            )
