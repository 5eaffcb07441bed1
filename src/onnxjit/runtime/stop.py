"""Ends a run from another thread."""

import ctypes

from onnxjit.errors import RunError


class Stop:
    """A flag that generated code reads before each kernel. Any number of runs may watch one."""

    def __init__(self) -> None:
        self._word = ctypes.c_int64()

    @property
    def address(self) -> int:
        return ctypes.addressof(self._word)

    @property
    def requested(self) -> bool:
        return bool(self._word.value)

    @requested.setter
    def requested(self, value: bool) -> None:
        self._word.value = bool(value)

    def check(self) -> None:
        if self._word.value:
            raise RunError(
                "the run was stopped, as its terminate flag is set.",
                "clear the flag before running again.",
            )
