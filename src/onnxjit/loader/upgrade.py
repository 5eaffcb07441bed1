"""Brings a model from before opset 7 up to it.

`onnx.version_converter` does most of that. It refuses named sizes wherever operands broadcast,
mistakes the `axis` to broadcast from, and lacks the first Cast and Pad, so those are done here.
"""

from collections.abc import Iterator

import onnx
import onnx.version_converter
from onnx.helper import get_attribute_value, make_node

from onnxjit.errors import UnsupportedError
from onnxjit.loader.decode import opsets_of

OLDEST_OPSET = 7

_HIDDEN = "onnxjit.hidden"
"""The converter passes over nodes of other domains."""

_REFUSALS = (
    *(LookupError, RuntimeError, TypeError, ValueError),
    *(onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError),
)

_OURS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less"),
    *("Gemm", "PRelu", "Cast", "Pad"),
}


def upgraded(proto: onnx.ModelProto) -> onnx.ModelProto:
    opset = opsets_of(proto.opset_import).get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET or all(node.domain for node in proto.graph.node):
        return proto
    model = onnx.ModelProto()
    model.CopyFrom(proto)
    model.opset_import.add(domain=_HIDDEN, version=1)
    for graph in _graphs(model.graph):
        for node in graph.node:
            if not node.domain and node.op_type in _OURS:
                node.domain = _HIDDEN
    try:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        for graph in _graphs(model.graph):
            ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
            nodes = [new for node in graph.node for new in _rewritten(node, ranks)]
            del graph.node[:]
            graph.node.extend(nodes)
    except _REFUSALS as error:
        problem = f"the model has opset {opset}, and cannot be upgraded: {error}"
        raise UnsupportedError(problem, f"export it with opset {OLDEST_OPSET} or later.") from error
    return model


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Every graph, each after those inside it."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
    yield graph


def _rewritten(node: onnx.NodeProto, ranks: dict[str, int]) -> list[onnx.NodeProto]:
    if node.domain != _HIDDEN:
        return [node]
    attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    attributes.pop("consumed_inputs", None)
    broadcasts, axis = attributes.pop("broadcast", 0), attributes.pop("axis", None)
    if node.op_type == "PRelu" and ranks.get(node.input[-1]) == 1:
        broadcasts, axis = 1, 1  # A slope for each channel.
    if isinstance(attributes.get("to"), bytes):
        attributes["to"] = onnx.TensorProto.DataType.Value(attributes["to"].decode().upper())
    if "paddings" in attributes:
        attributes["pads"] = attributes.pop("paddings")
    if not broadcasts or axis is None:
        return [make_node(node.op_type, node.input, node.output, node.name, **attributes)]
    if axis < 0:
        raise ValueError(f"a {node.op_type} node broadcasts from axis {axis}, which is negative.")
    # With the axes reversed, NumPy's rule lines operands up from the front, whatever their ranks.
    (a, b), (y,) = node.input, node.output
    left, moved, right, result = (f"{y}:{part}" for part in ("left", "moved", "right", "result"))
    return [
        make_node("Transpose", [a], [left]),
        *([make_node("Unsqueeze", [b], [moved], axes=range(axis))] if axis else []),
        make_node("Transpose", [moved if axis else b], [right]),
        make_node(node.op_type, [left, right], [result], node.name, **attributes),
        make_node("Transpose", [result], [y]),
    ]
