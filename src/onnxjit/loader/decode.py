"""ONNX's protobuf messages as the plain data of `loader.model`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import Array
from onnxjit.loader.files import Files
from onnxjit.loader.model import (
    FunctionSpec,
    GraphSpec,
    Metadata,
    Model,
    NodeSpec,
    Reference,
    ValueInfo,
)
from onnxjit.loader.tensors import read_sparse, read_tensor
from onnxjit.ops.arguments import dtype_of

_FIX_EXPORT = "export the model again; onnx.checker.check_model shows what else is wrong with it."


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _value_info(name: str, declared: onnx.TypeProto) -> ValueInfo:
    match declared.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type" as field:
            tensor = getattr(declared, field)
            sizes = (
                size.dim_value
                if size.HasField("dim_value") and size.dim_value >= 0
                else _text(size.dim_param) or None
                for size in tensor.shape.dim
            )
            dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
            return ValueInfo(
                name, "tensor", dtype, tuple(sizes) if tensor.HasField("shape") else None
            )
        case "sequence_type":
            element = _value_info(name, declared.sequence_type.elem_type)
            return ValueInfo(name, "sequence", element=element)
        case "optional_type":
            element = _value_info(name, declared.optional_type.elem_type)
            return ValueInfo(name, "optional", element=element)
        case "map_type":
            element = _value_info(name, declared.map_type.value_type)
            return ValueInfo(name, "map", dtype_of(declared.map_type.key_type), element=element)
    return ValueInfo(name)


@dataclass(frozen=True)
class Decoder:
    files: Files

    def model(self, proto: onnx.ModelProto) -> Model:
        graph = self.graph(proto.graph)
        if graph.free:
            names = ", ".join(map(repr, graph.free[:8]))
            raise ModelError(f"the graph reads {names}, which nothing defines.", _FIX_EXPORT)
        metadata = Metadata(
            _text(proto.producer_name),
            _text(proto.producer_version),
            _text(proto.graph.name),
            _text(proto.graph.doc_string),
            _text(proto.domain),
            _text(proto.doc_string),
            proto.model_version,
            {_text(entry.key): _text(entry.value) for entry in proto.metadata_props},
        )
        functions = {
            (_domain(f.domain), f.name, f.overload): self.function(f) for f in proto.functions
        }
        return Model(graph, opsets_of(proto.opset_import), functions, metadata)

    def function(self, proto: onnx.FunctionProto) -> FunctionSpec:
        inputs, outputs = (
            [ValueInfo(_text(name)) for name in names] for names in (proto.input, proto.output)
        )
        graph = _ordered(inputs, outputs, {}, [self.node(node) for node in proto.node])
        defaults = {
            attribute.name: self.attribute(attribute) for attribute in proto.attribute_proto
        }
        return FunctionSpec(graph, defaults, opsets_of(proto.opset_import))

    def graph(self, proto: onnx.GraphProto) -> GraphSpec:
        initializers = {_text(t.name): read_tensor(t, self.files) for t in proto.initializer}
        initializers |= {
            _text(t.values.name): read_sparse(t, self.files) for t in proto.sparse_initializer
        }
        inputs, outputs = (
            [_value_info(_text(value.name), value.type) for value in values]
            for values in (proto.input, proto.output)
        )
        return _ordered(inputs, outputs, initializers, [self.node(node) for node in proto.node])

    def node(self, proto: onnx.NodeProto) -> NodeSpec:
        attributes = {_text(entry.name): self.attribute(entry) for entry in proto.attribute}
        inputs, outputs = (tuple(map(_text, names)) for names in (proto.input, proto.output))
        graphs = (value for value in attributes.values() if isinstance(value, GraphSpec))
        reads = (*filter(None, inputs), *(name for graph in graphs for name in graph.free))
        identity = _text(proto.name), _domain(proto.domain), _text(proto.op_type), proto.overload
        return NodeSpec(*identity, inputs, outputs, attributes, reads)

    def attribute(self, proto: onnx.AttributeProto) -> Any:
        if proto.ref_attr_name:
            return Reference(proto.ref_attr_name)
        if (value := onnx.helper.get_attribute_value(proto)) is None:
            raise ModelError(f"the attribute {proto.name!r} has no type.", _FIX_EXPORT)
        if proto.type in (proto.INTS, proto.FLOATS):
            return tuple(value)
        return tuple(map(self._item, value)) if isinstance(value, list) else self._item(value)

    def _item(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="surrogateescape")
            case onnx.TensorProto():
                return read_tensor(value, self.files)
            case onnx.SparseTensorProto():
                return read_sparse(value, self.files)
            case onnx.GraphProto():
                return self.graph(value)
            case onnx.TypeProto():
                return _value_info("", value)
        return value


def _ordered(
    inputs: Sequence[ValueInfo],
    outputs: Sequence[ValueInfo],
    initializers: dict[str, Array],
    nodes: Sequence[NodeSpec],
) -> GraphSpec:
    """A graph whose nodes follow those that they read, and otherwise keep their order."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if makers.setdefault(name, position) != position:
                raise ModelError(f"another node also makes {name!r}.", _FIX_EXPORT, str(node))
    placed: dict[int, NodeSpec] = {}
    entered: set[int] = set()
    pending = list(reversed(range(len(nodes))))
    while pending:
        node = nodes[position := pending[-1]]
        missing = [makers[n] for n in node.reads if n in makers and makers[n] not in placed]
        if not missing:
            placed.setdefault(pending.pop(), node)
        elif position in entered:
            raise ModelError("it is part of a cycle.", _FIX_EXPORT, str(node))
        entered.add(position)
        pending += missing
    defined = {*makers, *initializers, *(value.name for value in inputs)}
    reads = (*(name for node in nodes for name in node.reads), *(value.name for value in outputs))
    free = tuple({name: 0 for name in reads if name not in defined})
    return GraphSpec(tuple(inputs), tuple(outputs), initializers, tuple(placed.values()), free)
