"""What a session knows of a model without parsing it, and what it can ask the loader to trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxjit.errors import ModelError
from onnxjit.ir.dtypes import Array, DType
from onnxjit.loader.model import Metadata, ValueInfo

Forms = tuple[str | int, ...]
"""An entry for each output: its kind, or the length of a list of tensors."""

Axis = tuple[str, int]
"""An input's name, and one of its axes."""


@dataclass(frozen=True)
class Interface:
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]
    defaults: frozenset[str]
    """The inputs that have an initializer."""
    metadata: Metadata
    names: list[str]
    """Every value that a run may ask for."""
    node_counts: dict[str, int]
    weight_bytes: int
    operators: frozenset[tuple[str, str]]
    """The domains and names of the nodes, including those in the model's functions."""
    expands: bool
    """Whether any node takes its meaning from a function body in ONNX's specification."""


Role = Literal["tokens", "mask", "positions", "zeros", "last only", "has past"]
"""What a decoder's input is for."""

PAST = "the tokens so far"
"""A feed without elements. Its first size says how much of each growing state is filled."""


@dataclass(frozen=True)
class State:
    """What a decoder gives as `present` and takes back as `past`. `shape` is its first one.

    If it grows along an `axis`, the feed is an array with room to spare there.
    """

    past: str
    present: str
    dtype: DType
    shape: tuple[int, ...]
    axis: int | None


@dataclass(frozen=True)
class Decoding:
    """A step of a decoder on one sequence. Without `states`, the tokens are all that there are."""

    roles: tuple[tuple[str, Role], ...]
    states: tuple[State, ...]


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
    decoding: Decoding | None = None


@dataclass(eq=False)
class NeedsFeeds(Exception):
    """Tracing needs the values of `inputs`, or the sizes of `axes`, in order to work out `what`."""

    inputs: frozenset[str]
    axes: frozenset[Axis]
    what: str
    node: str


def assemble(forms: Forms, results: Sequence[Array]) -> list[Any]:
    """A graph's results as the model's outputs."""
    remaining = iter(results)

    def output(form: str | int) -> Any:
        if isinstance(form, int):
            return [next(remaining) for _ in range(form)]
        if form == "boxed":
            content = next(remaining).item()
            fresh = (item.copy() for item in content)
            return dict(content) if isinstance(content, dict) else list(fresh)
        return next(remaining) if form == "tensor" else None

    return [output(form) for form in forms]


def is_binding(size: int | str | None) -> bool:
    """Whether a declared size is a name that ties dimensions together, as "?" does not."""
    return isinstance(size, str) and size.isidentifier()


def element_type(info: ValueInfo) -> np.dtype[Any]:
    if info.dtype is None:
        raise ModelError(f"the input {info.name!r} has no element type.", "export the model again.")
    return info.dtype
