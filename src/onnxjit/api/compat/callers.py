"""Threads for `run_async`. Starting one costs more than a small run, so each lingers for another.

No task waits for a thread, so a callback may block on, or start, other runs.
"""

import os
from collections.abc import Callable
from queue import Empty, SimpleQueue
from threading import Thread

_LINGER_SECONDS = 0.05

_Inbox = SimpleQueue[Callable[[], None]]
_idle: list[_Inbox] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def call_soon(task: Callable[[], None]) -> None:
    try:
        _idle.pop().put(task)
    except IndexError:
        (inbox := _Inbox()).put(task)
        Thread(target=_serve, args=[inbox], name="onnxjit run_async", daemon=False).start()


def _serve(inbox: _Inbox) -> None:
    while task := _next(inbox):
        task()
        del task
        _idle.append(inbox)


def _next(inbox: _Inbox) -> Callable[[], None] | None:
    try:
        return inbox.get(timeout=_LINGER_SECONDS)
    except Empty:
        try:
            _idle.remove(inbox)
        except ValueError:  # A caller has just taken this thread.
            return inbox.get()
    return None
