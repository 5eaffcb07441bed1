"""Threads for the parts of loading that release the GIL: compiling, hashing and copying.

`concurrent.futures` would refuse this work once the main thread has ended.
"""

from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Generic, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Crew(Generic[R]):
    """Works on tasks as they are added. The caller's thread joins in at the end of the `with`."""

    def __init__(self, threads: int) -> None:
        self._most_helpers = threads - 1
        self._helpers: list[Thread] = []
        self._tasks: SimpleQueue[tuple[int, Callable[[], R]] | None] = SimpleQueue()
        self._count = 0
        self._results: dict[int, R] = {}
        self._errors: list[BaseException] = []

    def __enter__(self) -> Self:
        return self

    def add(self, task: Callable[[], R]) -> None:
        self._tasks.put((self._count, task))
        self._count += 1
        if len(self._helpers) < self._most_helpers:
            self._helpers.append(Thread(target=self._work, name="onnxjit loading"))
            self._helpers[-1].start()

    def _work(self) -> None:
        while (numbered := self._tasks.get()) and not self._errors:
            try:
                self._results[numbered[0]] = numbered[1]()
            except BaseException as error:
                self._errors.append(error)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._errors += [error] if error else []
        for _ in range(len(self._helpers) + 1):
            self._tasks.put(None)
        self._work()
        # Ctrl-C may have kept one from starting.
        for helper in filter(Thread.is_alive, self._helpers):
            helper.join()
        if self._errors and not error:
            raise self._errors[0]

    @property
    def results(self) -> list[R]:
        return [self._results[number] for number in range(self._count)]


def each(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    with Crew[R](min(threads, len(items))) as crew:
        for item in items:
            crew.add(partial(function, item))
    return crew.results
