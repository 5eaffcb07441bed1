"""Counts the memory that a session's arenas hold, and keeps it under a limit."""

from weakref import WeakKeyDictionary

from onnxjit.errors import RunError
from onnxjit.locks import new_lock
from onnxjit.runtime.cores import own_memory, usable_memory

_NOTABLE_SHARE = 64
"""Before taking one part in so many of all memory, it is worth asking what the process holds."""


def require_memory(size: int, more: int) -> None:
    """Raises unless there is room for a run of `size` bytes, of which `more` are yet to be taken.

    The system would grant more than it has, and kill the process when the pages were used.
    """
    if size > usable_memory():
        raise RunError(
            f"the run needs at least {size / 1e9:,.1f} GB of memory, "
            f"but this process may have {usable_memory() / 1e9:,.1f} GB.",
            "feed a smaller batch or a shorter input.",
        )
    if more > usable_memory() // _NOTABLE_SHARE and (held := own_memory()) + more > usable_memory():
        raise RunError(
            f"the run needs {more / 1e9:,.1f} GB more, but this process already holds "
            f"{held / 1e9:,.1f} GB of the {usable_memory() / 1e9:,.1f} GB that it may have.",
            "feed a smaller batch or a shorter input, or let go of other arrays and sessions.",
        )


class Budget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.peak = limit, 0
        self._held: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._lock = new_lock()

    @property
    def used(self) -> int:
        with self._lock:
            return sum(self._held.values())

    def change(self, owner: object, more: int) -> None:
        """Raises if `owner` may not hold `more` bytes than it does."""
        with self._lock:
            wanted = self.used + more
            require_memory(wanted, more)
            if self.limit is not None and wanted > self.limit:
                raise RunError(
                    f"the run needs at least {wanted:,} bytes of arena, "
                    f"but memory_limit is {self.limit:,}.",
                    "feed a smaller batch or a shorter input, or raise memory_limit.",
                )
            self._held[owner] = self._held.get(owner, 0) + more
            self.peak = max(self.peak, wanted)

    def release(self, owner: object) -> None:
        with self._lock:
            self._held.pop(owner, None)
