"""The diagram of a model after fusion: a box for each kernel, listing the nodes that it does."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from typing import Any

from onnxjit.api.feeds import is_required, prepare
from onnxjit.api.pipeline import Interpreted, to_kernels
from onnxjit.api.variants import Variants
from onnxjit.cli.diagrams import Diagram, Role
from onnxjit.errors import InputError
from onnxjit.ir import dims
from onnxjit.ir.primitives import Find
from onnxjit.kernels import program as k
from onnxjit.loader.interface import Forms, NeedsFeeds, Variant
from onnxjit.loader.model import Model
from onnxjit.loader.support import check_supported, interface_of
from onnxjit.loader.variant import trace_variant
from onnxjit.runtime.budget import Budget

_MOST_LISTED = 8
_TITLES: dict[type, str] = {
    k.Gemm: "matrix product",
    k.Chain: "two matrix products",
    k.Descend: "trees",
    k.CallHost: "host step",
}


def _variant(model: Model, feeds: Mapping[str, Any] | None) -> Variant:
    """The one that a run on these feeds ends up with, or without feeds the usual one."""
    interface = interface_of(model)
    outputs = tuple(info.name for info in interface.outputs)
    if feeds is None:
        required = [info for info in interface.inputs if is_required(interface, info)]
        for info in required:
            if info.shape is None:
                raise NeedsFeeds(frozenset(), frozenset(), f"the rank of {info.name!r}", "")
        return Variant(outputs, tuple((info.name, len(info.shape or ())) for info in required))

    def build(variant: Variant) -> tuple[Any, Forms]:
        traced = trace_variant(model, variant, set())
        return Interpreted(traced.graph), traced.forms

    return (
        Variants(build, (), Budget(None))
        .run(prepare(interface, feeds), outputs, tied=True)[0]
        .variant
    )


def of_kernels(model: Model, feeds: Mapping[str, Any] | None) -> Diagram:
    check_supported(model)
    try:
        traced = trace_variant(model, _variant(model, feeds), set())
    except NeedsFeeds as needs:
        problem = f"the kernels depend on {needs.what}."
        raise InputError(problem, "give inputs, with --input or --shape.", needs.node) from None
    program = to_kernels(traced.graph, fused=True)

    sketch = _Sketch(model)
    for info in model.graph.inputs:
        if info.name in program.inputs:
            sketch.makers[program.inputs[info.name]].append(sketch.diagram.value("input", info))
    sketch.add(program.steps, None)
    results = iter(program.outputs)
    for info, form in zip(model.graph.outputs, traced.forms):
        count = form if isinstance(form, int) else int(form != "none")
        box = sketch.diagram.value("output", info)
        sketch.uses += [(next(results)[0], box) for _ in range(count)]
    return sketch.connected()


def _title(step: k.Launch | k.CallHost) -> str:
    work = step.kernel if isinstance(step, k.Launch) else step
    if isinstance(work, k.Store):
        return "reduction" if work.fold else "pointwise"
    if isinstance(work, k.CallHost) and isinstance(work.node.primitive, Find):
        return "string lookup"
    return _TITLES.get(type(work), type(work).__name__.lower())


class _Sketch:
    """Arrows follow buffers, and the sizes that are read from them, from makers to users."""

    def __init__(self, model: Model) -> None:
        self.diagram = Diagram()
        self.makers: dict[object, list[int]] = defaultdict(list)
        self.uses: list[tuple[object, int]] = []
        self._moved: dict[object, list[object]] = defaultdict(list)
        self._labels = {
            str(node): f"{node.op_type} {node.name}".strip() for node in model.graph.walk()
        }
        self._order = {origin: position for position, origin in enumerate(self._labels)}

    def add(self, steps: list[k.Step], group: int | None) -> None:
        for step in steps:
            if isinstance(step, k.Move | k.Append):
                self._moved[step.target].append(step.source)
            elif isinstance(step, k.Launch | k.CallHost):
                self._add_work(step, group)
            elif isinstance(step, k.Read):
                box = self.diagram.box("control", "read sizes", group=group)
                self._join(box, step.reads(), step.symbols)
            elif isinstance(step, k.Branch):
                box = self.diagram.box("control", "if", group=group)
                self._join(box, dims.symbols_in([step.condition]), ())
                self._add_bodies(step, box, ["then", "else"], group)
            elif isinstance(step, k.Repeat):
                box = self.diagram.box("control", "loop", group=group)
                self._join(box, chain(step.reads(), dims.symbols_in([step.limit])), ())
                self._add_bodies(step, box, repeat("body"), group)

    def _add_work(self, step: k.Launch | k.CallHost, group: int | None) -> None:
        role: Role
        if isinstance(step, k.Launch):
            role, origins = "product" if k.products(step.kernel) else "step", step.origins
        else:
            role = "step" if isinstance(step.node.primitive, Find) else "host"
            origins = (step.node.origin,)
        in_order = sorted(origins, key=lambda origin: self._order.get(origin, -1))
        lines = [self._labels.get(origin, origin) for origin in in_order]
        if len(lines) > _MOST_LISTED:
            lines[_MOST_LISTED - 1 :] = [f"and {len(lines) - _MOST_LISTED + 1} more"]
        box = self.diagram.box(role, _title(step), *lines, group=group)
        self._join(box, step.reads(), step.writes())

    def _add_bodies(self, step: k.Step, box: int, titles: Iterable[str], group: int | None) -> None:
        for title, body in zip(titles, step.bodies()):
            first = len(self.diagram.boxes)
            self.add(body, self.diagram.group(title, group))
            if first < len(self.diagram.boxes):
                self.diagram.arrows.append((box, first))

    def _join(self, box: int, reads: Iterable[object], writes: Iterable[object]) -> None:
        self.uses += [(value, box) for value in reads]
        for value in writes:
            self.makers[value].append(box)

    def connected(self) -> Diagram:
        arrows = set(self.diagram.arrows)
        for value, user in self.uses:
            sources = [value]
            for source in sources:
                sources += [x for x in self._moved[source] if x not in sources]
                arrows.update((maker, user) for maker in self.makers[source] if maker != user)
        self.diagram.arrows = sorted(arrows)
        return self.diagram
