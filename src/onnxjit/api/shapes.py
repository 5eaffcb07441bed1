"""Fixes dimensions that a model leaves dynamic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

from onnxjit.api.feeds import describe, suggest
from onnxjit.errors import OptionError
from onnxjit.loader.interface import Axis, Interface, is_binding
from onnxjit.loader.model import ValueInfo

InputShapes = Mapping[str, Sequence[int | None] | int]
"""Shapes by input, where None leaves an axis as it is, and sizes by the name of a dimension."""


def fix_shapes(
    model: Interface, wanted: InputShapes, *, tied: bool
) -> tuple[Interface, dict[Axis, int]]:
    """The interface with those sizes declared, and the axes that were dynamic until now."""
    tensors = {info.name: info for info in model.inputs if info.kind == "tensor"}
    dimensions = dimension_names(model)
    named: dict[object, int] = {}
    axes: dict[Axis, int] = {}
    for name, entry in wanted.items():
        is_shape = isinstance(entry, Sequence)
        if name not in (known := list(tensors) if is_shape else dimensions):
            kind = "tensor input" if is_shape else "dimension"
            problem = f"input_shapes names the {kind} {name!r}, which the model lacks."
            raise OptionError(problem, suggest(name, known))
        if not isinstance(entry, Sequence):
            _name(named, name, _size(name, entry))
            continue
        if tensors[name].shape is None:
            tensors[name] = replace(tensors[name], shape=(None,) * len(entry))
        for axis, declared, size in _dynamic_axes(tensors[name], entry):
            axes[name, axis] = size
            if tied and is_binding(declared):
                _name(named, declared, size)
    for name, info in tensors.items():
        for axis, declared in enumerate(info.shape or ()):
            if declared in named:
                _name(named, declared, axes.setdefault((name, axis), named[declared]))

    def fixed(info: ValueInfo) -> ValueInfo:
        if info.shape is None:
            return info
        sizes = (axes.get((info.name, i), named.get(n, n)) for i, n in enumerate(info.shape))
        return replace(info, shape=tuple(sizes))

    inputs = tuple(fixed(tensors.get(info.name, info)) for info in model.inputs)
    return replace(model, inputs=inputs, outputs=tuple(map(fixed, model.outputs))), axes


def dimension_names(model: Interface) -> list[str]:
    return sorted({n for info in model.inputs for n in info.shape or () if isinstance(n, str)})


def _dynamic_axes(
    info: ValueInfo, shape: Sequence[int | None]
) -> Iterator[tuple[int, int | str | None, int]]:
    declared = info.shape or ()
    if len(shape) != len(declared) or any(
        isinstance(old, int) and new not in (None, old) for old, new in zip(declared, shape)
    ):
        problem = f"input_shapes gives {info.name!r} {list(shape)}, but it is {describe(info)}."
        raise OptionError(problem, "keep its rank and its static sizes.")
    for axis, (old, new) in enumerate(zip(declared, shape)):
        if new is not None and not isinstance(old, int):
            yield axis, old, _size(info.name, new)


def _size(name: str, size: object) -> int:
    if not isinstance(size, Integral) or int(size) < 0:
        problem = f"input_shapes gives {name!r} the size {size!r}."
        raise OptionError(problem, "pass a whole number from 0, or None in a shape for any size.")
    return int(size)


def _name(named: dict[object, int], name: object, size: int) -> None:
    if (earlier := named.setdefault(name, size)) != size:
        problem = f"input_shapes makes dimension {name!r} both {earlier} and {size}."
        raise OptionError(problem, "give it one size.")
