"""An ONNX model as plain Python data, with its tensors as arrays and its nodes in running order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxjit.ir.dtypes import Array, DType

Kind = Literal["tensor", "sequence", "map", "optional", "unknown"]


@dataclass(frozen=True)
class ValueInfo:
    """A declared input or output.

    A size is a number, a name, or None, and `shape` is None when the rank is not declared.
    `element` describes what a sequence or an optional holds, or a map's values: a map's own `dtype`
    is that of its keys.
    """

    name: str
    kind: Kind = "unknown"
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None
    element: ValueInfo | None = None

    @property
    def content(self) -> ValueInfo:
        """What an optional holds, or any other value itself."""
        return self.element if self.kind == "optional" and self.element else self

    @property
    def type(self) -> str:
        """The type as ONNX spells it, such as "tensor(float)"."""
        name = "" if self.dtype is None else _TYPE_NAMES.get(self.dtype, self.dtype.name)
        name = name.replace("_", "")
        inner = self.element.type if self.element else ""
        forms = {
            "tensor": f"tensor({name})",
            "sequence": f"seq({inner})",
            "map": f"map({name},{inner})",
        }
        return forms.get(self.kind, f"{self.kind}({inner})")


_TYPE_NAMES: Mapping[DType, str] = {
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
    np.dtype(object): "string",
}


@dataclass(frozen=True)
class Reference:
    """An attribute, inside a function, that takes the value of the caller's."""

    name: str


@dataclass(frozen=True)
class NodeSpec:
    """`reads` is every name that the node needs, including those that its subgraphs read."""

    name: str
    domain: str
    op_type: str
    overload: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    reads: tuple[str, ...]

    def __str__(self) -> str:
        if self.name:
            return f"Node {self.name!r} ({self.op_type})"
        return f"The {self.op_type} node that makes {next(filter(None, self.outputs), '')!r}"


@dataclass(frozen=True)
class GraphSpec:
    """`free` is the names that come from the graphs around this one."""

    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    initializers: Mapping[str, Array]
    nodes: tuple[NodeSpec, ...]
    free: tuple[str, ...]

    def walk(self) -> Iterator[NodeSpec]:
        """Every node, including those of subgraphs."""
        for node in self.nodes:
            yield node
            for value in node.attributes.values():
                if isinstance(value, GraphSpec):
                    yield from value.walk()


@dataclass(frozen=True)
class FunctionSpec:
    graph: GraphSpec
    defaults: Mapping[str, Any]
    opsets: Mapping[str, int]


@dataclass(frozen=True)
class Metadata:
    producer_name: str
    producer_version: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Model:
    """`functions` is keyed by domain, name and overload."""

    graph: GraphSpec
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], FunctionSpec]
    metadata: Metadata
