"""Takes values of every kind through branches and loops, which carry only tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from onnxjit.ir.dtypes import DType
from onnxjit.ir.graph import Tensor
from onnxjit.ops.flow.boxes import boxed, outlines, shared_outline
from onnxjit.ops.values import Boxed, Outline, TensorList, Value


@dataclass(frozen=True)
class Form:
    """What compiled code takes for granted about a value: its kind, its type and its ranks.

    `outline` is a box's. It has no symbols, since those of a subgraph mean nothing outside it.
    """

    kind: type
    dtype: DType | None = None
    ranks: tuple[int, ...] = ()
    outline: Outline = None


def form_of(value: Value) -> Form:
    if isinstance(value, Boxed):
        return _box_form(value.dtype, [value.outline])
    if isinstance(value, TensorList):
        return Form(TensorList, value.dtype, tuple(x.rank for x in value.items))
    return Form(type(None)) if value is None else Form(Tensor, value.dtype, (value.rank,))


def _box_form(dtype: DType, each: Iterable[Outline]) -> Form:
    outline = shared_outline(each)
    fixed = outline and tuple(size if isinstance(size, int) else None for size in outline)
    return Form(Boxed, dtype, outline=fixed)


def common_forms(these: Sequence[Value], those: Sequence[Value]) -> list[Form] | None:
    """For each pair of values, a form that holds either. None if some pair has none."""
    forms = []
    for a, b in zip(these, those, strict=True):
        if form_of(a) == form_of(b):
            forms.append(form_of(a))
        elif isinstance(a, TensorList | Boxed) and isinstance(b, TensorList | Boxed):
            if a.dtype != b.dtype:
                return None
            forms.append(_box_form(a.dtype, [*outlines(a), *outlines(b)]))
        else:
            return None
    return forms


def flatten(values: Sequence[Value], forms: Sequence[Form]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for value, form in zip(values, forms, strict=True):
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, TensorList) and form.kind is TensorList:
            tensors += value.items
        elif value is not None:
            tensors.append(boxed(value).handle)
    return tensors


def rebuild(tensors: Iterable[Tensor], forms: Sequence[Form]) -> list[Value]:
    """The inverse of `flatten`."""
    remaining = iter(tensors)
    return [_next_value(remaining, form) for form in forms]


def _next_value(tensors: Iterator[Tensor], form: Form) -> Value:
    if form.dtype is None:
        return None
    if form.kind is TensorList:
        return TensorList(form.dtype, tuple(islice(tensors, len(form.ranks))))
    return Boxed(next(tensors), form.dtype, form.outline) if form.kind is Boxed else next(tensors)
