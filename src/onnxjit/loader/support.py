"""Where a node's meaning comes from: the registry, the model's functions, or ONNX's own."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxjit.errors import UnsupportedError
from onnxjit.ir.graph import Tensor
from onnxjit.loader.decode import Decoder
from onnxjit.loader.files import Files
from onnxjit.loader.interface import Interface
from onnxjit.loader.limits import check_limits
from onnxjit.loader.model import FunctionSpec, GraphSpec, Model, NodeSpec
from onnxjit.ops.registry import find
from onnxjit.ops.values import Value

_FIX = "export the model with standard ONNX operators, or define these with onnxjit.op."
_LAST_OPSET = 2**31 - 1
"""ONNX's own functions take no larger number."""


def opset_for(node: NodeSpec, opsets: Mapping[str, int]) -> int:
    return min(max(opsets.get(node.domain, 1), 0), _LAST_OPSET)


def _function_schema(node: NodeSpec, opset: int) -> onnx.defs.OpSchema | None:
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    schema: Any = onnx.defs.get_schema(node.op_type, opset, node.domain)
    has_body = schema.has_function or schema.has_context_dependent_function
    return schema if has_body else None


def standard_function(
    node: NodeSpec, attributes: Mapping[str, Any], inputs: Sequence[Value], opset: int
) -> FunctionSpec:
    """The body that ONNX's specification gives for this use of an operator."""
    schema: Any = _function_schema(node, opset)
    if schema is None:
        raise UnsupportedError(f"its definition uses {node.op_type}, which onnxjit lacks.", _FIX)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        call = onnx.helper.make_node(node.op_type, node.inputs, node.outputs, domain=node.domain)
        call.attribute.extend(
            onnx.helper.make_attribute(
                name,
                onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value,
                attr_type=int(schema.attributes[name].type),
            )
            for name, value in attributes.items()
        )
        types = [_type_proto(x).SerializeToString() for x in inputs]
        make = schema.get_context_dependent_function_with_opset_version
        body = make(version, call.SerializeToString(), types)
    else:
        body = schema.get_function_with_opset_version(version)
    if not body:
        problem = "ONNX defines no body for these attributes and input types."
        raise UnsupportedError(problem, "check them against the operator's specification.")
    decoder = Decoder(Files(b""))
    defaults = {
        name: decoder.attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    return replace(decoder.function(onnx.FunctionProto.FromString(body)), defaults=defaults)


def _type_proto(x: Value) -> onnx.TypeProto:
    if not isinstance(x, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _gaps(model: Model, graph: GraphSpec, opsets: Mapping[str, int]) -> Iterator[str]:
    for node in graph.walk():
        if (node.domain, node.op_type, node.overload) in model.functions:
            continue
        opset = opset_for(node, opsets)
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        meaning = find(node.domain, node.op_type, opset) or _function_schema(node, opset)
        if meaning is None:
            yield f"{name} (opset {opset})"
            continue
        for attribute in node.attributes:
            if attribute not in meaning.attributes:
                yield f"{name} with the attribute {attribute!r}"


def unsupported(model: Model) -> Counter[str]:
    """Each operator or attribute that has no meaning here, and how many nodes use it."""
    gaps = Counter(_gaps(model, model.graph, model.opsets))
    for function in model.functions.values():
        gaps.update(_gaps(model, function.graph, {**model.opsets, **function.opsets}))
    return gaps


def check_supported(model: Model) -> None:
    check_limits(model)
    if gaps := unsupported(model):
        lines = "".join(
            f"\n  {gap}: {count} node{'s' * (count > 1)}" for gap, count in gaps.items()
        )
        raise UnsupportedError(f"the model uses operators that onnxjit lacks:{lines}", _FIX)


def interface_of(model: Model) -> Interface:
    graph = model.graph
    scopes = [(graph, model.opsets)]
    scopes += [(f.graph, {**model.opsets, **f.opsets}) for f in model.functions.values()]
    uses = {
        (node.domain, node.op_type, opset_for(node, opsets))
        for body, opsets in scopes
        for node in body.walk()
        if (node.domain, node.op_type, node.overload) not in model.functions
    }
    made = (name for node in graph.nodes for name in node.outputs if name)
    declared = (info.name for info in (*graph.outputs, *graph.inputs))
    return Interface(
        inputs=graph.inputs,
        outputs=graph.outputs,
        defaults=frozenset(info.name for info in graph.inputs if info.name in graph.initializers),
        metadata=model.metadata,
        names=list(dict.fromkeys([*declared, *made, *graph.initializers])),
        node_counts=dict(Counter(node.op_type for node in graph.walk()).most_common()),
        weight_bytes=sum(array.nbytes for array in graph.initializers.values()),
        operators=frozenset(use[:2] for use in uses),
        expands=any(find(*use) is None for use in uses),
    )
