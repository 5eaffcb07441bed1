"""Takes a tensor graph through the levels of the compiler, to something that runs."""

from collections.abc import Mapping
from typing import Literal, Protocol

import numpy as np

from onnxjit import debug
from onnxjit.ir import evaluate
from onnxjit.ir.dtypes import Array
from onnxjit.ir.graph import Graph
from onnxjit.ir.primitives import Parameter

Optimize = Literal["none", "basic", "all"]


class Runner(Protocol):
    def run(self, feeds: Mapping[str, Array]) -> list[Array] | None:
        """The graph's results, or None unless the feeds are exactly the arrays that it takes."""


class Interpreted:
    """Runs each primitive in NumPy. It takes only feeds that have been prepared."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        sources = (x.node.primitive for x in graph.parameters)
        self._names = [source.name for source in sources if isinstance(source, Parameter)]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        results = evaluate.run(self._graph, [feeds[name] for name in self._names])
        return [np.array(result, order="C") for result in results]


def build(graph: Graph, optimize: Optimize, threads: int) -> Runner:
    debug.show("graph", graph)
    return Interpreted(graph)
