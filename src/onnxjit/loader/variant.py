"""Traces a model into a tensor graph, for one choice of everything that is not left to run time.

Nearly every model has a single variant, which serves all sizes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.errors import ModelError, OnnxJitError
from onnxjit.ir import control, trace
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.dtypes import OBJECT, Array
from onnxjit.ir.graph import Graph, Tensor
from onnxjit.loader.interpret import Scope
from onnxjit.loader.model import Model, ValueInfo
from onnxjit.ops.values import Boxed, TensorList, Value

Axis = tuple[str, int]
"""An input's name, and one of its axes."""


@dataclass(frozen=True)
class Variant:
    outputs: tuple[str, ...]
    inputs: tuple[tuple[str, int | None], ...]
    """Those that are fed, each with its rank. For a sequence that is the rank of its tensors."""
    values: tuple[tuple[str, tuple[int, ...], bytes], ...] = ()
    """Inputs that are compiled in, with their shapes and contents."""
    sizes: tuple[tuple[Axis, int], ...] = ()
    tied: bool = True
    """Whether dimensions of one name have one size."""
    refuted: frozenset[str] = frozenset()


class NeedsFeeds(Exception):
    """Tracing needs the values of `inputs`, or the sizes of `axes`, in order to work out `what`."""

    def __init__(self, inputs: set[str], axes: set[Axis], what: str, node: str) -> None:
        self.inputs, self.axes, self.what, self.node = inputs, axes, what, node


@dataclass(frozen=True)
class Traced:
    """`forms` has an entry for each output: its kind, or the length of a list of tensors."""

    graph: Graph
    forms: tuple[str | int, ...]


def assemble(forms: Sequence[str | int], results: Sequence[Array]) -> list[Any]:
    """A graph's results as the model's outputs."""
    remaining = iter(results)

    def output(form: str | int) -> Any:
        if isinstance(form, int):
            return [next(remaining) for _ in range(form)]
        if form == "boxed":
            content = next(remaining).item()
            fresh = (item.copy() for item in content)
            return list(fresh) if isinstance(content, list) else dict(content)
        return next(remaining) if form == "tensor" else None

    return [output(form) for form in forms]


def is_binding(size: int | str | None) -> bool:
    """Whether a declared size is a name that ties dimensions together, as "?" does not."""
    return isinstance(size, str) and size.isidentifier()


def trace_variant(model: Model, variant: Variant, warned: set[str]) -> Traced:
    with trace.tracing(trace.Trace(variant.refuted, warned=warned)) as graph:
        axes: dict[Symbol, set[Axis]] = {}
        inputs = dict(_inputs(model, variant, axes))
        try:
            outputs = Scope(model, model.opsets).run(model.graph, inputs, variant.outputs)
        except trace.NeedsValue as needs:
            needed = {axis for symbol in needs.symbols for axis in axes.get(symbol, ())}
            raise NeedsFeeds(needs.inputs & set(inputs), needed, needs.what, needs.node) from None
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


def element_type(info: ValueInfo) -> np.dtype[Any]:
    if info.dtype is None:
        raise ModelError(f"the input {info.name!r} has no element type.", "export the model again.")
    return info.dtype
