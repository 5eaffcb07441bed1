"""What a session asks of the compiler, and what it gets back."""

from collections.abc import Mapping
from typing import Literal, Protocol, TypedDict

from onnxjit.ir.dtypes import Array

Optimize = Literal["none", "basic", "all"]


class Options(TypedDict):
    """The keywords of `pipeline.build`. All are part of the cache's key."""

    optimize: Optimize
    threads: int
    precision: str | None


class Runner(Protocol):
    @property
    def checks_feeds(self) -> bool:
        """Whether `run` may be given feeds that have not been prepared."""

    def run(self, feeds: Mapping[str, Array]) -> list[Array] | None:
        """The graph's results, or None unless the feeds are exactly the arrays that it takes."""
