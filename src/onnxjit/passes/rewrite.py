"""Applies rules to every node of a graph, merging common subexpressions and dropping dead nodes."""

from collections import ChainMap
from collections.abc import Callable, Sequence

from onnxjit.ir import primitives as p
from onnxjit.ir.dtypes import OBJECT
from onnxjit.ir.graph import Graph, Node, Tensor
from onnxjit.ir.trace import SMALL, Trace, tracing

Rule = Callable[[Node], Tensor | None]
"""Given a node without effects, a tensor to use in place of its result, or None to decline."""


def rewrite(graph: Graph, rules: Sequence[Rule]) -> None:
    _Rewriter(rules).visit(graph, ChainMap())
    _drop_dead(graph)


class _Rewriter:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.replaced: dict[Tensor, Tensor] = {}
        self.constants: dict[object, Tensor] = {}

    def current(self, x: Tensor) -> Tensor:
        x = self.replaced.get(x, x)
        source = x.node.primitive
        if isinstance(source, p.Constant) and source.array.size <= SMALL and x.dtype != OBJECT:
            return self.constants.setdefault((x.type, source.array.tobytes()), x)
        return x

    def visit(self, graph: Graph, seen: ChainMap[object, Tensor]) -> None:
        nodes, graph.nodes = graph.nodes, []
        # A rule may assume nothing: this could be the variant that a failed guard falls back on.
        trace = Trace(frozenset({p.USUAL}), graph=graph)
        with tracing(trace):
            for node in nodes:
                node.inputs = tuple(map(self.current, node.inputs))
                trace.origin = node.origin
                if isinstance(node.primitive, p.Effect):
                    for subgraph in p.subgraphs(node.primitive):
                        self.visit(subgraph, seen.new_child())
                    graph.nodes.append(node)
                    continue
                (result,) = node.outputs
                key = node.primitive, node.inputs, result.type
                if key not in seen:
                    seen[key] = self.simplest(node, graph)
                assert seen[key].type == result.type
                self.replaced[result] = seen[key]
        graph.results = list(map(self.current, graph.results))

    def simplest(self, node: Node, graph: Graph) -> Tensor:
        for rule in self.rules:
            if (replacement := rule(node)) is not None:
                return replacement
        graph.nodes.append(node)
        return node.outputs[0]


def _drop_dead(graph: Graph) -> None:
    needed, live = {x.node for x in graph.results}, []
    for node in reversed(graph.nodes):
        if subgraphs := p.subgraphs(node.primitive):
            for subgraph in subgraphs:
                _drop_dead(subgraph)
            captured = dict.fromkeys(x for subgraph in subgraphs for x in subgraph.captured())
            node.inputs = (*node.inputs[: len(subgraphs[0].parameters)], *captured)
        if node in needed or isinstance(node.primitive, p.Effect):
            needed.update(x.node for x in node.inputs)
            live.append(node)
    graph.nodes = live[::-1]
