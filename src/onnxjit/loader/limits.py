"""Refuses a model that is beyond what onnxjit compiles, before any time goes into tracing it."""

from typing import NamedTuple

from onnxjit.errors import ModelError, UnsupportedError
from onnxjit.loader.model import FunctionSpec, GraphSpec, Model, NodeSpec

MOST_NODES = 500_000
"""With each call of a function counted as its body."""

DEEPEST_NESTING = 32
"""Of functions and subgraphs together. Protobuf itself reads no deeper subgraphs."""

DEEPEST_LOOPS = 8
"""A loop whose states change size is traced twice, and each time so are the loops inside it."""

_LOOPS = ("Loop", "Scan", "SequenceMap")


class _Extent(NamedTuple):
    nodes: int = 0
    nesting: int = 0
    loops: int = 0


def check_limits(model: Model) -> None:
    _Measurer(model).graph(model.graph, 0)


def _require(actual: int, most: int, what: str, node: NodeSpec) -> None:
    if actual > most:
        problem = f"{what.format(actual)} here, and the limit is {most:,}."
        raise UnsupportedError(problem, "split the model, or export a simpler one.", str(node))


class _Measurer:
    """Each function is measured once, however often it is called."""

    def __init__(self, model: Model) -> None:
        self._functions = model.functions
        self._known: dict[int, _Extent | None] = {}

    def graph(self, graph: GraphSpec, depth: int) -> _Extent:
        nodes = nesting = loops = 0
        for node in graph.nodes:
            nodes += 1
            for inner in self._bodies(node, depth + 1):
                nodes += inner.nodes
                nesting = max(nesting, inner.nesting + 1)
                loops = max(loops, inner.loops + (node.op_type in _LOOPS))
                _require(loops, DEEPEST_LOOPS, "loops nest {} deep", node)
                self._require_shallow(depth + nesting, node)
            _require(nodes, MOST_NODES, "the model reaches {:,} nodes", node)
        return _Extent(nodes, nesting, loops)

    def _bodies(self, node: NodeSpec, depth: int) -> list[_Extent]:
        graphs = [x for x in node.attributes.values() if isinstance(x, GraphSpec)]
        function = self._functions.get((node.domain, node.op_type, node.overload))
        if graphs or function:
            self._require_shallow(depth, node)
        called = [self._function(function, node, depth)] if function else []
        return [*called, *(self.graph(graph, depth) for graph in graphs)]

    def _function(self, function: FunctionSpec, call: NodeSpec, depth: int) -> _Extent:
        if id(function) not in self._known:
            self._known[id(function)] = None
            self._known[id(function)] = self.graph(function.graph, depth)
        if (extent := self._known[id(function)]) is None:
            problem = f"the function {call.op_type!r} calls itself."
            raise ModelError(problem, "write the recursion as a Loop.", str(call))
        return extent

    @staticmethod
    def _require_shallow(depth: int, node: NodeSpec) -> None:
        _require(depth, DEEPEST_NESTING, "functions and subgraphs nest {} deep", node)
