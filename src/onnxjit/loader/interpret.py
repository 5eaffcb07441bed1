"""Walks ONNX graphs, calling each node's operator on symbolic tensors."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxjit.errors import ModelError, OnnxJitError
from onnxjit.ir import trace
from onnxjit.ir.evaluate import within_memory
from onnxjit.ir.graph import Tensor
from onnxjit.ir.views import require_rank
from onnxjit.loader.limits import DEEPEST_NESTING
from onnxjit.loader.model import FunctionSpec, GraphSpec, Model, NodeSpec, Reference
from onnxjit.loader.support import opset_for, standard_function
from onnxjit.ops.registry import find
from onnxjit.ops.values import Body, Value

_MISFITS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)

_DEEPEST_TRACE = 2 * DEEPEST_NESTING
"""A graph that is passed to a function as an attribute can nest deeper than it seems to."""


def live_nodes(graph: GraphSpec, outputs: Iterable[str]) -> list[NodeSpec]:
    needed, live = set(outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads)
            live.append(node)
    return live[::-1]


def _check_shapes(values: Iterable[Value]) -> None:
    for value in values:
        if isinstance(value, Tensor):
            require_rank(value.rank)
            if any(isinstance(size, int) and size < 0 for size in value.shape):
                raise ModelError(f"it would make {value}.", "give it sizes from 0.")


@dataclass(frozen=True)
class Scope:
    """The names in sight. Inside a function, `caller` is the node that errors are reported at."""

    model: Model
    opsets: Mapping[str, int]
    names: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    caller: str = ""
    depth: int = 0

    def run(
        self, graph: GraphSpec, inputs: Mapping[str, Value], outputs: Sequence[str]
    ) -> list[Value]:
        if self.depth > _DEEPEST_TRACE:
            problem = f"functions and subgraphs nest more than {_DEEPEST_TRACE} deep."
            raise ModelError(problem, "make sure that no function calls itself.")
        constants = {name: trace.constant(array) for name, array in graph.initializers.items()}
        names = self.names.new_child({**constants, **inputs})
        inner = replace(self, names=names, depth=self.depth + 1)
        state = trace.current()
        outer_origin = state.origin
        for node in live_nodes(graph, outputs):
            state.origin = self.caller or str(node)
            names.update(zip(node.outputs, inner._node(node)))
        state.origin = outer_origin
        return [names[name] for name in outputs]

    def _node(self, node: NodeSpec) -> list[Value]:
        origin = trace.current().origin
        inputs = [self.names[name] if name else None for name in node.inputs]
        try:
            with within_memory(origin):
                _check_shapes(inputs)
                results = self._apply(node, inputs)
                _check_shapes(results)
        except OnnxJitError:
            raise
        except _MISFITS as error:
            problem = f"its attributes do not fit its inputs {inputs} ({error!r})."
            fix = "check the node against the operator's specification, and the ranks of the feeds."
            raise ModelError(problem, fix, origin) from error
        if any(node.outputs[len(results) :]):
            problem = f"it names {len(node.outputs)} outputs, but has {len(results)}."
            raise ModelError(problem, "export the model again.", origin)
        return results

    def _apply(self, node: NodeSpec, inputs: list[Value]) -> list[Value]:
        attributes = dict(self._attributes(node))
        opset = opset_for(node, self.opsets)
        if function := self.model.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, inputs, attributes, self.caller)
        if operator := find(node.domain, node.op_type, opset):
            return operator(inputs, attributes, opset, len(node.outputs))
        function = standard_function(node, attributes, inputs, opset)
        return self._call(function, node, inputs, attributes, trace.current().origin)

    def _attributes(self, node: NodeSpec) -> Iterable[tuple[str, Any]]:
        for name, value in node.attributes.items():
            if isinstance(value, GraphSpec):
                yield name, _Subgraph(self, value)
            elif not isinstance(value, Reference):
                yield name, value
            elif value.name in self.attributes:
                yield name, self.attributes[value.name]

    def _call(
        self,
        function: FunctionSpec,
        node: NodeSpec,
        inputs: list[Value],
        attributes: Mapping[str, Any],
        caller: str,
    ) -> list[Value]:
        graph = function.graph
        formal = [value.name for value in graph.inputs]
        opsets = {**self.opsets, **function.opsets}
        scope = Scope(
            self.model, opsets, ChainMap(), {**function.defaults, **attributes}, caller, self.depth
        )
        wanted = [value.name for value, name in zip(graph.outputs, node.outputs) if name]
        results = iter(scope.run(graph, dict.fromkeys(formal) | dict(zip(formal, inputs)), wanted))
        return [next(results) if name else None for name in node.outputs[: len(graph.outputs)]]


class _Subgraph(Body):
    def __init__(self, scope: Scope, graph: GraphSpec) -> None:
        self.scope, self.graph = scope, graph
        self.input_types, self.output_types = graph.inputs, graph.outputs

    def __call__(self, *inputs: Value) -> list[Value]:
        formal = [value.name for value in self.graph.inputs]
        if len(inputs) > len(formal) or set(formal[len(inputs) :]) - set(self.graph.initializers):
            problem = f"its subgraph takes {len(formal)} inputs, but is given {len(inputs)}."
            raise ModelError(problem, "export the model again.")
        outputs = [value.name for value in self.graph.outputs]
        return self.scope.run(self.graph, dict(zip(formal, inputs)), outputs)
