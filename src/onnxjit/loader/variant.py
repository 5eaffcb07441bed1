"""Traces a model into a tensor graph, for one choice of everything that is not left to run time.

Nearly every model has a single variant, which serves all sizes.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxjit.errors import OnnxJitError
from onnxjit.ir import control, trace
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import OBJECT
from onnxjit.ir.graph import Graph, Tensor
from onnxjit.loader.decoding import trace_step
from onnxjit.loader.interface import Axis, Forms, NeedsFeeds, Variant, element_type, is_binding
from onnxjit.loader.interpret import Scope
from onnxjit.loader.model import Model
from onnxjit.ops.values import Boxed, TensorList, Value


@dataclass(frozen=True)
class Traced:
    graph: Graph
    forms: Forms


def trace_variant(model: Model, variant: Variant, warned: set[str], threads: int = 1) -> Traced:
    with trace.tracing(trace.Trace(variant.refuted, threads, warned=warned)) as graph:
        axes: dict[Symbol, set[Axis]] = {}
        inputs = {} if variant.decoding else dict(_inputs(model, variant, axes))
        try:
            if variant.decoding:
                outputs = trace_step(model, variant.decoding, variant.outputs)
            else:
                outputs = Scope(model, model.opsets).run(model.graph, inputs, variant.outputs)
        except trace.NeedsValue as needs:
            needed = frozenset(axis for symbol in needs.symbols for axis in axes.get(symbol, ()))
            fed = frozenset(needs.inputs & set(inputs))
            raise NeedsFeeds(fed, needed, needs.what, needs.node) from None
        except OnnxJitError as error:
            if not trace.current().guessed:
                raise
            # A wrong guess may be to blame, and then its guard fails before this is reached.
            control.fail(error)
            outputs = []
    forms: list[str | int] = []
    for value in outputs:
        if isinstance(value, TensorList):
            graph.results += value.items
            forms.append(len(value.items))
        elif value is None:
            forms.append("none")
        else:
            graph.results.append(value.handle if isinstance(value, Boxed) else value)
            forms.append("tensor" if isinstance(value, Tensor) else "boxed")
    return Traced(graph, tuple(forms))


def _inputs(
    model: Model, variant: Variant, axes: dict[Symbol, set[Axis]]
) -> Iterator[tuple[str, Value]]:
    ranks, fixed = dict(variant.inputs), dict(variant.sizes)
    values: Mapping[str, tuple[tuple[int, ...], bytes]] = {v[0]: v[1:] for v in variant.values}
    shared: dict[object, Symbol] = {}

    def size(axis: Axis, declared: int | str | None) -> Dim:
        if isinstance(declared, int) or axis in fixed:
            return declared if isinstance(declared, int) else fixed[axis]
        key = declared if variant.tied and is_binding(declared) else axis
        if key not in shared:
            shared[key] = trace.new_symbol(str(declared) if is_binding(declared) else "n")
        axes.setdefault(shared[key], set()).add(axis)
        return shared[key]

    for name, info in ((value.name, value.content) for value in model.graph.inputs):
        if name not in ranks:
            if name not in model.graph.initializers:
                yield name, None
        elif info.kind != "tensor":
            dtype, rank = element_type(info.element or info), ranks[name]
            outline = None if rank is None else (None,) * rank
            yield name, Boxed(trace.parameter(name, OBJECT, ()), dtype, outline)
        elif name in values:
            shape, data = values[name]
            yield name, trace.constant(np.frombuffer(data, element_type(info)).reshape(shape))
        else:
            declared = info.shape or [None] * (ranks[name] or 0)
            sizes = tuple(size((name, axis), entry) for axis, entry in enumerate(declared))
            yield name, trace.parameter(name, element_type(info), sizes)
