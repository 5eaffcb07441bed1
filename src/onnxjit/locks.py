"""Locks that a fork waits for. Its child would find them held, by threads that it does not have."""

from __future__ import annotations

import os
import threading
from weakref import WeakKeyDictionary

_is_outer: WeakKeyDictionary[threading.RLock, bool] = WeakKeyDictionary()
_listing = threading.RLock()
_forking = threading.local()


def new_lock(*, outer: bool = False) -> threading.RLock:
    """Only an `outer` lock may be held while taking another."""
    lock = threading.RLock()
    with _listing:
        _is_outer[lock] = outer
    return lock


def _take_all() -> None:
    held = _forking.held = []
    with _listing:
        locks = sorted(_is_outer, key=lambda lock: not _is_outer[lock])
    for lock in (*locks, _listing):
        lock.acquire()
        held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
