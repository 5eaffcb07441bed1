"""A graph as boxes and arrows, and the one for a model's own nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from onnxjit.api.feeds import describe
from onnxjit.loader.model import GraphSpec, ValueInfo

Role = Literal["input", "output", "step", "product", "control", "host"]

_PRODUCTS = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")


@dataclass(frozen=True)
class Box:
    role: Role
    title: str
    details: tuple[str, ...]
    group: int | None


@dataclass(frozen=True)
class Group:
    """A branch, or the body of a loop."""

    title: str
    parent: int | None


@dataclass
class Diagram:
    """Boxes and groups are known by their positions."""

    boxes: list[Box] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    arrows: list[tuple[int, int]] = field(default_factory=list)

    def box(self, role: Role, title: str, *details: str, group: int | None = None) -> int:
        self.boxes.append(Box(role, title, tuple(filter(None, details)), group))
        return len(self.boxes) - 1

    def value(self, role: Role, info: ValueInfo, group: int | None = None) -> int:
        details = "" if info.kind == "unknown" else describe(info)
        return self.box(role, info.name, details, group=group)

    def group(self, title: str, parent: int | None) -> int:
        self.groups.append(Group(title, parent))
        return len(self.groups) - 1


def of_nodes(main: GraphSpec) -> Diagram:
    """Constants are left out."""
    diagram = Diagram()

    def add(graph: GraphSpec, outer: Mapping[str, int], group: int | None) -> dict[str, int]:
        makers = {name: box for name, box in outer.items() if name not in graph.initializers}
        for info in graph.inputs:
            if info.name not in graph.initializers:
                makers[info.name] = diagram.value("input", info, group)
        for node in graph.nodes:
            if node.op_type == "Constant":
                continue
            bodies = {n: x for n, x in node.attributes.items() if isinstance(x, GraphSpec)}
            is_product = any(word in node.op_type for word in _PRODUCTS)
            role: Role = "control" if bodies else "product" if is_product else "step"
            box = diagram.box(role, node.op_type, node.name, group=group)
            sources = [makers.get(name) for name in node.inputs]
            for title, body in bodies.items():
                inner = add(body, makers, diagram.group(title, group))
                sources += [inner.get(info.name) for info in body.outputs]
            diagram.arrows += [(x, box) for x in dict.fromkeys(sources) if x is not None]
            makers |= dict.fromkeys(filter(None, node.outputs), box)
        return makers

    makers = add(main, {}, None)
    for info in main.outputs:
        box = diagram.value("output", info)
        if info.name in makers:
            diagram.arrows.append((makers[info.name], box))
    return diagram
