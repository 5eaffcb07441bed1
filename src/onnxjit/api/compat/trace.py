"""What `enable_profiling` records: the start and length of each run, in Chrome's trace format."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Trace:
    def __init__(self, prefix: str) -> None:
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        self._start = time.perf_counter_ns()
        self._events: list[dict[str, object]] = []

    def timed(self, run: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        start = time.perf_counter_ns()
        results = run(*arguments)
        self._events.append(
            {
                "cat": "Session",
                "name": "model_run",
                "ph": "X",
                "pid": os.getpid(),
                "tid": threading.get_native_id(),
                "ts": (start - self._start) // 1000,
                "dur": (time.perf_counter_ns() - start) // 1000,
                "args": {},
            }
        )
        return results

    def write(self) -> str:
        import json

        Path(self._path).write_text(json.dumps(self._events), encoding="utf-8")
        return self._path
